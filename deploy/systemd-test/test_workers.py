"""Both layouts with torch, gloo and the C++ kernels in the sandbox, on a tiny model from a stand-in for the hub."""

import pytest
from deployment import PROMPT, REPLICA, SERVICE, TARGET

import octavo
from support.hub import Hub

TOKENS = 24
# Other kernels may round differently, and every guest has these.
MODEL_SETTINGS = {"device": "cpu", "cpu_kernels": "avx2", "quantize": "int8", "tensor_parallel": 2}
SETTINGS = MODEL_SETTINGS | {"model": "org/gated", "revision": "v2"}
FRONT_END = {"tokenizers": 2, "gateways": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from support.models import save_model

    save_model(folder := tmp_path_factory.mktemp("model"), intermediate_size=128)
    return folder


def on_host(model, settings, prompt):
    """The tokens that the model gives on the host, outside any sandbox."""
    with octavo.serve(str(model), weight_cache_gb=0, **settings) as client:
        return client.generate([prompt], max_new_tokens=TOKENS)[0].token_ids


@pytest.fixture(scope="module")
def expected(model):
    return on_host(model, MODEL_SETTINGS, PROMPT)


@pytest.fixture(scope="module")
def hub(guest, model, tmp_path_factory):
    with Hub(model, tmp_path_factory.mktemp("hub")) as hub:
        guest.forward(8080, hub.server_port)
        variables = "HF_ENDPOINT=http://127.0.0.1:8080\nHF_TOKEN=hf_test\nHF_HUB_DISABLE_TELEMETRY=1\n"
        guest.write("/etc/octavo/environment", variables, "600")
        yield hub


def weight_files(guest):
    return guest.run("find /var/cache/octavo -name '*.weights' -printf '%i %p\\n' | sort").splitlines()


def test_the_service_downloads_a_gated_model_and_gives_the_hosts_tokens(deployment, guest, hub, expected):
    assert deployment.serve(SERVICE, SETTINGS).tokens(TOKENS) == expected
    assert "model.safetensors" in hub.downloads
    assert guest.run("find /var/cache/octavo/huggingface -name model.safetensors")
    assert len(weight_files(guest)) == 2
    for pid in (one["pid"] for one in deployment.call("/status")["actors"] if one["role"] == "worker"):
        assert "kernels/cpu/_avx2.so" in guest.run(f"cat /proc/{pid}/maps")


def test_a_grammar_is_compiled_in_the_sandbox(deployment, hub):
    body = {"model": "model", "prompt": "Well?", "stop_token_ids": [0], "structured_outputs": {"choice": ["yes", "no"]}}
    assert deployment.serve(SERVICE, SETTINGS).call("/v1/completions", body)["choices"][0]["text"] in ("yes", "no")


def test_the_target_gives_the_hosts_tokens_from_the_caches_with_the_hub_away(deployment, guest, hub, expected):
    if not (files := weight_files(guest)):
        deployment.serve(SERVICE, SETTINGS)
        files = weight_files(guest)
    hub.status = 503
    assert deployment.serve(TARGET, SETTINGS).tokens(TOKENS) == expected
    assert weight_files(guest) == files
    hub.status = None


@pytest.mark.parametrize("layout", [SERVICE, TARGET])
def test_stages_and_a_wider_front_end_find_stored_kv_after_a_restart(deployment, guest, hub, model, layout):
    stages = MODEL_SETTINGS | {"tensor_parallel": 1, "pipeline_parallel": 2}
    prompt = [len(layout), *range(100)]  # each layout must store its own
    body = {"model": "model", "prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "return_token_ids": True}
    deployment.serve(layout, SETTINGS | stages | FRONT_END | {"kv_offload_folder": "/var/cache/octavo/kv"})
    roles = [one["role"] for one in deployment.call("/status")["actors"]]
    assert [roles.count(role) for role in ("worker", "tokenizer", "gateway")] == [2, 2, 2]
    cold = deployment.call("/v1/completions", body)
    guest.run(f"systemctl restart {REPLICA if layout == TARGET else SERVICE}")
    warm = deployment.call("/v1/completions", body)
    assert cold["choices"][0]["token_ids"] == warm["choices"][0]["token_ids"] == on_host(model, stages, prompt)
    assert [one["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for one in (cold, warm)] == [False, True]
