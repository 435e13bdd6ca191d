"""The spans that a collector gets for each kind of request, and for each way in which one can end."""

import http.client
import itertools
import json
import os
import re
import signal
import time
from urllib.parse import urlsplit

import pytest
from opentelemetry.sdk.trace import TracerProvider

from support.collector import PROMPTLY, Caller, Collector
from support.models import CHAT_TEMPLATE
from support.pooling import save_checkpoint
from support.servers import Server, wait_until
from support.several_models import write_config
from support.triton import Triton

SECRET = "my private words"
PHASES = ["queue", "prefill", "decode"]
MESSAGES = [{"role": "user", "content": SECRET}]
COMPLETION, ENDLESS = {"prompt": SECRET, "max_tokens": 5}, {"prompt": SECRET, "max_tokens": 10_000, "stream": True}


@pytest.fixture(scope="module")
def collector():
    with Collector() as started:
        yield started
        assert started.spans and b"private" not in started.received


@pytest.fixture(scope="module")
def server(collector, tiny, bare, tmp_path_factory):
    refusing = "{% if 'refuse' in messages[0].content %}{{ raise_exception(messages[0].content) }}{% endif %}"
    tables = {
        "text": {"model": tiny, "chat_template": refusing + CHAT_TEMPLATE},
        "narrow": {"model": bare, "max_sequences": 1, "max_waiting": 1},
        "pair": {"model": bare, "tokenizers": 2},
        "bert": {"model": save_checkpoint(tmp_path_factory.mktemp("bert"))},
    }
    config = write_config(tmp_path_factory.mktemp("traced") / "octavo.toml", tables, fake_workers=True, fake_step_ms=2)
    flags = (
        "--port",
        0,
        "--grpc-port",
        0,
        "--gateways",
        2,
        "--otlp-traces-endpoint",
        f"grpc://{collector.grpc_address}",
    )
    variables = {"OTEL_SERVICE_NAME": "mine", "OTEL_RESOURCE_ATTRIBUTES": "team=search", **PROMPTLY}
    with Server("", "--config", config, *flags, env=variables) as started:
        started.ready()
        wait_until(lambda: all(one["state"] == "ready" for one in started.status()["models"]))
        yield started
        assert "Traceback" not in started.log and "OpenTelemetry" not in started.log


def post(server, path, body, *headers):
    """Returns the connection, with nothing read."""
    connection, data = http.client.HTTPConnection(urlsplit(server.url).netloc), json.dumps(body).encode()
    connection.putrequest("POST", path)
    for name, value in (("Content-Type", "application/json"), ("Content-Length", len(data)), *headers):
        connection.putheader(name, value)
    connection.endheaders(data)
    return connection


def call(server, path, body, caller=None):
    caller = caller or Caller()
    caller.reply = post(server, path, body, *caller.headers.items()).getresponse().read()
    return caller


def test_a_request_has_its_phases_and_vllms_attributes_under_the_callers_span(server, collector):
    caller, began_s = Caller(), time.time()
    caller.headers |= {"tracestate": "vendor=a,other=b", "X-Request-Id": "mine-1"}
    body = {"prompt": SECRET * 4, "max_tokens": 7, "n": 2, "temperature": 0.5, "top_p": 0.75}
    call(server, "/v1/completions", body | {"max_tokens": 1})
    reply = json.loads(call(server, "/v1/completions", body, caller).reply)
    served, request, names = collector.request(caller)
    assert (served.name, names) == ("POST /v1/completions", PHASES)
    assert served.attributes == {
        "http.request.method": "POST",
        "http.route": "/v1/completions",
        "http.response.status_code": 200,
        "octavo.request_id": "mine-1",
        "gen_ai.response.model": "text",
    }
    queue, prefill, decode = phases = collector.children(request)
    assert began_s - 1 < request.start_s <= queue.start_s and decode.end_s == request.end_s < time.time() + 1
    assert all(one.end_s == later.start_s for one, later in itertools.pairwise(phases))
    latencies = {
        "e2e": request.end_s - request.start_s,
        "time_in_queue": queue.end_s - queue.start_s,
        "time_to_first_token": prefill.end_s - request.start_s,
        "time_in_model_prefill": prefill.end_s - prefill.start_s,
        "time_in_model_decode": decode.end_s - decode.start_s,
        "time_in_model_inference": decode.end_s - prefill.start_s,
    }
    assert request.attributes == {
        **{f"gen_ai.latency.{name}": pytest.approx(value, abs=1e-5) for name, value in latencies.items()},
        **{f"gen_ai.request.{name}": value for name, value in body.items() if name != "prompt"},
        "gen_ai.request.id": reply["id"],
        "gen_ai.response.model": "text",
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.prompt_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.cached_tokens": 48,
        "gen_ai.usage.completion_tokens": 14,
    }
    for span in (served, request, *phases):
        assert (span.state, span.failed) == ("vendor=a,other=b", False)
        assert span.resource.items() >= {"service.name": "mine", "team": "search"}.items()
    assert wait_until(lambda: server.log.count(f'trace_id="{caller.trace_id}"') == 2)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 5, "stream": True}),
        ("/v1/responses", {"model": "text", "input": SECRET, "max_output_tokens": 16}),
        ("/v1/messages", {"model": "text", "messages": MESSAGES, "max_tokens": 5}),
        ("/generate_stream", {"inputs": SECRET, "parameters": {"max_new_tokens": 5}}),
        ("/v2/models/ensemble/generate", {"text_input": SECRET, "max_tokens": 5}),
    ],
)
def test_every_api_is_traced(server, collector, path, body):
    served, _, names = collector.request(call(server, path, body))
    assert (served.attributes["http.response.status_code"], names) == (200, PHASES)


def test_a_beam_search_is_decoding_before_any_of_its_tokens_is_settled(server, collector):
    caller, body = Caller(), ENDLESS | {"use_beam_search": True, "n": 3, "stream": False}
    connection = post(server, "/v1/completions", body, *caller.headers.items())
    wait_until(lambda: server.status()["kv_pages_in_use"] > 12)
    connection.close()
    _, request, names = collector.request(caller)
    assert (names, request.attributes["gen_ai.usage.completion_tokens"]) == (PHASES, 0)


@pytest.mark.parametrize("streams", [False, True])
def test_grpc_metadata_names_the_parent(server, collector, streams):
    caller, answers = Caller(), []
    with Triton("grpc", server.record.grpc_address, "ensemble") as triton:
        inputs = triton.inputs({"text_input": SECRET, "max_tokens": 5})
        if streams:
            triton.client.start_stream(lambda result, error: answers.append(error), headers=caller.headers)
            triton.client.async_stream_infer("ensemble", inputs)
            assert wait_until(lambda: answers) == [None]
        else:
            triton.client.infer("ensemble", inputs, headers=caller.headers)
    served, _, names = collector.request(caller)
    method = "ModelStreamInfer" if streams else "ModelInfer"
    assert (served.name, served.attributes["rpc.method"]) == (f"inference.GRPCInferenceService/{method}", method)
    assert names == PHASES


def test_each_prompt_of_a_request_has_its_own_spans(server, collector):
    [served] = collector.children(call(server, "/v1/completions", COMPLETION | {"prompt": ["a", "bb", "ccc"]}), 1)
    requests = collector.children(served, 3)
    assert sorted(one.attributes["gen_ai.usage.prompt_tokens"] for one in requests) == [1, 2, 3]
    assert [[phase.name for phase in collector.children(one)] for one in requests] == [PHASES] * 3


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"model": "bert", "input": [SECRET] * 3}),
        ("/v1/completions", {"model": "text", "prompt": SECRET, "max_tokens": 0, "echo": True, "logprobs": 0}),
    ],
)
def test_a_request_that_generates_nothing_has_no_decoding(server, collector, path, body):
    _, request, names = collector.request(call(server, path, body))
    assert (names, request.attributes["gen_ai.response.model"]) == (PHASES[:2], body["model"])
    assert request.attributes["gen_ai.usage.prompt_tokens"] > request.attributes["gen_ai.usage.completion_tokens"] == 0


def test_a_refusal_gives_its_kind_and_never_its_words(server, collector):
    caller = call(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": f"refuse {SECRET}"}]})
    served, request, names = collector.request(caller)
    assert SECRET.encode() in caller.reply and names == []
    assert [(one.attributes["error.type"], one.failed) for one in (served, request)] == [("invalid", False)] * 2
    for path, body, status, kind in (
        ("/v1/completions", COMPLETION | {"model": SECRET}, 404, "unknown"),
        ("/v1/completions", COMPLETION | {"model": f"text:{SECRET}"}, 404, "unknown"),
        ("/v1/completions", COMPLETION | {SECRET: 1}, 400, "invalid"),
        ("/private", COMPLETION, 404, "unknown"),
    ):
        [served] = collector.children(call(server, path, body), 1)
        assert (served.attributes["http.response.status_code"], served.attributes["error.type"]) == (status, kind)


def test_a_hang_up_a_full_queue_and_a_time_limit_end_the_phase_that_they_meet(server, collector):
    running, waiting, body = Caller(), Caller(), ENDLESS | {"model": "narrow", "prompt": [1], "max_tokens": 500_000}
    stream = post(server, "/v1/completions", body, *running.headers.items())
    stream.getresponse().readline()
    _, request, names = collector.request(call(server, "/v1/completions", body | {"timeout_s": 0.3}))
    assert (names, request.failed, request.attributes["error.type"]) == (["queue"], True, "expired")
    queued = post(server, "/v1/completions", body, *waiting.headers.items())
    wait_until(lambda: server.status()["waiting"])
    served, request, names = collector.request(call(server, "/v1/completions", body))
    assert names == []
    assert [(one.attributes["error.type"], one.failed) for one in (served, request)] == [("overloaded", True)] * 2
    for connection, caller, phases in ((queued, waiting, ["queue"]), (stream, running, PHASES)):
        connection.close()
        served, request, names = collector.request(caller)
        assert (names, request.attributes["gen_ai.response.finish_reasons"]) == (phases, ["abort"])
        assert (served.attributes["http.response.status_code"], served.failed, request.failed) == (499, False, False)


def test_an_unsampled_request_has_no_spans_but_its_log_has_the_trace(server, collector):
    unsampled = call(server, "/v1/completions", COMPLETION, Caller("00"))
    wait_until(lambda: server.log.count(f'trace_id="{unsampled.trace_id}"') == 2)
    collector.request(call(server, "/v1/completions", COMPLETION))
    assert unsampled.trace_id not in {one.trace_id for one in collector.spans}


def test_a_malformed_traceparent_begins_a_new_trace_and_a_malformed_tracestate_is_dropped(server, collector):
    good = (caller := Caller()).headers["traceparent"]
    bad = [[SECRET], [good.upper()], [f"ff{good[2:]}"], [f"{good}-more"], [f"00-{'0' * 32}{good[35:]}"], [good, good]]
    for number, values in enumerate([[], *bad]):
        headers = [("X-Request-Id", name := f"malformed-{number}"), ("tracestate", "vendor=a")]
        headers += [("traceparent", value) for value in values]
        assert post(server, "/v1/completions", COMPLETION, *headers).getresponse().status == 200
        [root] = wait_until(lambda name=name: [one for one in collector.spans if name in one.attributes.values()])
        assert (root.parent_id, root.state) == ("", "") and root.trace_id not in (caller.trace_id, "0" * 32)
        assert collector.children(root, 1)[0].name == "llm_request"
    caller.headers |= {"traceparent": f"cc{good[2:]}-of-a-later-version", "tracestate": SECRET}
    assert collector.request(call(server, "/v1/completions", COMPLETION, caller))[0].state == ""


def test_the_sdks_requests_join_the_programs_span_or_begin_a_trace(server, collector):
    with server.sdk() as client:
        with TracerProvider(shutdown_on_exit=False).get_tracer("test").start_as_current_span("program") as span:
            client.generate(SECRET, max_new_tokens=3)
        client.generate(SECRET, max_new_tokens=31)
    program, context = Caller(), span.get_span_context()
    program.trace_id, program.id = f"{context.trace_id:032x}", f"{context.span_id:016x}"
    [joined] = collector.children(program, 1)
    [root] = wait_until(
        lambda: [one for one in collector.spans if one.attributes.get("gen_ai.request.max_tokens") == 31]
    )
    assert [[phase.name for phase in collector.children(one)] for one in (joined, root)] == [PHASES] * 2
    assert root.parent_id == "" and wait_until(lambda: f'trace_id="{root.trace_id}"' in server.log)


def test_a_request_that_moves_to_another_tokenizer_has_one_trace_and_counts_once(server, collector):
    caller, body = Caller(), ENDLESS | {"model": "pair", "prompt": [[1], [2]], "max_tokens": 1500, "ignore_eos": True}
    [victim] = server.pids("tokenizer", model="pair", number=0)
    response, begun = post(server, "/v1/completions", body, *caller.headers.items()).getresponse(), set()
    while len(begun) < 2:  # each tokenizer has one prompt
        begun.update(re.findall(rb'"index":(\d)', response.readline()))
    os.kill(victim, signal.SIGKILL)
    assert response.read().count(b'"finish_reason":"length"') == 2
    [served] = collector.children(caller, 1)
    stayed, moved = sorted(collector.children(served, 2), key=lambda one: "octavo.resumed_tokens" in one.attributes)
    assert "octavo.resumed_tokens" not in stayed.attributes and 0 < moved.attributes["octavo.resumed_tokens"] < 1500
    for request in (stayed, moved):
        assert [one.name for one in collector.children(request)] == PHASES
        assert (request.attributes["gen_ai.usage.completion_tokens"], request.failed) == (1500, False)
    text = server.send("/metrics").getresponse().read().decode()
    counts = dict(re.findall(r'vllm:(\w+)_count{model_name="pair"} (\S+)', text))
    assert counts.keys() > (others := {"inter_token_latency_seconds", "iteration_tokens_total"})
    assert {name: count for name, count in counts.items() if count != "2.0"}.keys() == others


def test_probes_and_scrapes_are_not_traced(server, collector):
    for path in ("/health", "/live", "/metrics", "/status"):
        assert server.send(path).getresponse().status == 200
    collector.request(call(server, "/v1/completions", COMPLETION))
    assert not [one for one in collector.spans if one.name.startswith("GET")]
