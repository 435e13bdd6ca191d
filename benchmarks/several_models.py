"""What a second model costs the first: while it is idle, while it is busy, and once it has been unloaded.

One deployment serves the first model throughout, and the second is loaded and unloaded in each round, so that the
cases take turns. The speeds are medians of the rounds. Processor time is also counted while nothing is asked, since
that does not depend on what else the machine is doing.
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

PROMPT_TOKENS = 128
_seeds = itertools.count()


async def generate(client, arguments):
    """Returns how many tokens were generated."""
    workload = Workload("several", arguments.requests, (PROMPT_TOKENS,) * 2, (arguments.tokens,) * 2)
    prompts = [request.prompt for request in workload.requests(next(_seeds))]
    results = await client.generate(prompts, max_new_tokens=arguments.tokens, ignore_eos=True)
    return sum(len(result.token_ids) for result in results)


async def tokens_per_s(clients, arguments):
    began_s = time.perf_counter()
    counts = await asyncio.gather(*(generate(client, arguments) for client in clients))
    return sum(counts) / (time.perf_counter() - began_s)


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
    settings = {"device": "cpu", "port": 0, "model_defaults": False, "log_level": "warning"}
    speeds, idle, left = defaultdict(list), {}, 0
    async with await octavo.serve_async(arguments.model, quantize=arguments.quantize, **settings) as first:
        await generate(first, arguments)
        for number in range(arguments.rounds):
            speeds["alone"].append(await tokens_per_s([first], arguments))
            own = await processes(first)
            if not number:
                idle["alone"] = await idle_cores(first, arguments.idle_s)
            await first.load_model(arguments.model, served_model_name="second", quantize=arguments.quantize)
            async with await octavo.connect_async(first.name, model="second") as second:
                await generate(second, arguments)
                speeds["beside_an_idle_model"].append(await tokens_per_s([first], arguments))
                speeds["both_busy_in_all"].append(await tokens_per_s([first, second], arguments))
            theirs = set(await processes(first)) - set(own)
            if not number:
                idle["beside_an_idle_model"] = await idle_cores(first, arguments.idle_s)
            await first.unload_model("second")
            left += sum(process.is_running() for process in theirs)
    medians = {case: statistics.median(values) for case, values in speeds.items()}
    report = {
        "tokens_per_s": {case: round(speed, 1) for case, speed in medians.items()},
        "of_alone": {case: round(speed / medians["alone"], 3) for case, speed in medians.items()},
        "idle_percent_of_a_core": {case: round(100 * cores, 2) for case, cores in idle.items()},
        "cores": usable_cores(),
        "processes_left_after_unloading": left,
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    for flag, default in (("--rounds", 7), ("--requests", 1), ("--tokens", 128), ("--idle-s", 30)):
        parser.add_argument(flag, type=int, default=default)
    asyncio.run(main(parser.parse_args()))
