"""What KV offloading gains after a restart, and what it costs when nothing hits.

    python benchmarks/kv_offload.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct --part restart

`restart` times the first token of a long prompt: cold, and then after each of two restarts, with its files in the
system's page cache and with them dropped from it. `cost` runs `cpu-batch` with new prompts each round, in turns on a
deployment with offloading and one without. There the device's cache is small, so that every page is evicted too.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

import octavo
from octavo.services.bench.workloads import CPU_WORKLOADS, Workload

[BATCH] = [workload for workload in CPU_WORKLOADS if workload.name == "cpu-batch"]
# The writes of one round are over by the next.
SETTLE_S = 0.5


def serve(arguments, **settings):
    usual = {"model_defaults": False, "log_level": "warning", "device": arguments.device}
    return octavo.serve_async(arguments.model, quantize=arguments.quantize, **usual, **settings)


def drop_from_page_cache(paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # only clean pages can be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def first_token(client, prompt):
    """The time to it, and the tokens and log-probabilities of a short answer."""
    await client.generate([1, 2, 3], max_new_tokens=2)
    began_s, times_s, answer = time.perf_counter(), [], []
    async for piece in client.stream(prompt, max_new_tokens=8, ignore_eos=True, logprobs=0):
        times_s.append(time.perf_counter() - began_s)
        answer += zip(piece.token_ids, (one.logprob for one in piece.logprobs or ()), strict=True)
    return times_s[0], answer


async def time_restarts(arguments, folder):
    [request] = Workload("long", 1, (arguments.tokens,) * 2, (1, 1)).requests(0)
    async with await serve(arguments, kv_offload_folder=folder) as client:
        cold_s, expected = await first_token(client, request.prompt)
    paths = list(folder.rglob("*.kv"))
    size_mb = sum(path.stat().st_size for path in paths) / 1e6
    print(f"cold: {cold_s:.2f} s to the first token of {arguments.tokens}; {len(paths)} files, {size_mb:.0f} MB")
    for state in ("warm", "dropped"):
        async with await serve(arguments, kv_offload_folder=folder) as client:
            if state == "dropped":
                drop_from_page_cache(paths)
            stored_s, answer = await first_token(client, request.prompt)
            hit_tokens = (await client.status())["offload_hit_tokens"]
        same_tokens = [token for token, _ in answer] == [token for token, _ in expected]
        verdict = (
            "the same to the last bit" if answer == expected else "the same tokens" if same_tokens else "DIFFERENT"
        )
        print(
            f"restarted, page cache {state}: {stored_s:.3f} s, {cold_s / stored_s:.1f} times sooner;",
            f"{hit_tokens} tokens loaded; {verdict}",
            flush=True,
        )


async def tokens_per_s(client, seed):
    requests, began_s = BATCH.requests(seed), time.perf_counter()
    await asyncio.gather(
        *(client.generate(one.prompt, max_new_tokens=one.new_tokens, ignore_eos=True) for one in requests)
    )
    rate = BATCH.counted_tokens(requests) / (time.perf_counter() - began_s)
    await asyncio.sleep(SETTLE_S)
    return rate


async def time_cost(arguments, folder):
    small = {"kv_cache_tokens": 3584, "max_length": 2048}
    async with (
        await serve(arguments, **small) as plain,
        await serve(arguments, **small, kv_offload_gb=1, kv_offload_folder=folder) as offloading,
    ):
        rounds = []
        for seed in range(1 + arguments.rounds):
            order = (plain, offloading) if seed % 2 else (offloading, plain)
            rates = {client: await tokens_per_s(client, seed) for client in order}
            rounds.append((rates[offloading], rates[plain]))
        assert (await offloading.status())["offload_hit_tokens"] == 0
    ratios = sorted(ours / theirs for ours, theirs in rounds[1:])  # the first round fills the caches
    print(
        f"cpu-batch with both tiers and no hit: {statistics.median(ours for ours, _ in rounds[1:]):.1f} tokens/s,",
        f"{statistics.median(ratios):.3f} times that without ({ratios[0]:.3f} to {ratios[-1]:.3f})",
    )


async def main(arguments):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # The folder must lie on a disk, as it does in use.
    (parent := Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()).mkdir(exist_ok=True)
    for name in arguments.part or PARTS:
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            await PARTS[name](arguments, Path(folder))


PARTS = {"restart": time_restarts, "cost": time_cost}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantize")
    parser.add_argument("--part", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("--tokens", type=int, default=4000, help="the length of the long prompt")
    parser.add_argument("--rounds", type=int, default=5)
    uvloop.run(main(parser.parse_args()))
