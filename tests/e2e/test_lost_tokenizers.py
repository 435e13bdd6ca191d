"""Tokenizers that die or freeze under open requests."""

import asyncio
import collections
import os
import re
import signal
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import octavo
from support.models import CHAT_TEMPLATE
from support.servers import Server, streamed_tokens, wait_until
from support.triton import BARE, Triton, joined

SLOW = ("--fake-workers", "--fake-step-ms", 5)
TOKENS = 150


@pytest.fixture(scope="module")
def server(tiny):
    flags = ("--tokenizers", 2, "--grpc-port", 0, "--stall-timeout-s", 2, "--chat-template", CHAT_TEMPLATE)
    with Server(tiny, *SLOW, *flags) as server:
        yield server.ready()
        server.assert_healthy()


def over_http(server, number):
    body = {"messages": [{"role": "user", "content": str(number)}], "max_tokens": TOKENS, "n": 2, "seed": number}
    body |= {"model": server.model, "temperature": 1, "logprobs": True, "stop": ["zzz"]}
    if number % 2:
        reply = server.openai.chat.completions.create(**body)
        return reply.choices, reply.usage.total_tokens
    *chunks, last = server.openai.chat.completions.create(**body, stream=True, stream_options={"include_usage": True})
    texts, entries = ["", ""], [[], []]
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.delta.content or ""
        entries[choice.index] += choice.logprobs.content if choice.logprobs else []
    return texts, entries, last.usage.total_tokens


def over_grpc(server):
    with Triton("grpc", server.record.grpc_address) as triton:
        triton.start_stream()
        for number in range(6):
            triton.send(
                str(number), BARE | {"input_ids": [number] * 9, "streaming": True, "request_output_len": TOKENS}
            )
        replies, errors = triton.gather(6)
    return {name: joined(own) for name, own in replies.items()}, errors


async def through_the_sdk(server):
    async def stream(number):
        pieces = [piece async for piece in client.stream([number], max_new_tokens=TOKENS)]
        return "".join(piece.text for piece in pieces), [token for piece in pieces for token in piece.token_ids]

    async with await octavo.connect_async(server.name) as client:
        listed = client.generate([[number] for number in range(12)], max_new_tokens=TOKENS)  # these share their options
        results, *streams = await asyncio.gather(listed, *map(stream, range(6)))
    return [one.token_ids for one in results], streams


def ask_everything(server, meanwhile=lambda: None):
    with ThreadPoolExecutor(8) as threads:
        answers = [threads.submit(over_http, server, number) for number in range(6)]
        answers += [threads.submit(over_grpc, server), threads.submit(asyncio.run, through_the_sdk(server))]
        wait_until(lambda: server.status()["running"] >= 24 or all(one.done() for one in answers))
        meanwhile()
        return [one.result() for one in answers]


def test_one_call_uses_every_tokenizer(server):
    before = len(server.log)
    with server.sdk() as client:
        assert len(client.generate([[number] for number in range(100)], max_new_tokens=1)) == 100
    counts = collections.Counter(re.findall(r"tokenizer-(\d): generation", server.log[before:]))
    assert counts == {"0": 50, "1": 50}


def test_http_grpc_and_sdk_requests_go_through_a_kill_and_a_freeze_unchanged(server):
    expected = ask_everything(server)
    assert expected[6][1] == []
    for number, fault in enumerate([signal.SIGKILL, signal.SIGSTOP]):
        before = len(server.log)
        while "resumed_tokens=" not in server.log[before:]:  # again, if the streams were too quick to be caught
            [victim] = server.pids("tokenizer", number=number)
            assert ask_everything(server, lambda: os.kill(victim, fault)) == expected  # noqa: B023
            server.wait_until_whole()


def test_requests_wait_for_the_only_tokenizer_until_their_time_limit_or_the_deployments_end(bare):
    with Server(bare, *SLOW) as server, server.ready().sdk() as client:
        expected = server.tokens([1], TOKENS)
        stream = server.open_stream(max_tokens=TOKENS, temperature=0)
        os.kill(*server.pids("tokenizer"), signal.SIGKILL)
        assert streamed_tokens(stream) == expected
        server.wait_until_whole()

        [victim] = server.pids("tokenizer")
        pieces, limited = client.stream([1], max_new_tokens=10_000), server.open_stream(max_tokens=10_000, timeout_s=2)
        next(pieces)
        server.process.send_signal(signal.SIGSTOP)  # so that nothing is restarted
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="time limit of 2 s"):
            list(limited)
        server.process.kill()
        began_s = time.monotonic()
        with pytest.raises(octavo.UnavailableError, match="stopped or failed"):
            list(pieces)
        assert time.monotonic() - began_s < 60  # and not --recovery-timeout-s


@pytest.mark.parametrize(("place", "deaths"), [("_prepare", 3), ("_handle_tokens", 4)])
def test_a_request_that_keeps_killing_tokenizers_fails_alone(bare, place, deaths, tmp_path):
    poison = f"""
        import os, sys
        if "octavo.services.tokenizer" in sys.orig_argv:
            from octavo.services.tokenizer.tokenizer import Tokenizer
            step = Tokenizer.{place}
            def poisoned(self, entry, *more):
                is_due = {place == "_prepare"} or entry.choices[0].generated_tokens == 5
                return os._exit(3) if entry.request.options.seed == 13 and is_due else step(self, entry, *more)
            Tokenizer.{place} = poisoned
    """
    (tmp_path / "poison.py").write_text(textwrap.dedent(poison))
    (tmp_path / "sitecustomize.py").write_text("import poison")
    with Server(bare, *SLOW, "--tokenizers", 2, env={"PYTHONPATH": str(tmp_path)}) as server:
        expected = server.ready().tokens([1], 2 * TOKENS)
        innocents = [server.open_stream(max_tokens=2 * TOKENS, temperature=0) for _ in range(6)]
        with pytest.raises(openai.APIError, match="tokenizers kept dying"):
            list(server.open_stream(seed=13))
        assert list(map(streamed_tokens, innocents)) == [expected] * 6
        server.wait_until_whole()
        server.assert_healthy()
        # Tokens that were on their way when it first died count as progress.
        assert deaths <= server.log.count("exited with status 3") <= deaths + (place != "_prepare")
