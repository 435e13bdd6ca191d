"""Models with recurrent layers take the fast paths: one call on a CPU, and checked kernels in graphs on a GPU."""

import copy
import dataclasses
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from octavo.protocol.config.settings import Settings
from octavo.protocol.config.tuning import Tuning
from octavo.protocol.messages.diagnosis import TimeModel
from octavo.protocol.messages.steps import SCRATCH_PAGE
from octavo.protocol.transport import codec
from octavo.worker.kernels import choice, reference
from octavo.worker.kernels.accuracy import CheckError
from octavo.worker.kernels.columns import SOURCE
from octavo.worker.kernels.cpu import library
from octavo.worker.kernels.interface import StatePlan
from octavo.worker.tuning import timing
from octavo.worker.tuning.model import time_model
from support.card import stand_in
from support.engine import Engine
from support.hybrids import save_hybrid
from support.models import random_ids, reference_tokens
from support.parity import assert_matches_reference
from support.triton_kernels import DEVICE, triton_kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding holds whatever its memory did
on_the_stand_in = pytest.mark.skipif(DEVICE.type != "cpu", reason="it injects faults into the stand-in for a card")
SMALL = {"dtype": "float32", "max_sequences": 3, "step_tokens": 24, "max_length": 64, "kv_cache_tokens": 2048}


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    """The interpreter takes a while over every head."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return save_hybrid(tmp_path_factory.mktemp("smallest"), hidden_size=32, intermediate_size=32, **heads, **layers)


@pytest.mark.skipif(not library.runnable_builds(), reason="the CPU's kernels need a C++ compiler")
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2"])
def test_a_pass_on_a_cpu_is_one_call_and_decoding_is_replayed(model_type, tmp_path, monkeypatch):
    engine, calls, call = Engine.of(save_hybrid(tmp_path, model_type), max_length=128), [], library.Library.bind
    monkeypatch.setattr(library.Library, "bind", lambda *given, **more: calls.append(given[1]) or call(*given, **more))
    for length in (3, 70):
        engine.submit(random_ids(length), 4)
    engine.finish()
    forward = ["plan_states", "advance", "run", "run"]
    assert (len(engine.steps), calls) == (4, [*forward, "choose", "record", *forward])


@pytest.fixture
def card(monkeypatch):
    return lambda checked: DEVICE.type == "cpu" and stand_in(monkeypatch, checked=checked)


@pytest.mark.slow
def test_the_checks_pass_and_padded_graphs_equal_transformers(smallest, card):
    card(checked=True)
    engine = Engine.of(smallest, device=DEVICE.type, **SMALL)
    assert engine.paths.path == "graphs"
    assert_matches_reference(engine, smallest, lengths=(27, 5), new_tokens=3, width=2)


@pytest.mark.slow
def test_triton_commits_accepted_tokens_in_both_models(smallest, card):
    card(checked=False)
    engine = Engine.of(smallest, device=DEVICE.type, speculate=smallest, enforce_eager=True, **SMALL)
    assert engine.generate(random_ids(5), 8).tokens == reference_tokens(smallest, random_ids(5), 8)
    assert sum(step.decode_rows and max(codec.unpack(step.counts)) > 1 for step in engine.steps) > 1


@pytest.mark.slow
def test_warm_up_reaches_every_variant_that_a_recurrent_draft_model_and_its_commit_take(tmp_path):
    """This dry run compiles nothing, and only notes what each launch is specialised on."""
    triton_kernels()
    tests = Path(__file__).parents[1]
    config = json.loads((tests.parent / "benchmarks/shapes/qwen3.5-0.8b/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2, "full_attention_interval": 2}))
    settings = json.dumps({"speculate": str(tmp_path), "max_sequences": 4})
    options = [tmp_path, "--compile", "", "--requests", "12", "--settings", settings]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.dry_run_models", *options]
    run = subprocess.run(command, cwd=tests, env=env, capture_output=True, text=True)
    assert (run.returncode, run.stdout.count(": passed")) == (0, 1), run.stdout + run.stderr


def wrong_result(kernel):
    def call(*arguments):
        result = kernel(*arguments)
        (result.moves if isinstance(result, StatePlan) else result)[-1] *= 2
        return result

    return call


def stores_nothing_in_decode(kernel):
    return lambda *given: kernel(*copy.deepcopy(given) if given[-1].rows.decode_rows else given)


@on_the_stand_in
@pytest.mark.parametrize(
    ("field", "fault", "name"),
    [
        ("gate", wrong_result, "gate"),
        ("plan_states", wrong_result, "state planning"),
        ("convolve", wrong_result, "convolution"),
        ("convolve", stores_nothing_in_decode, "convolution state"),
        ("scan", wrong_result, "scan"),
        ("scan", stores_nothing_in_decode, "scan state"),
    ],
)
def test_a_wrong_kernel_is_named(smallest, card, monkeypatch, field, fault, name):
    card(checked=True)
    kernels = dataclasses.replace(reference.KERNELS, **{field: fault(getattr(reference.KERNELS, field))})
    monkeypatch.setattr(choice, "checked_triton_kernels", lambda *_: kernels)
    with pytest.raises(CheckError, match=f"the {name} kernel"):
        Engine.of(smallest, enforce_eager=True, **SMALL)


@on_the_stand_in
def test_tuning_times_decode_steps_that_read_states_of_their_own(smallest, card, monkeypatch):
    card(checked=False)
    sources = []

    def scan(x, gates, params, memory, plan):
        sources.extend(plan.pages[plan.moves[: plan.rows.decode_rows, SOURCE]].tolist())
        return reference.KERNELS.scan(x, gates, params, memory, plan)

    monkeypatch.setattr(choice, "checked_triton_kernels", lambda *_: dataclasses.replace(reference.KERNELS, scan=scan))
    monkeypatch.setattr(timing, "least_seconds", lambda run: run() or 1.0)
    monkeypatch.setattr(signal, "alarm", lambda _: None)
    times = time_model(TimeModel(Settings(model=smallest, enforce_eager=True, **SMALL), Tuning()))
    assert list(times.step_ms) == ["decode 1", "decode 3", "prefill 24"]
    assert sources and not any(SCRATCH_PAGE in pages for pages in sources)
