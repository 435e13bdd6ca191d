"""Tokens/s of `--model-impl transformers` beside the native family's, through HTTP and in turns."""

import argparse
import json
import statistics

import uvloop

from octavo.services.bench.runs import run_benchmark
from octavo.services.bench.variations import Variation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", action="append", help="may be repeated; by default cpu-single and cpu-batch")
    parser.add_argument("--settings", type=json.loads, default={}, help="a JSON object of the server's settings")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    workloads = arguments.workload or ["cpu-single", "cpu-batch"]

    def tokens_per_s(impl: str) -> list[float]:
        settings = {"model_defaults": False, "log_level": "warning", "model_impl": impl} | arguments.settings
        report = uvloop.run(run_benchmark(arguments.model, settings, workloads, "http", 1, Variation()))
        return [figures.tokens_per_s for figures in report.workloads]

    rounds = [zip(tokens_per_s("transformers"), tokens_per_s("auto"), strict=True) for _ in range(arguments.rounds)]
    for workload, *pairs in zip(workloads, *rounds, strict=True):
        traced, native = (statistics.median(rates) for rates in zip(*pairs, strict=True))
        ratios = sorted(round(ours / theirs, 2) for ours, theirs in pairs)
        print(json.dumps({"workload": workload, "transformers": traced, "native": native, "ratios": ratios}))


if __name__ == "__main__":
    main()
