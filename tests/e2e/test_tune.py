"""`octavo tune` in real processes. The interpreter stands in for the card, and a count of launches for its clock."""

import json
import re

import pytest

from support.card import in_workers
from support.engine import Engine
from support.models import random_ids, smallest_model
from support.servers import Server, command
from support.triton_kernels import DEVICE

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="it injects faults into the stand-in for a card")
SMALL = ("--quantize", "int8", "--max-sequences", 1, "--step-tokens", 8, "--max-length", 16, "--kv-cache-tokens", 64)

# A tile's fault goes by its number of stages, which the interpreter has no use for. The wrong one is the quickest.
CANDIDATES = """
    import os, signal
    from triton.runtime.interpreter import InterpretedFunction
    from octavo.worker.kernels.triton import packed
    from octavo.worker.tuning import candidates, layers, model, timing

    NAMES, COSTS = {11: "wrong", 12: "crashing", 13: "slow", 14: "quick"}, {11: 1, 13: 30, 14: 5}
    clock, run, bind = [0], InterpretedFunction.run, InterpretedFunction.__getitem__

    def launch(self, *arguments, **options):
        name = NAMES.get(stages := options.get("num_stages"))
        clock[0] += COSTS.get(stages, 10)
        if name == "crashing":
            os.kill(os.getpid(), signal.SIGSEGV)
        run(self, *arguments, **options)
        if name == "wrong":
            arguments[10].mul_(2)
        if name == "quick" and "octavo.worker" in sys.orig_argv:
            print("served with the quick tile", file=sys.stderr)

    def launch_from_python(self, grid):  # which a graph's replay saves
        clock[0] += 10
        return bind(self, grid)

    InterpretedFunction.run, InterpretedFunction.__getitem__ = launch, launch_from_python
    timing.now, timing.RUNS, layers.MOST_LAYERS, model.DECODE_STEPS = lambda: clock[0] / 1e6, 1, 1, 2
    candidates._options = lambda *_: [(name, packed.PackedTile(16, 64, 4, key, 1)) for key, name in NAMES.items()]
"""


@pytest.mark.timeout(600)
def test_it_keeps_what_is_right_and_quicker_and_serve_uses_it(tmp_path):
    model = smallest_model(tmp_path / "model")
    env = in_workers(tmp_path, CANDIDATES) | {"OCTAVO_TUNING_DIR": str(tmp_path / "records")}
    run = command("tune", model, *SMALL, "--jobs", 1, env=env)
    assert run.returncode == 0, run.stderr
    print(run.stdout)
    assert "checking and timing tiles" in run.stderr
    for line in (
        r"FAILED packed, wrong: .*quantised matmul kernel differs from its reference",
        r"FAILED packed, crashing: the process ended with Segmentation fault",
        r"int8 \d+ x 32 +1 +packed, quick +10\.0 +5\.0 +kept",
        r"tuned tiles .* kept",
        r"step-graphs .* kept",
        r"overlap .* not tried: it needs a Hopper GPU",
    ):
        assert re.search(f"^{line}", run.stdout, re.MULTILINE), line
    [record] = (tmp_path / "records").iterdir()
    tuning = json.loads(record.read_text())["tuning"]
    assert tuning["trials"] == ["step-graphs"]
    assert {tuple(choice["tile"]) for choice in tuning["tiles"]} == {(16, 64, 4, 14, 1)}

    expected = Engine.of(model, quantize="int8", cpu_kernels="torch").generate(random_ids(5), 4).tokens
    with Server(model, *SMALL, env=env) as server:
        assert server.ready(240).tokens(random_ids(5), 4) == expected
        [worker] = [actor for actor in server.status()["actors"] if actor["role"] == "worker"]
        assert (worker["gpu_path"], worker["tuned"], worker.get("fallbacks")) == ("graphs", True, None)
        for words in ("optional paths: step-graphs", "tuned for this card", "served with the quick tile"):
            assert words in server.log


def test_it_says_so_where_there_is_no_card(tiny):
    run = command("tune", tiny, "--device", "cpu")
    assert (run.returncode, run.stdout) == (1, "")
    assert "nothing to tune without an Ampere or newer GPU" in run.stderr
