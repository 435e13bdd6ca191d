"""Many requests, clients that hang up, and clients that do not read."""

import asyncio
import json
import random
import resource
import time

import aiohttp
import psutil
import pytest

from support.models import random_ids, reference_tokens, save_model
from support.servers import Server

ENDLESS = {"prompt": [1], "max_tokens": 16_000, "temperature": 0}


async def stream_tokens(session, prompt, count, hang_up_after=None):
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "stream": True, "return_token_ids": True}
    tokens, reasons = [], []
    async with session.post("/v1/completions", json=body) as response:
        assert response.status == 200
        async for line in response.content:
            if len(tokens) == hang_up_after:
                response.close()
                return tokens
            if line.startswith(b"data: {"):
                [choice] = json.loads(line[6:])["choices"]
                tokens += choice["token_ids"]
                reasons += filter(None, [choice["finish_reason"]])
    assert reasons == ["length"]
    return tokens


def run_streams(server, requests):
    """Each request is (delay in seconds, the arguments of `stream_tokens`)."""

    async def run():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:

            async def later(delay_s, *arguments):
                await asyncio.sleep(delay_s)
                return await stream_tokens(session, *arguments)

            return await asyncio.gather(*(later(*request) for request in requests))

    return asyncio.run(run())


def test_two_thousand_streams_each_end_once_with_no_gap(tiny_server, tiny):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    inner = [psutil.Process(one["pid"]) for one in tiny_server.status()["actors"] if one["role"] != "gateway"]
    descriptors = [process.num_fds() for process in inner]
    prompts = [random_ids(4 + number % 20) for number in range(2000)]
    outputs = run_streams(tiny_server, [(0, prompt, 6) for prompt in prompts])
    assert outputs == [reference_tokens(tiny, prompt, 6) for prompt in prompts]
    assert all(process.num_fds() <= before for process, before in zip(inner, descriptors, strict=True))


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("gpt_bigcode", {}), ("gpt_bigcode", {"multi_query": False}), ("llama", {})],
    ids=["MQA", "MHA", "GQA"],
)
def test_an_editor_that_asks_on_every_keystroke_gets_solo_answers_whatever_the_folder_is_called(
    model_type, overrides, tmp_path
):
    folder = save_model(tmp_path / "bloom-t5-gpt2 finetune", model_type, **overrides)
    pick, typed = random.Random(0), random_ids(70)
    requests = [(key * 0.004, typed[:key], 24, pick.choice([None, None, 0, 1, 9])) for key in range(20, 70)]
    with Server(folder, "--step-tokens", 32) as server:
        outputs = run_streams(server.ready(), requests)
        server.assert_healthy()
    assert outputs == [reference_tokens(folder, prompt, 24)[:kept] for _, prompt, _, kept in requests]


def test_a_client_that_does_not_read_stalls_nobody_and_loses_nothing(tiny_server, tiny):
    body = ENDLESS | {"max_tokens": 250, "n": 16, "stream": True, "logprobs": 5, "return_token_ids": True}
    slow = tiny_server.send("/v1/completions", body)
    response = slow.getresponse()
    assert tiny_server.tokens(random_ids(9), 300) == reference_tokens(tiny, random_ids(9), 300)
    *events, done = [line[6:] for line in response.read().splitlines() if line]
    choices = [json.loads(event)["choices"][0] for event in events]
    assert done == b"[DONE]"
    assert [one["token_ids"][0] for one in choices if one["index"] == 7] == reference_tokens(tiny, [1], 250)


@pytest.mark.quick
def test_eight_long_answers_from_a_cache_that_fits_two(tiny):
    prompts = [random_ids(20, seed) for seed in range(8)]
    with Server(tiny, "--kv-cache-tokens", 256) as server:
        reply = server.ready().complete(prompts, max_tokens=100)
        streamed = run_streams(server, [(0, prompt, 100) for prompt in prompts])
        assert server.status()["preemptions"]
        code, refusal = server.call("/v1/completions", {"prompt": random_ids(300)})
        server.assert_healthy()
    expected = [reference_tokens(tiny, prompt, 100) for prompt in prompts]
    assert [choice["token_ids"] for choice in reply["choices"]] == streamed == expected
    usage = reply["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]) == (
        160,
        800,
        {"cached_tokens": 0},
    )
    assert code == 400
    assert "256 tokens, which is all that the KV cache holds" in refusal["error"]["message"]


def test_an_idle_cluster_sleeps(tiny_server, tiny):
    """It counts CPU time, not the clock. gloo's own thread wakes every 10 ms, which costs a rank up to 1%."""

    def used_s():
        return [sum(sum(process.cpu_times()[:2]) for process in processes) for processes in clusters]

    with Server(tiny, "--tensor-parallel", 2) as two_ranks:
        two_ranks.ready().assert_healthy()
        clusters = [[psutil.Process(one["pid"]) for one in own.status()["actors"]] for own in (tiny_server, two_ranks)]
        time.sleep(1)
        before_s = used_s()
        time.sleep(5)
        for before, after, most_of_a_core in zip(before_s, used_s(), (0.02, 0.04), strict=True):
            assert after - before < 5 * most_of_a_core
        two_ranks.assert_healthy()
