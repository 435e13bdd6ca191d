"""Several gateways and tokenizers: the ports that they share, their totals, their failures and their stopping."""

import contextlib
import http.client
import json
import shutil
import socket
import ssl
import subprocess
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families

import octavo
from octavo import mii
from octavo.protocol.config.deployments import find_deployment
from support.servers import Server, alive, streamed_tokens, wait_until
from support.several_models import SeveralModels, save_bare
from support.triton import BARE, Triton, joined, new_ids

GATEWAYS = 3
SEVERAL = ("--fake-workers", "--gateways", GATEWAYS, "--tokenizers", 2)


@pytest.fixture(scope="module")
def _server(tiny, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "octavo.toml"
    config.write_text("format = 1\n[tgi]\nmax_concurrent_requests = 2\n")
    flags = ("--config", config, "--grpc-port", 0, "--stall-timeout-s", 4, "--fake-step-ms", 2)
    with Server(tiny, *SEVERAL, *flags, "--max-length", 1_000_000) as server:
        yield server.ready()


@pytest.fixture
def server(_server):
    yield _server
    _server.wait_until_whole()
    _server.assert_healthy()


def owners(pids, port):
    """The process that holds each connection to the port, by the client's port."""
    return {
        one.raddr.port: pid
        for pid in pids
        for one in psutil.Process(pid).net_connections("tcp")
        if one.raddr and one.laddr.port == port
    }


@contextlib.contextmanager
def each_gateway(server):
    """Gives an open connection to each gateway, by its process id."""
    pids, address, found = server.pids("gateway"), urlsplit(server.url), {}
    with contextlib.ExitStack() as stack:
        while len(found) < len(pids):
            stack.callback((connection := http.client.HTTPConnection(address.netloc, timeout=60)).close)
            ask(connection, "/live")
            found[owners(pids, address.port)[connection.sock.getsockname()[1]]] = connection
        yield found


def send(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"})
    return connection.getresponse()


def ask(connection, path, body=None):
    response = send(connection, path, body)
    return response.status, response.read().decode()


def counters(connection):
    """Every sample that may never fall, by its name and its labels' values."""
    return {
        (sample.name, *(value for name, value in sample.labels.items() if name != "model_name")): sample.value
        for family in text_string_to_metric_families(ask(connection, "/metrics")[1])
        for sample in family.samples
        if family.type != "gauge"
    }


def test_each_process_has_a_number_in_the_status_and_the_log(server):
    numbered = [(one["role"], one["number"]) for one in server.status()["actors"] if "number" in one]
    assert sorted(numbered) == [("gateway", 0), ("gateway", 1), ("gateway", 2), ("tokenizer", 0), ("tokenizer", 1)]
    with each_gateway(server) as gateways:
        for connection in gateways.values():
            assert ask(connection, "/v1/models")[0] == 200
    for name in ("gateway-0", "gateway-1", "gateway-2", "tokenizer-0", "tokenizer-1"):
        wait_until(lambda name=name: f" INFO {name}: " in server.log)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_burst_of_connections_is_spread_evenly(server, protocol):
    pids = server.pids("gateway")
    port = int((server.url if protocol == "http" else server.record.grpc_address).rpartition(":")[2])

    def is_even():
        """A gateway that this machine starves is rightly passed over, so one burst of several will do."""
        with contextlib.ExitStack() as stack:
            for _ in range(150):
                stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            held = wait_until(lambda: len(found := owners(pids, port)) >= 150 and list(found.values()))
        return all(44 <= held.count(pid) <= 56 for pid in pids)

    assert any(is_even() for _ in range(10))


def test_no_other_server_can_join_a_port(server):
    for address in (server.url, server.record.grpc_address):
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", int(address.rpartition(":")[2])), reuse_port=True)


def test_grpc_answers_and_streams_through_every_gateway(server):
    address, own_socket = server.record.grpc_address, [("grpc.use_local_subchannel_pool", 1)]
    with contextlib.ExitStack() as stack:
        clients, expected = [], None
        while len(set(owners(server.pids("gateway"), int(address.rpartition(":")[2])).values())) < GATEWAYS:
            clients.append(stack.enter_context(Triton("grpc", address, channel_args=own_socket)))
            expected = new_ids(clients[-1])
        for client in clients:
            client.start_stream()
            client.send("a", BARE | {"streaming": True})
            assert joined(client.gather(1)[0]["a"]) == expected
        # The relay must hold back a sender that is quicker than its reader, and go on again.
        with pytest.raises(tritonclient.utils.InferenceServerException, match="tokens"):
            clients[0].infer(BARE | {"input_ids": [1] * 2_000_000, "input_lengths": 2_000_000})


def test_every_gateway_gives_the_deployments_totals_and_no_restart_lowers_them(server):
    def generate(gateways):
        for connection in gateways.values():
            assert ask(connection, "/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 5}})[0] == 200

    def grown(now, before):
        names = ("vllm:generation_tokens_total", "vllm:e2e_request_latency_seconds_count", "tgi_request_success")
        return [now[name,] - before[name,] for name in (*names, "tgi_request_generated_tokens_sum")]

    with each_gateway(server) as gateways:
        first = counters(next(iter(gateways.values())))
        generate(gateways)
        with server.sdk() as client:
            client.generate(["a"] * 8, max_new_tokens=10)
        [before, *others] = map(counters, gateways.values())
        assert (grown(before, first), others) == ([95, 11, 3, 15], [before] * (GATEWAYS - 1))
        views = {json.loads(ask(one, "/ui/state")[1])["totals"]["generated_tokens"] for one in gateways.values()}
        assert views == {before["vllm:generation_tokens_total",]}
        [tokenizer], [gateway] = server.pids("tokenizer", number=0), server.pids("gateway", number=1)
        del gateways[gateway]
        for pid in (tokenizer, gateway):
            psutil.Process(pid).kill()
        wait_until(lambda: sum(one.get("restarts", 0) for one in server.status()["actors"]) >= 2)
        for connection in gateways.values():
            assert (ask(connection, "/health")[0], grown(counters(connection), before)) == (200, [0, 0, 0, 0])
    server.wait_until_whole()
    with each_gateway(server) as gateways:
        generate(gateways)
        for after in map(counters, gateways.values()):
            assert grown(after, before) == [15, 3, 3, 15]
            assert [name for name in before if after[name] < before[name]] == []


def test_tgis_limit_on_open_requests_is_for_all_gateways_together(server):
    endless = {"inputs": "Hi", "parameters": {"max_new_tokens": 900_000}}
    with each_gateway(server) as gateways:
        assert [send(one, "/generate_stream", endless).status for one in gateways.values()] == [200, 200, 429]
    wait_until(lambda: server.call("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 1}})[0] == 200)


@pytest.mark.parametrize("role", ["gateway", "tokenizer"])
def test_a_frozen_process_holds_up_no_other(server, role):
    with each_gateway(server) as gateways:
        [pid] = server.pids(role, number=0)
        gateways.pop(pid, None)
        (frozen := psutil.Process(pid)).suspend()
        assert [ask(connection, "/health")[0] for connection in gateways.values()] == [200] * len(gateways)
        # New connections go to the others, though the frozen gateway has the fewest.
        connections = [server.send("/health") for _ in range(8)]
        assert [connection.getresponse().status for connection in connections] == [200] * 8
    wait_until(lambda: f"{role}-0 made no contact within 4 s" in server.log)
    assert not alive([frozen])


def test_connections_wait_while_every_gateway_restarts(server):
    address, gateways = server.record.grpc_address, list(map(psutil.Process, server.pids("gateway")))
    for gateway in gateways:
        gateway.kill()
    wait_until(lambda: not alive(gateways))
    with Triton("grpc", address) as triton:
        waiting = server.send("/live")
        assert (triton.client.is_server_live(), waiting.getresponse().status) == (True, 200)


def test_a_stop_drains_every_gateway(bare):
    with Server(bare, *SEVERAL, "--fake-step-ms", 10, "--grpc-port", 0) as server:
        processes, address = server.ready().children(), server.record.grpc_address
        with each_gateway(server) as gateways, Triton("grpc", address) as triton:
            body = {"prompt": [1], "max_tokens": 150, "stream": True}
            triton.start_stream()
            triton.send("a", BARE | {"streaming": True, "request_output_len": 250})
            triton.next()
            streams = [send(connection, "/v1/completions", body) for connection in gateways.values()]
            server.process.terminate()
            assert [one.read().count(b"data: ") for one in streams] == [151] * GATEWAYS
            assert triton.gather(1)[1] == []
        assert (server.process.wait(30), alive(processes)) == (0, [])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command, to make a certificate")
def test_tls_and_the_limit_on_restarts(bare, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    subprocess.run([*making.split(), "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key], capture_output=True)
    flags = ("--tls-cert", cert, "--tls-key", key, "--grpc-port", 0, "--max-restarts", 0)
    with Server(bare, "--fake-workers", "--api-server-count", 2, *flags) as server:
        with pytest.raises((http.client.HTTPException, ConnectionError)):
            server.ready().call("/live")
        status = urllib.request.urlopen(f"{server.url}/status", context=ssl.create_default_context(cafile=cert))
        [pid, _] = (one["pid"] for one in json.load(status)["actors"] if one["role"] == "gateway")
        with Triton("grpc", server.record.grpc_address, ssl=True, root_certificates=cert) as triton:
            assert triton.client.is_server_ready()
        psutil.Process(pid).kill()
        assert server.process.wait(30) == 1
        assert ("gateway-0 was killed" in server.log, "Traceback" in server.log) == (True, False)


def test_miis_terminate_closes_every_gateway(bare):
    with pytest.raises(octavo.StartupError, match="gateways: would have no effect without port or grpc_port"):
        mii.serve(bare, fake_workers=True, gateways=2)
    options = {"deployment_name": "two-gateways", "enable_restful_api": True, "restful_api_port": 0}
    client = mii.serve(bare, fake_workers=True, gateways=2, **options)
    try:
        port = urlsplit(client.url).port
        urllib.request.urlopen(f"{client.url}/terminate")
        wait_until(lambda: find_deployment("two-gateways").url is None)
        socket.create_server(("127.0.0.1", port)).close()
    finally:
        client.terminate_server()


def test_each_model_has_its_own_tokenizers(tmp_path):
    tables = {"a": {"model": save_bare(tmp_path / "a")}, "b": {"model": save_bare(tmp_path / "b", 50), "tokenizers": 1}}
    tables["gone"] = {"model": tables["a"]["model"], "lazy": True}
    with SeveralModels(tmp_path, tables, *SEVERAL) as server, each_gateway(server.ready()) as gateways:
        assert [len(server.pids("tokenizer", model=name)) for name in tables] == [2, 1, 0]
        for connection in gateways.values():
            for name in "aab":
                assert ask(connection, "/v1/completions", {"model": name, "prompt": [1], "max_tokens": 2})[0] == 200
        for connection in gateways.values():
            lines = ask(connection, "/metrics")[1].splitlines()
            for name, count in (("a", 12), ("b", 6)):
                assert f'vllm:generation_tokens_total{{model_name="{name}"}} {count}.0' in lines
        with server.sdk() as client:
            processes = server.processes("a")
            stream = server.stream("a", 300)
            client.unload_model("a")
            assert (len(streamed_tokens(stream)), alive(processes)) == (300, [])


def test_one_service_runs_all_the_gateways_and_another_all_the_tokenizers(bare):
    with contextlib.ExitStack() as stack:
        parts = [["gateway"], ["tokenizer"], ["scheduler"], ["replica", "--replica", 0]]
        server, *_ = (stack.enter_context(Server(bare, *SEVERAL, "--only", *part, name="parts")) for part in parts)
        with each_gateway(server.ready()) as gateways:
            for connection in gateways.values():
                assert ask(connection, "/v1/completions", {"prompt": [1], "max_tokens": 2})[0] == 200
            assert [counters(one)["vllm:generation_tokens_total",] for one in gateways.values()] == [6] * GATEWAYS
            assert (len(gateways), len(server.pids("tokenizer"))) == (GATEWAYS, 2)
