"""Times an 8B and a 0.6B model's linear layers with many tiles, on a Hopper card, and writes the table of the best.

Each is timed in a graph, as a chain of layers with their norms and activations, over more weights than the cache holds.
"""

import argparse
import collections
import functools
import itertools
import json
import multiprocessing
import time
from pathlib import Path

import torch

from octavo.worker.kernels import fused
from octavo.worker.kernels.fused.tiles import TABLE, Tile
from octavo.worker.kernels.interface import FP8, NIBBLES, Norm, Weights
from octavo.worker.layers.matrices import Dense, Nibbled, Scaled

DEVICE, KERNELS = "cuda", fused.kernels(overlap=True, own_matmuls=True)
LARGE = [("in", 6144, 4096), ("out", 4096, 4096), ("gated", 28672, 4096), ("out", 4096, 14336)]
SMALL = [("in", 4096, 1024), ("out", 1024, 2048), ("gated", 6144, 1024), ("out", 1024, 3072)]
LAYERS = {"floats": [*LARGE, *SMALL, ("in", 128256, 4096), ("in", 151936, 1024)], "fp8": LARGE, "nibbles": LARGE}
# The steps for which each tile of tokens is tried.
STEPS = {1: [1], 16: [1, 16, 32], 32: [32, 64], 64: [64, 128, 192], 128: [128, 256], 256: [192, 256]}
WEIGHT_BYTES = {"floats": 2, "fp8": 1, "nibbles": 0.5}
AHEAD_BYTES, CHAIN_BYTES = 12 << 20, 200 << 20


def candidates(form: str):
    for rows, inputs, warps in itertools.product((2, 4, 8), (1024, 2048, 4096), (4, 8)):
        if form != "nibbles" and 256 * warps <= inputs and 2048 <= rows * inputs * WEIGHT_BYTES[form] <= 4096 * warps:
            yield Tile(1, rows, inputs, warps)
    sizes = itertools.product((16, 32, 64, 128, 256), (16, 32, 64, 128), (64, 128, 256), (3, 4, 6), *[(0, 1)] * 2)
    for tokens, rows, inputs, stages, bulk, folds in sizes:
        rounds = form == "fp8" and tokens > 64
        shared_bytes = stages * inputs * (rows * WEIGHT_BYTES[form] + tokens * (1 if rounds else 2))
        unfit = [
            not 44e3 < shared_bytes < (200e3 if tokens >= 64 else 115e3),
            rows < 64 and (tokens > 32 or bulk or form != "floats"),
            folds and (form != "floats" or tokens > 32 or bulk or stages > 4),
            form == "nibbles" and (inputs < 256 or bulk),
            form == "fp8" and inputs < 128,
            form != "nibbles" and tokens > 128 and not bulk,
        ]
        if not any(unfit):
            yield Tile(tokens, rows, inputs, 8 if rows == 128 and tokens >= 64 else 4, stages, bulk, folds, int(rounds))


def variants(tile: Tile, form: str, tokens: int, rows: int, inputs: int):
    """Those that need no further compiling, by their splits."""
    for splits in (1, 2, 4, 8):
        programs = -(-tokens // tile.tokens) * rows // tile.rows * splits
        may_split = tile.tokens > 1 and not tile.folds_norm and splits <= tile.most_splits and programs < 900
        if programs >= 60 and (splits == 1 or (may_split and inputs % (splits * tile.inputs) == 0)):
            ahead_bytes = min(AHEAD_BYTES // (rows * splits), int(inputs * WEIGHT_BYTES[form]) // splits) // 128 * 128
            choices = [(0, 0)] if tile.tokens == 1 else [(ahead_bytes, 0), (ahead_bytes, 1), (0, 0)]
            yield [tile._replace(splits=splits, ahead_bytes=ahead, late=late) for ahead, late in choices]


@functools.cache
def noise(dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bfloat16:
        return torch.empty(128256 * 4096, dtype=dtype, device=DEVICE).normal_(0, 0.02)
    return noise(torch.bfloat16).view(dtype) if dtype == NIBBLES else (50 * noise(torch.bfloat16)[: 1 << 28]).to(dtype)


@functools.cache
def matrices(form: str, rows: int, inputs: int) -> list:
    count = min(max(int(CHAIN_BYTES / (rows * inputs * WEIGHT_BYTES[form])), 3), 24)
    dtype, columns = {"floats": (torch.bfloat16, inputs), "fp8": (FP8, inputs), "nibbles": (NIBBLES, inputs // 4)}[form]
    pieces = noise(dtype)[: len(noise(dtype)) // (rows * columns) * rows * columns].view(-1, rows, columns)
    scales = torch.full((rows,), 0.02, device=DEVICE)
    groups = torch.tensor([0.005, 136], dtype=torch.bfloat16, device=DEVICE).repeat(inputs // 128, rows, 1)
    make = {
        "floats": lambda values: Dense(values, None),
        "fp8": lambda values: Scaled(Weights(values, scales, None)),
        "nibbles": lambda values: Nibbled(Weights(values, None, None, groups)),
    }
    return [make[form](pieces[place % len(pieces)]) for place in range(count)]


def run_layer(matrix, tile: Tile | None, kind: str, x, norm: Norm, stream):
    if tile:
        stages = (
            (None, None, False, stream) if kind == "out" else (norm, "silu" if kind == "gated" else None, True, None)
        )
        return KERNELS.multiply_few(x, matrix.weights, *stages, tile=tile)
    if kind == "out":
        return matrix.accumulate(KERNELS, x, stream)
    product = matrix.multiply(KERNELS, KERNELS.normalize(x, norm))
    return KERNELS.activate(product, "silu", True) if kind == "gated" else product


def check(ours, usual, tile: Tile | None) -> None:
    """Loosely, since one of the two may round its inputs to FP8."""
    if not (ours - usual).norm() < 0.1 * usual.norm():
        raise ArithmeticError(f"{tile} gives a wrong result")


def time_us(chain: list, run) -> float:
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    graph.capture_begin()
    for matrix in chain:
        run(matrix)
    graph.capture_end()
    with CARD:
        for event in events:
            graph.replay()
            event.record()
        event.synchronize()
    return round(1000 * min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / len(chain), 2)


def measure(job: tuple[str, Tile | None]) -> list:
    (form, tile), results = job, []
    steps = STEPS[tile.tokens] if tile else sorted({*itertools.chain(*STEPS.values())})
    for tokens, (kind, rows, inputs) in itertools.product(steps, LAYERS[form]):
        if tile and ((tile.folds_norm and kind == "out") or (tile.tokens == 1 and tile.inputs >= 2 * inputs)):
            continue
        chain, x = matrices(form, rows, inputs), 50 * noise(torch.bfloat16)[: tokens * inputs].view(tokens, -1)
        stream = x.new_zeros(tokens, rows if kind == "out" else 1)
        run = functools.partial(run_layer, kind=kind, x=x, norm=Norm(x[0] + 1, None, 1e-5), stream=stream)
        for group in variants(tile, form, tokens, rows, inputs) if tile else [[None]]:
            ours, usual = (run(chain[0], one, stream=torch.zeros_like(stream)).float() for one in (group[0], None))
            check(ours, usual, group[0])
            for one in group:
                results.append(
                    [form, tokens, rows, inputs, one, us := time_us(chain, functools.partial(run, tile=one))]
                )
                if us > 10 + 2 * max(chain[0].weights.values.nbytes / 2.5e6, tokens * rows * inputs / 3e8):
                    break
    return results


def start_worker(card) -> None:
    global CARD
    CARD = card
    torch.cuda.set_stream(torch.cuda.Stream())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8, help="they compile side by side, and take turns to time")
    parser.add_argument("--timings", type=Path, help="also write every timing here")
    arguments, began_s, forking = parser.parse_args(), time.monotonic(), multiprocessing.get_context("fork")
    jobs, timed = [(form, tile) for form in LAYERS for tile in (None, *candidates(form))], collections.defaultdict(list)
    with forking.Pool(arguments.workers, start_worker, [forking.Lock()]) as pool:
        for result in itertools.chain.from_iterable(pool.imap_unordered(measure, jobs)):
            timed[tuple(result[:4])].append(result[4:])
            if arguments.timings:
                with arguments.timings.open("a") as timings:
                    print(json.dumps(result), file=timings)
    best = [[*key, min(own, key=lambda one: one[1])[0]] for key, own in sorted(timed.items())]
    TABLE.write_text("".join(json.dumps(line) + "\n" for line in best))
    print(f"{sum(map(len, timed.values()))} timings in {time.monotonic() - began_s:.0f} s; wrote {TABLE}")


if __name__ == "__main__":
    main()
