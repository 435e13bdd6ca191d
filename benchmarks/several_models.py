"""What a second model costs the first: while it loads, is idle or is busy, and once it has been unloaded.

One deployment serves the first model throughout, and the second is loaded and unloaded in each round, so that the
cases take turns. The speeds and their ratios are medians of the rounds.

An idle model costs less than a machine's speed drifts during a load. So that cost is found from many pairs of short
requests, in one of which the idle model's processes are suspended, and from the processor time while nothing is asked.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import time
from collections import defaultdict

import psutil

import octavo
from octavo.protocol.host import usable_cores
from octavo.services.bench.workloads import Workload

PROMPT_TOKENS, SHORT_TOKENS = 128, 16
_seeds = itertools.count()


async def generate(client, arguments, short=False):
    """Returns how many tokens were generated."""
    prompt_tokens, tokens = (SHORT_TOKENS, SHORT_TOKENS) if short else (PROMPT_TOKENS, arguments.tokens)
    workload = Workload("several", arguments.requests, (prompt_tokens,) * 2, (tokens,) * 2)
    prompts = [request.prompt for request in workload.requests(next(_seeds))]
    results = await client.generate(prompts, max_new_tokens=tokens, ignore_eos=True)
    return sum(len(result.token_ids) for result in results)


async def tokens_per_s(clients, arguments, short=False):
    began_s = time.perf_counter()
    counts = await asyncio.gather(*(generate(client, arguments, short) for client in clients))
    return sum(counts) / (time.perf_counter() - began_s)


async def tokens_per_s_until(task, client, arguments):
    began_s, count = time.perf_counter(), 0
    while not task.done():
        count += await generate(client, arguments)
    task.result()
    return count / (time.perf_counter() - began_s)


async def beside_idle_over_suspended(client, others, arguments):
    """The speed while the other processes are idle, over that while they cannot run, for each pair of requests."""
    found = []
    for number in range(arguments.pairs):
        speeds = {}
        for is_suspended in (bool(number % 2), not number % 2):
            for process in others if is_suspended else ():
                process.suspend()
            try:
                speeds[is_suspended] = await tokens_per_s([client], arguments, short=True)
            finally:
                for process in others:
                    process.resume()
        found.append(speeds[False] / speeds[True])
    return found


def median_and_interval(values):
    """The median, with its 95% confidence interval from the order statistics."""
    ordered, outside = sorted(values), max(int(len(values) / 2 - 0.98 * len(values) ** 0.5), 0)
    return f"{statistics.median(ordered):.3f} ({ordered[outside]:.3f}-{ordered[-1 - outside]:.3f})"


def ratios(speeds, alone):
    own = [speed / base for speed, base in zip(speeds, alone, strict=True)]
    return f"{statistics.median(own):.3f} ({min(own):.3f}-{max(own):.3f})"


async def processes(client):
    return [psutil.Process(actor["pid"]) for actor in (await client.status())["actors"]]


async def idle_cores(client, seconds):
    """How many cores all of the deployment's processes keep busy while it has no request."""
    actors = await processes(client)
    await asyncio.sleep(1)
    before_s = sum(sum(actor.cpu_times()[:2]) for actor in actors)
    await asyncio.sleep(seconds)
    return (sum(sum(actor.cpu_times()[:2]) for actor in actors) - before_s) / seconds


async def main(arguments):
    # Prompt lookup would make the speed depend on whether an answer happens to loop.
    settings = {"device": "cpu", "port": 0, "model_defaults": False, "speculate": "off", "log_level": "warning"}
    speeds, idle, paired, left = defaultdict(list), {}, [], 0
    async with await octavo.serve_async(arguments.model, quantize=arguments.quantize, **settings) as first:
        await generate(first, arguments)
        for number in range(arguments.rounds):
            speeds["alone"].append(await tokens_per_s([first], arguments))
            own = await processes(first)
            if not number:
                idle["alone"] = await idle_cores(first, arguments.idle_s)
            load = first.load_model(arguments.model, served_model_name="second", quantize=arguments.quantize)
            speeds["while_another_loads"].append(await tokens_per_s_until(asyncio.create_task(load), first, arguments))
            async with await octavo.connect_async(first.name, model="second") as second:
                await generate(second, arguments)
                speeds["both_busy_in_all"].append(await tokens_per_s([first, second], arguments))
            theirs = set(await processes(first)) - set(own)
            paired += await beside_idle_over_suspended(first, theirs, arguments)
            if not number:
                idle["beside_an_idle_model"] = await idle_cores(first, arguments.idle_s)
            await first.unload_model("second")
            left += sum(process.is_running() for process in theirs)
    report = {
        "tokens_per_s": {case: round(statistics.median(own), 1) for case, own in speeds.items()},
        "of_alone": {case: ratios(own, speeds["alone"]) for case, own in speeds.items()},
        "beside_an_idle_model": median_and_interval(paired),
        "idle_percent_of_a_core": {case: round(100 * cores, 2) for case, cores in idle.items()},
        "cores": usable_cores(),
        "processes_left_after_unloading": left,
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    for flag, default in (("--rounds", 7), ("--pairs", 30), ("--requests", 1), ("--tokens", 128), ("--idle-s", 30)):
        parser.add_argument(flag, type=int, default=default)
    asyncio.run(main(parser.parse_args()))
