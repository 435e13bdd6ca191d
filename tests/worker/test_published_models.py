"""Each recent family at its published dimensions: the size of its KV cache, and the GPU dry run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.dry_run_models import cache_size, with_few_layers
from support.engine import Engine
from support.hybrids import save_hybrid
from support.published import PUBLISHED
from support.triton_kernels import triton_kernels


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_cache_is_as_large_as_the_arithmetic_says(name):
    model = PUBLISHED[name]
    size = cache_size(model.config)
    assert (size.kv, size.window_kv) == (2 * model.kv, 2 * model.window_kv)
    # A state takes whole pages, and each layer's part of it starts a new one.
    assert 4 * model.state <= size.state <= 4 * model.state * 1.02 + bool(model.state) * 2 * 16 * size.kv


def test_the_default_cache_lets_a_request_fill_every_slot_though_states_dwarf_its_kv(tmp_path):
    capacity = Engine.of(save_hybrid(tmp_path, linear_value_head_dim=256), max_sequences=2, max_length=64).capacity
    assert capacity.can_hold(30, 64, 2, 0)


def test_a_dry_run_keeps_one_layer_of_each_kind():
    text = with_few_layers(PUBLISHED["Gemma 4 E2B"].config)["text_config"]
    assert (text["layer_types"], text["num_kv_shared_layers"]) == (["sliding_attention", "full_attention"] * 2, 2)
    assert with_few_layers(PUBLISHED["Nemotron 3 Nano"].config)["hybrid_override_pattern"] == "ME*"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_what_is_new_in_kind_compiles_and_no_step_compiles_or_syncs_after_warm_up():
    """An Ada card has as little shared memory as any."""
    triton_kernels()
    names = [name for name, model in PUBLISHED.items() if model.compiled is not None]
    options = ["--capability", "89", "--requests", "6", "--settings", json.dumps({"max_sequences": 4})]
    options.append("--one-of-each-kind")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.dry_run_models", *options, *names]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True)
    assert (run.returncode, run.stdout.count(": passed")) == (0, len(names)), run.stdout + run.stderr
