"""Where one step's time goes on a card: the whole, the host's part, and each kernel's.

Kernels overlap, so each is charged the time from the end of the one before it to its own end.
"""

import argparse
import collections
import itertools
import json
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.steps import NO_POSITION, Admission, NewSequence, StateRole, StateUpdate, Step
from octavo.protocol.transport import codec
from octavo.worker.kernels.interface import PAGE_TOKENS
from octavo.worker.startup.startup import start_runner

TIMED_STEPS, PROFILED_STEPS = 8, 2


def steps(rows: int, cached: int, count: int, temperature: float, runner):
    """Decoding rows are admitted once and go on. Prompts are admitted afresh at each step."""
    random, decoding = np.random.default_rng(0), count == 1
    vocab_size, page_tables = runner.executor.vocab_size, runner.kv_cache.page_tables
    each = -(-(cached + count + 2 * TIMED_STEPS) // PAGE_TOKENS)
    places = itertools.product(range(page_tables), range(rows), range(each))
    pages = [(*place, page) for page, place in enumerate(places, 1)]
    size, states = runner.input_batch.states.pages.shape[1], []
    for slot in range(rows if size else 0):
        first_page = len(pages) + 1 + slot * size
        states.append(StateUpdate(slot, StateRole.LIVE, 0, codec.pack(range(first_page, first_page + size))))
        states += [StateUpdate(slot, role, NO_POSITION, b"") for role in StateRole if role != StateRole.LIVE]
    admissions = [
        Admission(
            random.integers(vocab_size, size=cached + count, dtype=np.int32).tobytes(),
            [NewSequence(slot, 0, 0, b"", cached)],
            SamplingParams(temperature=temperature, seed=slot),
            each * PAGE_TOKENS,
        )
        for slot in range(rows)
    ]
    layout = (codec.pack(range(rows)), codec.pack([count] * rows), rows * decoding)
    yield (first := Step(0, b"", admissions, np.array(pages, np.int32).tobytes(), *layout, state_updates=states))
    while True:
        yield Step(0, b"", [], b"", *layout) if decoding else first


def profile(runner, shape: str, temperature: float, most_kernels: int) -> None:
    rows, cached, count = map(int, shape.split("x"))
    feed, timed = steps(rows, cached, count, temperature, runner), min(TIMED_STEPS, 2 + 8192 // count)
    for _ in range(2):
        runner.launch(next(feed)).reply()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    runner.launch(next(feed))
    start.record()
    began_s = time.perf_counter()
    for _ in range(timed):
        runner.launch(next(feed))
    host_s = time.perf_counter() - began_s
    end.record()
    end.synchronize()
    print(f"{shape}: {start.elapsed_time(end) / timed:.3f} ms a step, and {1000 * host_s / timed:.3f} on the host")
    if most_kernels:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for _ in range(PROFILED_STEPS):
                runner.launch(next(feed))
            torch.cuda.synchronize()
        print_kernels(profiler, most_kernels)
    runner.forget_sequences()


def print_kernels(profiler, most: int) -> None:
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profiler.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    on_card = [one for one in events if one.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    spent_us, launches, last_us = collections.Counter(), collections.Counter(), min(one["ts"] for one in on_card)
    for event in sorted(on_card, key=lambda one: one["ts"] + one["dur"]):
        name, end_us = f"{event['name'][:60]} {event['args'].get('grid', '')}", event["ts"] + event["dur"]
        spent_us["(idle)"] += max(event["ts"] - last_us, 0)
        spent_us[name] += end_us - max(last_us, event["ts"])
        launches[name] += 1
        last_us = end_us
    for name, total_us in spent_us.most_common(most):
        print(f"  {total_us / PROFILED_STEPS:9.1f} us {launches[name] / PROFILED_STEPS:5.0f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder. Its weights are random")
    parser.add_argument("shapes", nargs="+", metavar="ROWSxCACHEDxNEW", help="32x512x1 decodes, and 2x0x4000 prefills")
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--kernels", type=int, default=16, help="how many of the largest to list")
    parser.add_argument("--settings", type=json.loads, default={}, help='as JSON, such as {"quantize": "fp8"}')
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with tempfile.TemporaryDirectory() as run_folder:
        settings = Settings(model=arguments.model, device="cuda", random_weights=True, **arguments.settings)
        runner = start_runner(settings, 0, Path(run_folder)).runner
        for shape in arguments.shapes:
            profile(runner, shape, arguments.temperature, arguments.kernels)


if __name__ == "__main__":
    main()
