"""What an operator finds in the log and in `/metrics` about one request."""

import json
import re
from collections import Counter

import pytest
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from support.models import CHAT_TEMPLATE
from support.servers import Server, wait_until

CHAT, HELLO = "/v1/chat/completions", {"messages": [{"role": "user", "content": "my private words"}]}


@pytest.fixture(scope="module")
def server(tiny):
    template = (
        "{% if 'refuse' in messages[0].content %}{{ raise_exception(messages[0].content) }}{% endif %}" + CHAT_TEMPLATE
    )
    flags = ("--chat-template", template, "--fake-step-ms", 2, "--grpc-port", 0)
    with Server(tiny, "--fake-workers", *flags) as server:
        yield server.ready()


def logged(server, word, count):
    """The fields of the lines that hold `word`, by each line's message."""
    wait_until(lambda: server.log.count(word) == count, 20)
    lines = [line.split(maxsplit=4) for line in server.log.splitlines() if word in line]
    field = re.compile(r'(\w+)=("(?:\\.|[^"\\])*"|\S+)')
    return {line[3]: {name: json.loads(value) for name, value in field.findall(line[4])} for line in lines}


def failures(server):
    families = text_string_to_metric_families(server.send("/metrics").getresponse().read().decode())
    [family] = (one for one in families if one.name == "octavo_request_failures")
    return Counter({one.labels["kind"]: one.value for one in family.samples})


def test_a_replys_id_leads_to_its_adapter_and_times_under_default_settings(tuned_server):
    reply = tuned_server.openai.chat.completions.create(model="tuned", max_tokens=3, **HELLO)
    lines = logged(tuned_server, reply.id, 2)
    generation, http = lines["generation"], lines["http"]
    assert generation.items() >= {"adapter": "tuned", "outcome": "length", "generated_tokens": 3}.items()
    assert 0 < generation["first_token_s"] <= generation["duration_s"]
    assert (http["route"], http["status"]) == (CHAT, 200)
    assert http["request_id"] == generation["request_id"] == reply._request_id


def test_a_stream_that_fails_midway_has_its_reason_logged_and_counts_once(server):
    before = failures(server)
    body = HELLO | {"stream": True, "max_tokens": 16_000, "timeout_s": 1}
    first = server.send(CHAT, body).getresponse().read().partition(b"\n")[0]
    lines = logged(server, json.loads(first.removeprefix(b"data: "))["id"], 2)
    assert lines["generation"]["outcome"] == "expired"
    assert ["time limit of 1 s" in line["error"] for line in lines.values()] == [True, True]
    assert failures(server) - before == {"expired": 1}


@pytest.mark.parametrize(
    ("body", "count", "reason"),
    [
        (HELLO | {"temprature": 1}, 1, "temprature: is not a field"),
        (HELLO | {"top_p": 2}, 2, "top_p: must be"),
        ({"messages": [{"role": "user", "content": "refuse my private words"}]}, 2, "template"),
        (HELLO | {"a\n00:00:00 ERROR forged": 1}, 1, "a\n00:00:00 ERROR forged: is not a field"),
    ],
)
def test_a_refusal_is_logged_with_its_reason_and_without_the_prompt(server, body, count, reason):
    response = server.send(CHAT, body).getresponse()
    http = logged(server, response.headers["X-Request-Id"], count)["http"]
    assert (http["status"], reason in http["error"]) == (400, True)
    assert "private" not in server.log and "\n00:00:00 ERROR" not in server.log


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_a_refusal_that_quotes_a_message_is_logged_without_the_quote(server, path):
    for block in ({"type": "text", "text": "refuse my private words"}, {"type": {"text": "private"}}):
        body = {"messages": [{"role": "user", "content": [block]}]}
        response = server.send(path, body).getresponse()
        assert response.status == 400 and b"private" in response.read()
        request_id = response.headers["X-Request-Id"]
        wait_until(lambda line=f'http request_id="{request_id}"': line in server.log)
    assert "private" not in server.log


def test_every_refusal_counts_once_whichever_actor_or_dialect_refuses(server):
    before, too_long = failures(server), "a" * 20_000
    for _ in range(8):
        server.call(CHAT, HELLO | {"temprature": 1})
    server.call(CHAT, {"messages": [{"role": "user", "content": too_long}]})
    assert failures(server) - before == {"invalid": 9}

    before = failures(server)
    refused = [
        (CHAT, b"{"),
        ("/generate", {"inputs": ""}),
        ("/generate", {"inputs": too_long}),
        (f"/mii/{server.name}", {"prompts": "a", "temprature": 1}),
        (f"/mii/{server.name}", {"prompts": too_long}),
        ("/v2/models/ensemble/generate", {"text_input": "a"}),
        ("/v2/models/ensemble/generate", {"text_input": too_long, "max_tokens": 1}),
        ("/tokenize", {"prompt": 1}),
    ]
    assert {server.call(path, body)[0] for path, body in refused} == {400, 422}
    assert server.call(CHAT, HELLO | {"model": "other"})[0] == 404
    client = tritonclient.grpc.InferenceServerClient(server.record.grpc_address)
    with client, pytest.raises(InferenceServerException, match="text_input"):
        client.infer("ensemble", [])
    assert failures(server) - before == {"invalid": len(refused) + 1, "unknown": 1}


def test_vllms_flag_turns_the_lines_off(bare):
    with Server(bare, "--fake-workers", "--disable-log-requests", "--log-format", "json") as server:
        reply = server.ready().complete([1])
        assert server.call("/v1/models")[0] == 200
        assert reply["id"] not in server.log and "is ready" in server.log
