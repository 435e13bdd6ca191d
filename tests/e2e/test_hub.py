"""Loading by hub id, through the real `huggingface_hub`, from a stand-in hub on loopback."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from octavo.protocol.config.deployments import list_deployments
from support.adapters import KINDS, peft_tokens, save_adapter
from support.any_model import tiny_config
from support.hub import COMMIT, Hub
from support.models import make_model, reference_tokenizer, reference_tokens
from support.servers import Server, command, wait_until


@pytest.fixture
def hub(tiny, tmp_path):
    """Its one model has sharded safetensors, a `.bin` copy, and code that must not run."""
    with Hub(shutil.copytree(tiny, tmp_path / "repository"), tmp_path / "home") as server:
        (server.folder / "model.safetensors").unlink()
        make_model(max_position_embeddings=16384).save_pretrained(server.folder, max_shard_size="400KB")
        (server.folder / "pytorch_model.bin").write_bytes(b"the other format")
        (server.folder / "custom.py").write_text("raise SystemExit('repository code ran')")
        config = json.loads((server.folder / "config.json").read_text())
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
        (server.folder / "config.json").write_text(json.dumps(config))
        env = server.env | {"OCTAVO_DEVICE": "cpu"}
        server.generate = lambda model, *flags, **more: command(
            "generate", model, "hi", "--max-new-tokens", 5, *flags, env=env | more
        )
        yield server


def test_a_gated_revision_downloads_one_format_once_and_then_starts_offline(hub, tiny):
    tokenizer = reference_tokenizer(tiny)
    expected = tokenizer.decode(reference_tokens(tiny, tokenizer.encode("hi"), 5)) + "\n"
    run = hub.generate("org/gated", "--revision", "v2", "--tensor-parallel", 2, HF_TOKEN="hf_test")
    assert run.stdout == expected, run.stderr
    assert "downloading weight file 1 of" in run.stderr
    assert re.search(r"downloading model-\S+: 0.0 of 0.\d MB", run.stderr)
    weights = sorted(name for name in hub.downloads if Path(name).suffix != ".json")
    assert weights == sorted(path.name for path in hub.folder.glob("*.safetensors"))

    assert hub.generate("org/gated", "--revision", "v2", HF_HUB_OFFLINE="1").stdout == expected
    hub.shutdown()
    hub.server_close()
    assert hub.generate("org/gated", "--revision", "v2").stdout == expected


def push_another_model(hub, tmp_path):
    hub.push(folder := shutil.copytree(hub.folder, tmp_path / "pushed"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    (folder / "chat_template.jinja").write_text("pushed {{ 1 }}")


def test_actors_that_restart_keep_to_the_commit_and_its_named_templates(hub, tmp_path):
    (hub.folder / "chat_template.jinja").write_text("plain {{ 1 }}")
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("<tool_call> {{ tools | tojson }}")
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}

    def prompt_lengths(server):
        replies = [server.call("/v1/chat/completions", body)[1] for body in (chat, chat | {"tools": [tool]})]
        return [reply["usage"]["prompt_tokens"] for reply in replies]

    with Server("org/on-main", "--fake-workers", "--tokenizer", "org/on-main", env=hub.env) as server:
        expected = [len("plain 1"), len(f"<tool_call> {json.dumps([tool])}")]
        assert prompt_lengths(server.ready()) == expected
        push_another_model(hub, tmp_path)
        hub.requests = 0
        for pid in (*server.pids("worker"), *server.pids("tokenizer")):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: server.log.count(" is back") == 2)
        server.wait_until_whole()
        assert (prompt_lengths(server), server.call("/info")[1]["model_sha"], hub.requests) == (expected, COMMIT, 0)


def test_a_part_that_is_a_service_of_its_own_takes_the_commit_of_those_that_run(hub, tmp_path):
    def start(*part):
        return Server(None, "org/on-main", "--fake-workers", "--only", *part, env=hub.env, name="apart")

    def commits(server):
        mine = (record.commits for record in list_deployments() if record.pid == server.process.pid)
        return next(mine, None)

    with start("replica", "--replica", 0, "--replicas", 2) as first:
        assert wait_until(lambda: commits(first)) == {"org/on-main": COMMIT}
        push_another_model(hub, tmp_path)
        with start("replica", "--replica", 1, "--replicas", 2) as second:
            assert wait_until(lambda: commits(second)) == {"org/on-main": COMMIT}
    with start("replica", "--replica", 0) as anew:
        assert wait_until(lambda: commits(anew)) == {"org/on-main": hub.head}


def test_a_batch_job_resumes_with_the_commit_that_it_began_with(hub, tmp_path):
    def batch(*target):
        return command("batch", tmp_path / "in.txt", out, "--max-new-tokens", 2, *target, env=hub.env)

    (tmp_path / "in.txt").write_text("one\ntwo\n")
    (hub.folder / "chat_template.jinja").write_text("plain {{ 1 }}")
    out, own = tmp_path / "out.jsonl", ("--model", "org/on-main", "--fake-workers")
    assert batch(*own).returncode == 0
    whole = out.read_text()
    out.write_text(whole.splitlines(keepends=True)[0])
    push_another_model(hub, tmp_path)
    with Server("org/on-main", "--fake-workers", env=hub.env) as server:
        refused = batch("--name", server.ready().name)
    assert f"from commit {COMMIT} of the model, and the deployment serves 222" in refused.stderr
    assert "Resuming: 1 of 2" in batch(*own).stderr
    assert out.read_text() == whole


def test_an_adapter_comes_from_the_hub_by_its_id(hub, tiny):
    folder, tokenizer = save_adapter(tiny, hub.folder, **KINDS["rank 5, all linear"]), reference_tokenizer(tiny)
    run = hub.generate(tiny, "--lora", "mine=org/on-main")
    assert run.stdout == tokenizer.decode(peft_tokens(tiny, folder, tokenizer.encode("hi"), 5)) + "\n", run.stderr
    assert sorted(hub.downloads) == ["adapter_config.json", "adapter_model.safetensors"]


def test_a_layout_that_cannot_run_is_named_and_none_of_its_weights_are_downloaded(hub):
    run = hub.generate(
        "org/open", "--revision", "v2", "--hf-overrides", '{"quantization_config": {"load_in_8bit": true}}'
    )
    assert "quantised with bitsandbytes" in run.stderr.splitlines()[-1]
    (hub.folder / "config.json").rename(hub.folder / "model.Q4_K_M.gguf")
    assert "is not a GGUF file" in hub.generate("org/on-main:Q4_K_M").stderr.splitlines()[-1]
    assert {name.rpartition(".")[2] for name in hub.downloads if name} == {"json"}


@pytest.mark.parametrize(
    ("model", "env", "cause"),
    [
        ("org/gated", {}, "it is gated"),
        ("org/open", {}, "no revision"),
        ("org/typo", {}, "neither a folder nor a hub model"),
        ("org/open", {"HF_HUB_OFFLINE": "1"}, "not in the local cache"),
        ("./no/such/folder", {}, "is not a folder"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, model, env, cause):
    run = hub.generate(model, **env)
    assert run.returncode == 1
    assert cause in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


def test_a_transformers_class_fetches_no_kernels_from_the_hub(hub, tiny, tmp_path):
    tiny_config("gpt_neo").save_pretrained(folder := shutil.copytree(tiny, tmp_path / "neo"))
    assert "'gpt_neo' model is not supported" in hub.generate(folder).stderr
    assert not hub.paths
