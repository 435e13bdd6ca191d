"""Octavo, through HTTP, beside `transformers.generate`: the same model, float32 and threads, in one run."""

import argparse
import json
import subprocess
import sys
import time

import torch
import transformers

import octavo
from octavo.services.bench.runs import run_benchmark
from octavo.services.bench.workloads import CPU_WORKLOADS, Workload
from octavo.worker.host import usable_cores


def seconds(action) -> float:
    began_s = time.perf_counter()
    action()
    return time.perf_counter() - began_s


def peer_tokens_per_s(model, workload: Workload, seed: int) -> float:
    requests = workload.requests(seed)
    ids, new_tokens = torch.tensor([request.prompt for request in requests]), requests[0].new_tokens
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None}
    wall_s = seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options))
    return workload.counted_tokens(requests) / wall_s


def start_up(name: str, repeats: int) -> dict[str, float]:
    """The best of several starts, each beside a bare import of torch."""
    imports_s, starts_s, firsts_s, laters_s = [], [], [], []
    for _ in range(repeats):
        imports_s.append(seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True)))
        began_s = time.perf_counter()
        with octavo.serve(name, device="cpu", dtype="float32", port=0, log_level="warning") as client:
            starts_s.append(time.perf_counter() - began_s)
            for times_s, token in ((firsts_s, 11), (laters_s, 12)):
                times_s.append(
                    seconds(lambda client=client, token=token: client.generate([token] * 20, max_new_tokens=4))
                )
    figures = {
        "import_torch_s": imports_s,
        "ready_s": starts_s,
        "first_request_s": firsts_s,
        "next_request_s": laters_s,
    }
    return {key: round(min(times_s), 3) for key, times_s in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    peer = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    settings = {"device": "cpu", "dtype": "float32", "log_level": "warning"}
    for workload in CPU_WORKLOADS:
        ours, theirs = [], []
        for seed in range(arguments.repeats):  # in turns, so that a noisy spell falls on both
            ours += run_benchmark(arguments.model, settings, [workload.name], "http", repeats=2).workloads
            theirs += [peer_tokens_per_s(peer, workload, 2 * seed + run) for run in range(2)]
        best = max(figures.tokens_per_s for figures in ours)
        row = {"workload": workload.name, "octavo": best, "transformers": round(max(theirs), 1)}
        peak_gb = round(max(figures.peak_resident_bytes for figures in ours) / 1e9, 2)
        print(json.dumps(row | {"ratio": round(best / max(theirs), 2), "octavo_peak_gb": peak_gb}), flush=True)
    print(json.dumps(start_up(arguments.model, arguments.repeats)))


if __name__ == "__main__":
    main()
