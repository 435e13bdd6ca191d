"""Time and resident memory as requests multiply. At most `--max-sequences` of them are live at once."""

import argparse
import time

import psutil

import octavo
from octavo.services.bench.workloads import Workload

PROMPT_TOKENS, NEW_TOKENS = 96, 32


def main(arguments):
    settings = {"max_sequences": arguments.max_sequences, "quantize": arguments.quantize, "log_level": "warning"}
    with octavo.serve(arguments.model, device="cpu", model_defaults=False, speculate="off", **settings) as client:
        processes = [psutil.Process(actor["pid"]) for actor in client.status()["actors"]]
        for seed, count in enumerate(arguments.requests):
            requests = Workload("scaling", count, (PROMPT_TOKENS,) * 2, (NEW_TOKENS,) * 2).requests(seed)
            began_s = time.perf_counter()
            client.generate([request.prompt for request in requests], max_new_tokens=NEW_TOKENS, ignore_eos=True)
            wall_s, resident_gb = time.perf_counter() - began_s, sum(one.memory_info().rss for one in processes) / 1e9
            print(f"{count:5} requests {wall_s:6.1f} s {wall_s / count:6.3f} s each {resident_gb:5.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--max-sequences", type=int, default=16)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16, 160, 48])
    main(parser.parse_args())
