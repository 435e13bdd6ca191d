"""Tokens/s of a pipeline of single-threaded stages, over those of one single-threaded rank, in runs taken in turns."""

import argparse
import os
import statistics
import time
from contextlib import ExitStack

import octavo
from octavo.services.bench.workloads import WORKLOADS


def run(client, workload, seed):
    """Returns the tokens/s, and the tokens."""
    requests = workload.requests(seed)
    options = {"max_new_tokens": requests[0].new_tokens, "temperature": 0, "ignore_eos": True}
    began_s = time.perf_counter()
    results = client.generate([request.prompt for request in requests], **options)
    return workload.counted_tokens(requests) / (time.perf_counter() - began_s), [one.token_ids for one in results]


def main(arguments):
    os.environ["OMP_NUM_THREADS"] = "1"
    settings = {"device": "cpu", "quantize": arguments.quantize, "speculate": arguments.speculate}
    settings |= {"model_defaults": False, "log_level": "warning", "kv_cache_tokens": 8192}
    stages = {"pipeline_parallel": arguments.stages, "pipeline_partition": arguments.partition}
    with ExitStack() as stack:
        one, staged = (
            stack.enter_context(octavo.serve(arguments.model, name=f"{name}-{os.getpid()}", **settings | own))
            for name, own in (("one", {}), ("stages", stages))
        )
        for name, client in (("one rank", one), ("stages", staged)):
            sizes = [actor["weight_bytes"] for actor in client.status()["actors"] if actor["role"] == "worker"]
            print(f"{name}: {' + '.join(f'{size / 1e9:.2f}' for size in sizes)} GB of weights", flush=True)
        ratios = []
        for seed in range(arguments.rounds):
            (alone, expected), (together, tokens) = (
                run(own, WORKLOADS[arguments.workload], seed) for own in (one, staged)
            )
            assert tokens == expected, "the stages gave other tokens"
            ratios.append(together / alone)
            print(f"{together:.1f} against {alone:.1f} tokens/s: {ratios[-1]:.2f}", flush=True)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{arguments.workload}: {statistics.median(ratios):.2f} ({spread}), with the same tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--workload", default="cpu-batch", choices=["cpu-batch", "cpu-single", "cpu-prefill"])
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--partition")
    parser.add_argument("--quantize")
    parser.add_argument("--speculate", default="off")
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args())
