"""More work than there is room for, clients that run out of time or do not read, and draining."""

import asyncio
import http.client
import json
import queue
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import openai
import pytest
from tritonclient.utils import InferenceServerException

import octavo
from support.servers import Server, alive, command, streamed_tokens, wait_until
from support.triton import Triton

SLOW = ("--fake-workers", "--fake-step-ms", 5)
ENDLESS = {"prompt": [1], "max_tokens": 900_000}
IDS = {"input_ids": [1], "input_lengths": 1, "request_output_len": 2}
ENDLESS_IDS = IDS | {"request_output_len": 900_000}


def load(server):
    return tuple(map(server.status().get, ("running", "waiting")))


@pytest.fixture(scope="module")
def _narrow(bare):
    room = ("--max-sequences", 2, "--max-waiting", 4, "--step-tokens", 2, "--kv-cache-tokens", 2_000_000)
    with Server(bare, *SLOW, *room, "--grpc-port", 0) as server:
        yield server.ready()


@pytest.fixture
def narrow(_narrow):
    yield _narrow
    _narrow.assert_healthy()


def fill(server, *changes):
    connections = []
    for count, change in enumerate(changes, 1):
        connections.append(server.send("/v1/completions", ENDLESS | change))
        wait_until(lambda count=count: sum(load(server)) == count)
    return connections


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_ends_a_request_whether_it_is_queued_prefilling_or_decoding(narrow, stream):
    connections = fill(narrow, {"stream": stream}, {"stream": stream, "prompt": [2] * 50_000}, {"stream": stream})
    wait_until(lambda: load(narrow) == (2, 1))
    for left in ((2, 0), (1, 0), (0, 0)):
        connections.pop().close()
        wait_until(lambda left=left: load(narrow) == left, 10)


def test_ten_times_the_capacity_gets_quick_refusals_and_the_rest_is_served(narrow):
    holders = fill(narrow, {}, {})

    async def run():
        async with aiohttp.ClientSession(narrow.url) as session:

            async def ask(stream):
                async with session.post("/v1/completions", json={"prompt": [1], "stream": stream}) as response:
                    return (
                        response.status,
                        response.headers.get("Retry-After"),
                        "--max-waiting" in await response.text(),
                    )

            answers = asyncio.as_completed([ask(number % 2 == 0) for number in range(60)])
            refusals = [await next(answers) for _ in range(56)]
            for holder in holders:
                holder.close()
            return refusals, [await answer for answer in answers]

    assert asyncio.run(run()) == ([(429, "1", True)] * 56, [(200, None, False)] * 4)


def test_a_deadline_ends_a_request_that_is_running_or_queued(narrow):
    with pytest.raises(openai.APIError, match=r"time limit of 0\.3 s"):
        list(narrow.open_stream(max_tokens=900_000, timeout_s=0.3))
    holders = fill(narrow, {}, {})
    code, reply = narrow.call("/v1/completions", {"prompt": [1], "timeout_s": 0.1})
    assert (code, reply["error"]["code"], load(narrow)) == (504, "expired", (2, 0))
    with narrow.sdk() as client, pytest.raises(octavo.DeadlineError):
        client.generate([1], timeout_s=0.1)
    for holder in holders:
        holder.close()


def test_priority_decides_who_gets_the_next_slot(narrow):
    holder, other, late, urgent = fill(narrow, {}, {}, {}, {"priority": -1, "max_tokens": 2})
    holder.close()
    assert json.load(urgent.getresponse())["usage"]["completion_tokens"] == 2
    other.close()
    late.close()


def connect(server, protocol, **options):
    return Triton(protocol, server.url if protocol == "http" else server.record.grpc_address, **options)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tritons_priority_1_goes_before_the_default_and_3_after_it(narrow, protocol):
    def ask(level):
        with connect(narrow, protocol) as triton:
            triton.infer(IDS, priority=level)

    holder, other = fill(narrow, {}, {})
    with ThreadPoolExecutor() as pool:
        calls = {3: pool.submit(ask, 3)}
        wait_until(lambda: load(narrow) == (2, 1))
        # Once it has the slot it keeps it, so only what went before it can end.
        usual = narrow.send("/v2/models/tensorrt_llm/generate", ENDLESS_IDS)
        wait_until(lambda: load(narrow) == (2, 2))
        calls[1] = pool.submit(ask, 1)
        try:
            wait_until(lambda: load(narrow) == (2, 3))
            holder.close()
            calls[1].result(20)
            wait_until(lambda: load(narrow) == (2, 1), 10)
            assert not calls[3].done()
        finally:
            for connection in (holder, usual, other):
                connection.close()
        calls[3].result(20)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tritons_timeout_is_in_microseconds_and_ends_a_request_that_is_running_or_queued(narrow, protocol):
    expired = r"\[(504|StatusCode.DEADLINE_EXCEEDED)\] .*time limit of "
    with connect(narrow, protocol) as triton:
        assert triton.infer(IDS, timeout=0) == triton.infer(IDS, timeout=60_000_000)
        with pytest.raises(InferenceServerException, match=expired + r"0\.05 s"):
            triton.infer(ENDLESS_IDS, timeout=50_000)
        holders = fill(narrow, {}, {})
        with pytest.raises(InferenceServerException, match=expired + r"0\.001 s"):
            triton.infer(IDS, timeout=1)
        if protocol == "grpc":
            triton.start_stream()
            triton.send("a", IDS, timeout=2000, enable_empty_final_response=True)
            assert "time limit of 0.002 s" in str(triton.next())
        else:
            for given in ({"timeout": 2000}, {"parameters": {"timeout": 2000}}):
                assert narrow.call("/v2/models/tensorrt_llm/generate", IDS | given)[0] == 504
    for holder in holders:
        holder.close()


def test_a_reader_that_falls_too_far_behind_is_told_after_what_was_kept_for_it(bare):
    with Server(bare, "--fake-workers", "--max-unread-tokens", 1000) as server:
        response = server.ready().send("/v1/completions", ENDLESS | {"stream": True, "logprobs": 20}).getresponse()
        wait_until(lambda: load(server) == (0, 0))
        assert "left over 1000 tokens unread" in response.read()[-300:].decode()
        server.assert_healthy()


@pytest.fixture(scope="module")
def impatient(bare):
    with Server(bare, *SLOW, "--send-timeout-s", 1, "--max-unread-tokens", 10**9, "--grpc-port", 0) as server:
        yield server.ready()


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_a_reader_that_has_stopped_is_dropped(impatient):
    connection = impatient.send(
        "/v1/completions", ENDLESS | {"stream": True, "logprobs": 20, "max_tokens": 9000, "n": 8}
    )
    response = connection.getresponse()
    wait_until(lambda: load(impatient) == (0, 0))
    with pytest.raises((ConnectionError, http.client.IncompleteRead)):
        response.read()
    impatient.assert_healthy()


def test_a_grpc_stream_ends_when_its_reader_has_stopped_and_not_when_it_is_idle(impatient):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    reading, errors = threading.Event(), queue.Queue()

    def take(result, error):
        reading.wait()
        if error:
            errors.put(error)

    with (
        connect(impatient, "grpc") as idle,
        connect(impatient, "grpc", channel_args=small_window) as stopped,
        connect(impatient, "grpc", channel_args=small_window) as leaving,
    ):
        idle.start_stream()
        idle.send("before", IDS)
        assert list(idle.gather(1)[0]) == ["before"]
        stopped.client.start_stream(take)
        leaving.client.start_stream(lambda result, error: reading.wait())
        try:
            for triton, streaming in ((stopped, True), (stopped, False), (leaving, True)):
                triton.send("", IDS | {"request_output_len": 9000, "streaming": streaming})
            wait_until(lambda: load(impatient) == (3, 0), 10)
            wait_until(lambda: load(impatient) == (0, 0), 10)
            leaving.client._stream._response_iterator.cancel()  # `stop_stream` would wait for the callback
        finally:
            reading.set()
        assert re.search("DEADLINE_EXCEEDED.* 1 s .--send-timeout-s", str(errors.get(timeout=10)))
        idle.send("after", IDS)
        assert list(idle.gather(1)[0]) == ["after"]
    impatient.assert_healthy()


def test_sigterm_drains_three_streams_and_refuses_new_work(bare):
    with Server(bare, *SLOW) as server:
        client, expected = server.ready().sdk(), server.tokens([1], 3)
        processes, folder = server.children(), Path(server.record.folder)
        streams = [server.open_stream(max_tokens=300, temperature=0) for _ in range(3)]
        pieces = client.stream([1], max_new_tokens=900_000)
        next(pieces)
        server.process.terminate()
        wait_until(lambda: server.call("/health")[0] == 503)
        assert [server.call("/live")[0], server.call("/v1/completions", {"prompt": [1]})[0]] == [200, 503]
        with pytest.raises(octavo.UnavailableError, match="stopping"):
            client.generate([1])
        assert [(len(tokens), tokens[:3]) for tokens in map(streamed_tokens, streams)] == [(300, expected)] * 3
        assert next(pieces) and server.process.poll() is None
        pieces.close()
        assert (server.process.wait(20), alive(processes), folder.exists()) == (0, [], False)
        assert {line.split()[1] for line in server.log.splitlines()} == {"INFO"}


@pytest.mark.parametrize("how", ["a second signal", "the drain's limit", "stop --now"])
def test_a_drain_can_be_cut_short_and_waits_for_no_stuck_peer(bare, how):
    with Server(bare, *SLOW, "--drain-timeout-s", 0.5 if "limit" in how else 1000) as server:
        stream, processes = server.ready().open_stream(max_tokens=900_000), server.children()
        server.child("octavo.scheduler").suspend()
        if how == "stop --now":
            assert command("stop", server.name, "--now").returncode == 0
        else:
            server.process.send_signal(signal.SIGINT)
            wait_until(lambda: "draining" in server.log)
            if how == "a second signal":
                server.process.terminate()
        assert (server.process.wait(10), alive(processes)) == (0, [])
        with pytest.raises(openai.APIError, match="stop"):
            list(stream)
