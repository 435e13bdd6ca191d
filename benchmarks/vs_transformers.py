"""Octavo, through HTTP, beside `transformers.generate`: the same model, number type and threads, in one run."""

import argparse
import json
import subprocess
import sys
import time

import torch
import transformers
import uvloop

import octavo
from octavo.protocol.host import usable_cores
from octavo.services.bench.runs import run_benchmark
from octavo.services.bench.variations import Variation
from octavo.services.bench.workloads import CPU_WORKLOADS, WORKLOADS, Workload


def seconds(action) -> float:
    began_s = time.perf_counter()
    action()
    return time.perf_counter() - began_s


def load_peer(name: str, dtype: str, random_weights: bool):
    config = transformers.AutoConfig.from_pretrained(name)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return (auto.from_config(config, dtype=dtype) if random_weights else auto.from_pretrained(name, dtype=dtype)).eval()


def peer_tokens_per_s(model, workload: Workload, seed: int) -> float:
    requests = workload.requests(seed)
    ids = torch.tensor([request.prompt for request in requests], device=model.device)
    options = {"max_new_tokens": requests[0].new_tokens, "num_beams": workload.beams, "eos_token_id": None}
    wall_s = seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options).cpu())
    return workload.counted_tokens(requests) / wall_s


def start_up(name: str, settings: dict, repeats: int) -> dict[str, float]:
    """The best of several starts, each beside a bare import of torch."""
    imports_s, starts_s, firsts_s, laters_s = [], [], [], []
    for _ in range(repeats):
        imports_s.append(seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True)))
        began_s = time.perf_counter()
        with octavo.serve(name, port=0, **settings) as client:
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
    even = [name for name in WORKLOADS if name != "mixed"]  # the peer takes one rectangular batch
    parser.add_argument("--workload", action="append", choices=even, help="may be repeated")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="float32 on a CPU, bfloat16 on a GPU")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    dtype = "float32" if arguments.device == "cpu" else "bfloat16"
    peer = load_peer(arguments.model, dtype, arguments.random_weights).to(arguments.device)
    settings = {"device": arguments.device, "dtype": dtype, "random_weights": arguments.random_weights}
    settings |= {"model_defaults": False, "log_level": "warning", "memory_fraction": 0.5}  # the peer needs some
    for workload in [WORKLOADS[name] for name in arguments.workload or ()] or CPU_WORKLOADS:
        ours, theirs = [], []
        for seed in range(arguments.repeats):  # in turns, so that a noisy spell falls on both
            benchmark = run_benchmark(arguments.model, settings, [workload.name], "http", 2, Variation())
            ours += uvloop.run(benchmark).workloads
            theirs += [peer_tokens_per_s(peer, workload, 2 * seed + run) for run in range(2)]
        best = max(figures.tokens_per_s for figures in ours)
        row = {"workload": workload.name, "octavo": best, "transformers": round(max(theirs), 1)}
        peak_gb = round(max(figures.peak_resident_bytes for figures in ours) / 1e9, 2)
        print(json.dumps(row | {"ratio": round(best / max(theirs), 2), "octavo_peak_gb": peak_gb}), flush=True)
    print(json.dumps(start_up(arguments.model, settings, arguments.repeats)))


if __name__ == "__main__":
    main()
