"""How spans reach a collector: the endpoint's forms, its credentials, a stop, and a collector that fails."""

import base64
import os
import socket
from collections import Counter

import pytest

from octavo.protocol.config.otlp import find_collector
from octavo.protocol.config.settings import parse_settings
from octavo.protocol.errors import StartupError
from octavo.services.cli import tgi, vllm
from support.collector import PROMPTLY, Collector
from support.servers import Server, command, wait_until

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
BASIC = base64.b64encode(b"me:hunter/2").decode()


def traced(model, endpoint, *flags, **variables):
    return Server(model, "--fake-workers", "--otlp-traces-endpoint", endpoint, *flags, env=variables)


@pytest.mark.parametrize(
    ("endpoint", "variables", "expected"),
    [
        ("grpc://jaeger:4317", {}, ("jaeger:4317", False, None)),
        ("jaeger:4317", {}, ("jaeger:4317", False, None)),
        ("http://[::1]:4317", {}, ("[::1]:4317", False, None)),
        ("grpc://jaeger", {}, ("jaeger:4317", False, None)),
        ("https://api.example", {}, ("api.example:443", True, None)),
        ("grpc://jaeger:9", {"OTEL_EXPORTER_OTLP_TRACES_INSECURE": "false"}, ("jaeger:9", True, None)),
        ("grpcs://jaeger:9", {"OTEL_EXPORTER_OTLP_INSECURE": "true"}, ("jaeger:9", True, None)),
        ("http://jaeger:4318/v1/traces", {}, ("jaeger:4318", False, "http://jaeger:4318/v1/traces")),
        ("jaeger:4318", {}, ("jaeger:4318", False, "http://jaeger:4318/v1/traces")),
        ("https://u:p@api.example/otlp?key=1", {}, ("api.example", True, "https://api.example/otlp?key=1")),
        ("http://jaeger:9/", {PROTOCOL: "http/protobuf"}, ("jaeger:9", False, "http://jaeger:9/v1/traces")),
        ("jaeger:4318", {PROTOCOL: "grpc", "OTEL_EXPORTER_OTLP_PROTOCOL": "x"}, ("jaeger:4318", False, None)),
    ],
)
def test_the_endpoints_forms(monkeypatch, endpoint, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    found = find_collector(endpoint)
    assert (found.address, found.uses_tls, found.http_url) == expected


@pytest.mark.parametrize("form", ["ftp://me:{}@a", "http://me:{}@", "me:{}@a:b", "http://me:1/{}@a", "http://a/ {}"])
def test_a_bad_endpoint_is_refused_without_being_quoted(form):
    with pytest.raises(StartupError, match="otlp_traces_endpoint: must be grpc://") as refusal:
        parse_settings({"model": "m", "otlp_traces_endpoint": form.format("hunter")})
    assert "hunter" not in str(refusal.value)


def test_tgis_and_vllms_flags_carry_over(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {"MODEL_ID": "m", "OTLP_ENDPOINT": "http://jaeger:4317"})
    for flags, name in (([], "text-generation-inference.router"), (["--otlp-service-name", "mine"], "mine")):
        settings = parse_settings(tgi.translate(flags)[0])
        assert (settings.otlp_traces_endpoint, settings.otlp_service_name) == ("http://jaeger:4317", name)
    theirs = ["m", "--otlp_traces_endpoint=grpc://a:1", "--collect-detailed-traces", "all"]
    assert vllm.translate(theirs) == ["m", "--otlp-traces-endpoint=grpc://a:1"]
    assert "--collect-detailed-traces has no meaning here" in capsys.readouterr().err


def test_without_the_extra_only_tracing_is_refused(bare, tmp_path):
    (tmp_path / "opentelemetry").mkdir()
    (tmp_path / "opentelemetry" / "__init__.py").write_text("raise ImportError('it is not installed')")
    hidden = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
    with Server(bare, "--fake-workers", env=hidden) as server:
        server.ready().assert_healthy()
        assert "trace_id" not in server.log
    flags = ("serve", bare, "--fake-workers", "--port", 0, "--otlp-traces-endpoint", "grpc://127.0.0.1:9")
    for variables, cause in ((hidden, "needs the extra [otel]"), ({PROTOCOL: "http/json"}, "grpc or http/protobuf")):
        result = command(*flags, env=variables, timeout=120)
        assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr


def test_a_stop_sends_the_last_spans_over_http_with_the_credentials(bare):
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_EXPORTER_OTLP_HEADERS": "x-team=a%20b"}
    variables |= {"OTEL_EXPORTER_OTLP_COMPRESSION": "gzip", "OTEL_SERVICE_NAME": "theirs"}
    flags = ("--fake-step-ms", 2, "--drain-timeout-s", 0.2, "--otlp-service-name", "mine")
    with Collector() as collector:
        endpoint = f"http://me:hunter%2F2@{collector.http_address}/v1/traces"
        with traced(bare, endpoint, *flags, **variables) as server:
            server.ready().tokens([1], 3)
            endless = server.open_stream(max_tokens=500_000)
            assert collector.spans == []
            server.process.terminate()
            assert server.process.wait() == 0 and endless
    names = ("POST /v1/completions", "llm_request", "queue", "prefill", "decode")
    assert Counter(one.name for one in collector.spans) == dict.fromkeys(names, 2)
    assert {one.resource["service.name"] for one in collector.spans} == {"mine"}
    expected = {"authorization": f"Basic {BASIC}", "x-team": "a b", "content-type": "application/x-protobuf"}
    assert collector.headers.items() >= expected.items() and collector.paths == {"/v1/traces"}


def test_a_collectors_refusal_is_logged_once_and_without_credentials(bare):
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "Bearer hunter", **PROMPTLY}
    with Collector() as collector:
        collector.http_status, address = 401, collector.http_address
        with traced(bare, f"http://me:hunter%2F2@{address}/in?key=hunter", "--log-level=debug", **variables) as server:
            server.ready()
            for count in range(1, 4):
                server.tokens([1], 2)
                wait_until(lambda count=count: len(collector.spans) == 5 * count)
            collector.http_status = 200
            wait_until(lambda: server.tokens([1], 2) and server.log.count(f"spans reach {address} again") == 2)
    assert server.log.count(f"cannot send spans to {address} (401)") == server.log.count("is not NAME=VALUE") == 2
    assert "hunter" not in server.log and BASIC not in server.log and collector.paths == {"/in?key=hunter"}


@pytest.mark.parametrize("fault", ["hangs", "is absent"])
def test_a_collector_that_fails_holds_up_no_request_and_no_stop(bare, fault):
    # Nothing gives up on the collector while the test lasts, so whatever waited for it would wait for good.
    variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_MAX_QUEUE_SIZE": "512", **PROMPTLY}
    with Collector() as collector, socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        collector.is_open.clear()
        address = collector.grpc_address if fault == "hangs" else f"127.0.0.1:{unheard.getsockname()[1]}"
        with traced(bare, f"grpc://me:hunter%2F2@{address}", "--no-log-requests", **variables) as server:
            server.ready()
            for _ in range(4):
                assert len(server.complete([[1]] * 100, max_tokens=2)["choices"]) == 100
            server.process.terminate()
            assert server.process.wait() == 0
        assert fault != "hangs" or collector.headers["authorization"] == f"Basic {BASIC}"
    assert server.log.count("Queue full") == 1 and "hunter" not in server.log and "Traceback" not in server.log
