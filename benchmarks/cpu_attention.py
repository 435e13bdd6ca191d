"""The CPU's attention kernel alone, on one thread, for each type of KV cache.

It gives the least processor time of several calls. A decoding row reads another layer's KV in each call, so that the
KV comes from memory, as it does in a model.
"""

import argparse
import time

import torch

from octavo.worker.doctor.kv_cache import store_by_head
from octavo.worker.kernels.accuracy import RandomInputs
from octavo.worker.kernels.cpu.kernels import cpu_kernels
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.library import open_library, runnable_builds
from octavo.worker.kernels.interface import AttentionParams

# SmolLM2-135M, SmolLM2-1.7B and all-MiniLM-L6-v2.
SMALL, LARGE = AttentionParams(9, 3, 64, 0.125), AttentionParams(32, 32, 64, 0.125)
ENCODER = AttentionParams(12, 12, 32, 32**-0.5, causal=False)
# Each has its rows' queries and keys.
CASES = {
    "135M, prefill": (SMALL, [(512, 4000)]),
    "135M, decode": (SMALL, [(1, 4000)]),
    "135M, 4 tokens": (SMALL, [(4, 4000)]),
    "135M, 16 tokens": (SMALL, [(16, 4000)]),
    "1.7B, decode": (LARGE, [(1, 4000)]),
    "encoder": (ENCODER, [(length, length) for length in range(10, 251, 30)]),
}
# More than the processor's caches hold.
LAYERS_BYTES = 128 << 20


def measure(kernels, params, shapes, dtype, calls):
    """Returns the seconds of one call, and the bytes of its KV."""
    rows, keys, queries, floats = RandomInputs(torch.device("cpu"), torch.float32).attention(
        params, shapes, False, None
    )
    cache, plan, queries = (
        store_by_head(kernels, floats, dtype),
        kernels.plan_attention(rows, keys),
        queries.contiguous(),
    )
    layers, times_s = [cache.clone() for _ in range(1 + LAYERS_BYTES // cache.nbytes)], []
    for call in range(calls):
        began_s = time.thread_time()
        plan(queries, layers[call % len(layers)], params)
        times_s.append(time.thread_time() - began_s)
    return min(times_s), cache.nbytes * sum(length for _, length in shapes) / len(floats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-kernels", default=runnable_builds()[0])
    parser.add_argument("--calls", type=int, default=10)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    kernels = cpu_kernels(Launcher(open_library(arguments.cpu_kernels)))
    for name, (params, shapes) in CASES.items():
        pairs = sum(count * length - params.causal * count * (count - 1) // 2 for count, length in shapes)
        operations = 4 * pairs * params.heads * params.head_dim
        for dtype in (torch.float32, torch.int16, torch.int8):
            time_s, kv_bytes = measure(kernels, params, shapes, dtype, arguments.calls)
            rates = f"{operations / time_s / 1e9:7.1f} GFLOP/s {kv_bytes / time_s / 1e9:6.1f} GB/s"
            print(f"{name:16}{str(dtype).removeprefix('torch.'):8}{1000 * time_s:8.2f} ms {rates}", flush=True)


if __name__ == "__main__":
    main()
