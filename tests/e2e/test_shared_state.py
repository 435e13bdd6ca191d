"""Adapters, stored responses and stops, where a client's next request reaches another gateway and tokenizer."""

import base64
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from support.adapters import peft_tokens, save_adapter
from support.models import CHAT_TEMPLATE
from support.servers import Server, streamed_tokens, wait_until
from support.triton import BARE, ENDLESS, PROMPT, Triton, joined, lora_tensors

SECRET = "the password is swordfish"


class Door:
    """OpenAI's client on one connection, and so on one gateway."""

    def __init__(self, server):
        limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=1, keepalive_expiry=None)
        self.http = openai.DefaultHttpxClient(base_url=server.url, limits=limits)
        self.openai = server.openai.with_options(http_client=self.http)
        self.port = self._port()
        [self.gateway] = [
            pid
            for pid in server.pids("gateway")
            if any(one.raddr and one.raddr.port == self.port for one in psutil.Process(pid).net_connections("tcp"))
        ]

    def _port(self):
        return self.http.get("/health").extensions["network_stream"].get_extra_info("client_addr")[1]

    def close(self):
        assert self._port() == self.port or not psutil.pid_exists(self.gateway), "it may have changed gateways"
        self.http.close()

    def post(self, path, **body):
        return self.http.post(path, json=body, timeout=120)

    def load(self, name, path, **more):
        return self.post("/v1/load_lora_adapter", lora_name=name, lora_path=path, **more).status_code

    def unload(self, name):
        return self.post("/v1/unload_lora_adapter", lora_name=name).status_code

    def adapters(self):
        return {card.id for card in self.openai.models.list()} - {"m"}

    def complete(self, model, count=12, stream=False, **extra):
        extra = {"return_token_ids": True} | extra
        return self.openai.completions.create(
            model=model, prompt=PROMPT, max_tokens=count, temperature=0, stream=stream, extra_body=extra
        )

    def tokens(self, model, count=12, **extra):
        return self.complete(model, count, **extra).choices[0].token_ids


def open_doors(server):
    """A door to each gateway."""
    opened = []
    wait_until(lambda: opened.append(Door(server)) or len({door.gateway for door in opened}) == 2)
    doors = list({door.gateway: door for door in opened}.values())
    for door in opened:
        if door not in doors:
            door.close()
    return doors


@pytest.fixture(scope="module")
def shelf(tiny, tmp_path_factory):
    """A folder with the adapters "0" and "1"."""
    folder = tmp_path_factory.mktemp("shelf")
    for seed in range(2):
        save_adapter(tiny, folder / str(seed), seed, r=4, target_modules="all-linear")
    return folder


@pytest.fixture(scope="module")
def expected(tiny, shelf):
    tokens = [peft_tokens(tiny, str(shelf / name), PROMPT, 12) for name in "01"]
    assert tokens[0] != tokens[1]
    return tokens


@pytest.fixture(scope="module")
def server(tiny, shelf):
    flags = ("--gateways", 2, "--tokenizers", 2, "--grpc-port", 0, "--log-requests", "--served-model-name", "m")
    flags += ("--lora", f"first={shelf / '0'}", "--lora-folder", shelf, "--chat-template", CHAT_TEMPLATE)
    with Server(tiny, *flags, "--dtype", "float32", "--response-store-gb", 0.001) as server:
        yield server.ready()
        server.assert_healthy()


@pytest.fixture
def doors(server):
    yield (doors := open_doors(server))
    for door in doors:
        door.close()


def tokenizer_of(server, reply_id):
    return wait_until(lambda: re.search(rf"tokenizer-(\d).*{reply_id}", server.log))[1]


def everywhere(server, doors, model):
    """The one answer that each gateway gives through each tokenizer."""
    answers = {}

    def ask():
        for door in doors:
            reply = door.complete(model)
            tokens = answers.setdefault((door.gateway, tokenizer_of(server, reply.id)), reply.choices[0].token_ids)
            assert tokens == reply.choices[0].token_ids
        return len(answers) == 4

    wait_until(ask)
    first, *others = answers.values()
    assert others == [first] * 3
    return first


def stored_adapters(server):
    return len(list(Path(server.record.folder, "adapters").iterdir()))


def kill(server, role, **wanted):
    [pid] = server.pids(role, **wanted)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(pid))


def test_a_load_a_replacement_and_an_unload_are_seen_everywhere_at_once(server, doors, expected):
    one, other = doors
    assert one.load("mine", "1") == 200
    assert (other.adapters(), everywhere(server, doors, "mine")) == ({"first", "mine"}, expected[1])
    assert other.load("mine", "0", load_inplace=True) == 200
    assert everywhere(server, doors, "mine") == expected[0]
    assert one.post("/generate", inputs="a", parameters={"adapter_id": "mine", "max_new_tokens": 1}).status_code == 200
    assert [other.unload("mine"), one.unload("mine"), one.adapters()] == [200, 404, {"first"}]
    for door in sorted(doors * 2, key=id):
        with pytest.raises(openai.NotFoundError):
            door.tokens("mine")
    wait_until(lambda: stored_adapters(server) == 1)


def test_two_loads_of_one_name_have_one_winner(server, doors, expected):
    for _ in range(5):
        with ThreadPoolExecutor(2) as pool:
            codes = list(pool.map(Door.load, doors, ["raced"] * 2, "01"))
        assert sorted(codes) == [200, 400]
        assert everywhere(server, doors, "raced") == expected[codes.index(200)]
        assert doors[0].unload("raced") == 200


def test_weights_that_a_request_brings_serve_the_next_wherever_it_lands(server, doors, shelf, expected):
    config = json.loads((shelf / "1/adapter_config.json").read_text())
    weights = base64.b64encode((shelf / "1/adapter_model.safetensors").read_bytes()).decode()
    assert doors[0].tokens("sent", lora={"config": config, "weights": weights}) == expected[1]
    assert everywhere(server, doors, "sent") == expected[1]
    with Triton("grpc", server.record.grpc_address) as triton:
        triton.start_stream()
        for task in range(10):
            triton.send(f"weights {task}", BARE | {"lora_task_id": task} | lora_tensors(shelf / "1", dtype="f4"))
            triton.send(f"id {task}", BARE | {"lora_task_id": task})
        replies, errors = triton.gather(20)
    assert (errors, list(map(joined, replies.values()))) == ([], [expected[1]] * 20)
    for door in doors:
        reply = door.post("/v2/models/tensorrt_llm/generate", **BARE, lora_task_id=9)
        assert reply.json()["output_ids"] == expected[1]
    assert {doors[0].unload(name) for name in doors[1].adapters() - {"first"}} == {200}
    wait_until(lambda: stored_adapters(server) == 1)


def test_tritons_stop_finds_its_request_on_another_gateway(server, doors):
    path, dummies = "/v2/models/tensorrt_llm/generate", {"input_ids": 0, "input_lengths": 0, "request_output_len": 0}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(doors[0].post, path, **ENDLESS, id="long")
        wait_until(lambda: server.status()["kv_pages_in_use"] > 8)
        assert doors[1].post(path, **dummies, stop=True, id="long").status_code == 200
        assert len(PROMPT) < len(running.result().json()["output_ids"]) < 16000


def test_a_conversation_goes_from_gateway_to_gateway(doors):
    def create(door, **body):
        return door.openai.responses.create(model="m", max_output_tokens=4, temperature=0, **body)

    history, previous = [], None
    for turn, door in enumerate(doors * 3):
        *_, last = create(door, input=f"turn {turn}", previous_response_id=previous, stream=True)
        previous, other = last.response.id, doors[door is doors[0]]
        assert other.openai.responses.retrieve(previous).output == last.response.output
        assert len(list(other.openai.responses.input_items.list(previous))) == len(history) + 1
        history += [{"role": "user", "content": f"turn {turn}"}]
        whole = create(other, input=history, store=False)
        assert (whole.usage.input_tokens, whole.output_text) == (
            last.response.usage.input_tokens,
            last.response.output_text,
        )
        history += [{"type": "item_reference", "id": item.id} for item in last.response.output]
    doors[0].openai.responses.delete(previous)
    for missing in (previous, "\ud800", "x" * 1000):
        reply = doors[1].http.post("/v1/responses", content=json.dumps({"input": "a", "previous_response_id": missing}))
        assert reply.status_code == 400
    with pytest.raises(openai.NotFoundError):
        doors[1].openai.responses.delete(previous)


def test_the_stores_bound_is_for_all_gateways_together(doors):
    made = [
        door.openai.responses.create(model="m", input="a", max_output_tokens=1, metadata={"a": str(turn) * 300_000})
        for turn, door in enumerate(doors * 2)
    ]
    assert [doors[0].http.get(f"/v1/responses/{one.id}").status_code for one in made] == [404, 200, 200, 200]
    assert (
        not doors[0].post("/v1/responses", input="a", max_output_tokens=1, metadata={"a": "b" * 10**6}).json()["store"]
    )


def test_a_stream_that_resumes_keeps_its_adapter_though_the_name_now_means_another(server, doors, expected):
    assert (doors[0].load("mine", "1"), doors[1].tokens("first")) == (200, expected[0])
    body = {"model": "mine", "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "stream": True}
    (worker := psutil.Process(*server.pids("worker"))).suspend()
    try:
        # One gateway gets at least two of them, and gives one to each tokenizer.
        streams = [server.openai.completions.create(**body, extra_body={"return_token_ids": True}) for _ in range(3)]
        wait_until(lambda: (status := server.status())["running"] + status["waiting"] == 3)
        assert doors[0].load("mine", "0", load_inplace=True) == 200
        kill(server, "tokenizer", number=0)
    finally:
        worker.resume()
    assert list(map(streamed_tokens, streams)) == [expected[1]] * 3
    assert (doors[1].tokens("mine"), doors[1].unload("mine")) == (expected[0], 200)
    server.wait_until_whole()


def test_responses_outlast_every_gateway_and_are_in_no_file(server):
    made = server.openai.responses.create(model="m", input=SECRET, max_output_tokens=4)
    for number in range(2):
        kill(server, "gateway", number=number)
        server.wait_until_whole()
    assert server.call(f"/v1/responses/{made.id}")[1]["output"][0]["id"] == made.output[0].id
    files = [path for path in Path(server.record.folder).rglob("*") if path.is_file()]
    assert files and not any(SECRET.encode() in path.read_bytes() for path in files)


def test_restarted_tokenizers_neither_load_nor_bring_back_an_adapter(server, doors, expected):
    assert [doors[0].load("kept", "1"), doors[1].unload("first")] == [200, 200]
    for number in range(2):
        assert everywhere(server, doors, "kept") == expected[1]  # both gateways have now found both tokenizers
        kill(server, "tokenizer", number=number)
        assert [(door.adapters(), door.tokens("kept")) for door in doors] == [({"kept"}, expected[1])] * 2
        server.wait_until_whole()
    assert (doors[0].adapters(), everywhere(server, doors, "kept")) == ({"kept"}, expected[1])
    assert server.log.count("loaded the adapter 'first'") == 1
    assert doors[1].unload("kept") == 200
    wait_until(lambda: stored_adapters(server) == 0)  # the holds of the lost tokenizer end too
