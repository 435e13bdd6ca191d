"""Every API finds its model by name."""

import json
import re
import shutil

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from prometheus_client.parser import text_string_to_metric_families

import octavo
from support.models import CHAT_TEMPLATE
from support.servers import command
from support.several_models import SeveralModels, made_up

FIRST, SECOND = "first", "org/second-1.5B"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """The models' vocabularies differ in size, so each answer shows whose it is."""
    folder = tmp_path_factory.mktemp("routing")
    common = {"model": str(tiny), "chat_template": CHAT_TEMPLATE}
    narrow = shutil.copytree(tiny, folder / "narrow")
    (narrow / "config.json").write_text(
        json.dumps(json.loads((narrow / "config.json").read_text()) | {"vocab_size": 400})
    )
    tables = {
        FIRST: common,
        SECOND: common | {"model": str(narrow), "max_length": 512, "model_alias": ["alias"], "idle_unload_s": 1000},
        "broken": {"model": "./missing"},
    }
    with SeveralModels(folder, tables, fake_workers=True, grpc_port=0, log_format="json") as server:
        yield server.ready()


def generated(server):
    """How many tokens each model has generated, by its own metrics."""
    families = text_string_to_metric_families(server.send("/metrics").getresponse().read().decode())
    [samples] = [family.samples for family in families if family.name == "vllm:generation_tokens"]
    return {sample.labels["model_name"]: sample.value for sample in samples}


def triton_infer(module, address, name):
    inputs = [module.InferInput("text_input", [1, 1], "BYTES"), module.InferInput("max_tokens", [1, 1], "INT32")]
    inputs[0].set_data_from_numpy(np.array([["Hi"]], dtype=object))
    inputs[1].set_data_from_numpy(np.array([[3]], dtype=np.int32))
    with module.InferenceServerClient(address) as client:
        assert client.is_model_ready(name)
        return client.infer(name, inputs)


def post(path, **body):
    def call(server, name):
        code, reply = server.call(path.format(name), json.loads(json.dumps(body).replace("NAME", name)))
        assert code == 200, reply

    return call


def through_the_sdk(server, name):
    with octavo.connect(server.name, model=name) as client:
        client.generate("Hi", max_new_tokens=3)


TGI = {"max_new_tokens": 3}
CALLS = {
    "completions": lambda server, name: server.openai.completions.create(model=name, prompt="Hi", max_tokens=3),
    "chat": post("/v1/chat/completions", model="NAME", messages=CHAT, max_tokens=3),
    "responses": post("/v1/responses", model="NAME", input="Hi", max_output_tokens=3),
    "messages": post("/v1/messages", model="NAME", messages=CHAT, max_tokens=3),
    "tgi by query": post("/generate?model={}", inputs="Hi", parameters=TGI),
    "tgi by adapter_id": post("/generate", inputs="Hi", parameters=TGI | {"adapter_id": "NAME"}),
    "mii": post("/mii/{}", prompts=["Hi"], max_new_tokens=3),
    "triton generate": post("/v2/models/{}/generate", text_input="Hi", max_tokens=3),
    "triton bls": post("/v2/models/{}:tensorrt_llm_bls/versions/1/generate", text_input="Hi", max_tokens=3),
    "triton http": lambda server, name: triton_infer(triton_http, server.url.removeprefix("http://"), name),
    "triton grpc": lambda server, name: triton_infer(triton_grpc, server.record.grpc_address, name),
    "sdk": through_the_sdk,
}


@pytest.mark.quick
@pytest.mark.parametrize("api", CALLS)
def test_each_api_reaches_the_model_that_it_names(server, api):
    for name, model in ((FIRST, FIRST), (SECOND, SECOND), ("alias", SECOND)):
        before = generated(server)
        CALLS[api](server, name)
        assert generated(server) == before | {model: before[model] + 3}


@pytest.mark.quick
def test_each_model_has_its_own_settings_and_the_first_is_the_default(server):
    assert server.ask(SECOND) == (200, made_up(400))
    assert server.ask(None) == server.ask(FIRST) != server.ask(SECOND)
    assert server.ask(FIRST, max_tokens=600)[0] == 200
    assert server.ask(SECOND, max_tokens=600)[0] == 400
    assert server.call("/info?model=alias")[1]["max_total_tokens"] == 512
    assert server.call("/tokenize", {"model": SECOND, "prompt": "Hi"})[1]["max_model_len"] == 512
    assert server.call(f"/v2/models/{SECOND}/config")[1]["name"] == SECOND
    assert server.call(f"/v2/models/{SECOND}/versions/1")[1]["name"] == SECOND


@pytest.mark.quick
def test_an_unknown_name_is_answered_with_the_known_ones(server):
    code, message = server.ask("other")
    assert (code, message) == (404, f"model: 'other' is not served here. The models are 'first', '{SECOND}', 'broken'")
    code, reply = server.call("/v2/models/other/generate", {"text_input": "Hi", "max_tokens": 1})
    assert code == 404
    assert f"{SECOND}:tensorrt_llm" in reply["error"]
    with pytest.raises(octavo.UnknownModelError, match="The models are 'first'"):
        octavo.connect(server.name, model="other")


@pytest.mark.quick
def test_a_model_that_fails_to_load_says_why_and_the_deployment_is_healthy(server):
    code, message = server.ask("broken")
    assert code == 503
    assert re.fullmatch(r"'broken' is not running: .*/missing is not a .*", message)
    assert [server.call(f"/health{query}")[0] for query in ("", "?model=first", "?model=broken")] == [200, 200, 503]
    with pytest.raises(octavo.UnavailableError, match="missing is not a"):
        octavo.connect(server.name, model="broken")


def test_a_stored_response_may_be_continued_by_another_model(server):
    earlier = server.openai.responses.create(model=FIRST, input="Hi", max_output_tokens=3)
    later = server.openai.responses.create(
        model=SECOND, input="More", previous_response_id=earlier.id, max_output_tokens=3
    )
    assert later.usage.input_tokens > earlier.usage.total_tokens
    assert [server.openai.responses.retrieve(one.id).model for one in (earlier, later)] == [FIRST, SECOND]


@pytest.mark.quick
def test_every_report_shows_each_model(server):
    states = {FIRST: "ready", SECOND: "ready", "broken": "failed"}
    assert server.states() == states
    assert {card.id: card.state for card in server.openai.models.list()} == states | {"alias": "ready"}
    assert server.openai.models.retrieve(SECOND).max_model_len == 512
    status = server.status()
    assert status["replicas"] == 2
    assert [len(server.processes(name)) for name in (None, *states)] == [2, 3, 3, 0]
    with server.sdk() as client:
        assert client.status()["models"] == client.models() == status["models"]
    server.ask("broken")
    metrics = server.send("/metrics").getresponse().read().decode()
    assert 'octavo_model_failed{model_name="broken"} 1.0' in metrics
    assert re.search(r'octavo_request_failures_total{kind="unavailable",model_name="broken"} [1-9]', metrics)
    assert metrics.count("# TYPE vllm:num_requests_running ") == 1

    server.ask(SECOND)
    server.ask(FIRST)
    lines = [json.loads(line) for line in server.log.splitlines()]
    labelled = {(line["actor"], line["message"], line.get("model")) for line in lines}
    assert {("tokenizer", "generation", SECOND), ("gateway", "http", SECOND)} <= labelled
    assert [line["model"] for line in lines if line["level"] == "error"] == ["broken"]


def test_the_commands_show_and_choose_models(server, tmp_path):
    rows = [line.split()[:3] for line in command("status", server.name).stdout.splitlines()]
    assert rows[1:] == [[FIRST, "ready", "1"], [SECOND, "ready", "1"], ["broken", "failed", "0"]]

    body = {"prompt": [1, 2], "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    lines = [
        {"custom_id": str(name), "method": "POST", "url": "/v1/completions", "body": body | {"model": name}}
        for name in (FIRST, None)
    ]
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    done = command("batch", path, out := tmp_path / "out.jsonl", "--name", server.name, "--model", SECOND)
    assert done.returncode == 0, done.stderr
    answers = [json.loads(line)["response"]["body"]["choices"][0]["token_ids"] for line in out.read_text().splitlines()]
    assert answers == [server.ask(FIRST)[1], made_up(400)]

    before = generated(server)
    assert command("chat", "--name", server.name, SECOND, "--max-new-tokens", 3, input="Hi\n").returncode == 0
    assert generated(server)[FIRST] == before[FIRST]
    assert generated(server)[SECOND] >= before[SECOND] + 3
