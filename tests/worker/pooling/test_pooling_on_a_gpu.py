"""Pooling on the GPU path: on the card if there is one, else under Triton's interpreter, and in the dry run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.card import stand_in
from support.pooling import Pooling, assert_close, save_checkpoint, write_json
from support.triton_kernels import DEVICE, triton_kernels

pytestmark = pytest.mark.slow

# Published sizes, with one layer of each kind.
SHAPES = {
    "mpnet": {"num_hidden_layers": 1, "max_position_embeddings": 514},
    "modernbert": {"num_hidden_layers": 2, "architectures": ["ModernBertForSequenceClassification"]},
    "qwen3": {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151669}
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
}


@pytest.mark.parametrize(("family", "mode"), [("modernbert", "mean"), ("qwen3", "lasttoken")])
def test_the_triton_kernels_give_the_cpus_vectors(family, mode, tmp_path, monkeypatch):
    triton_kernels()
    folder, texts = save_checkpoint(tmp_path, family), ["More than one step's worth of text.", "Short."]
    settings = {"task": "embed", "pooling": mode, "dtype": "float32", "max_sequences": 2, "step_tokens": 24}
    expected = Pooling(folder, **settings).embed(texts)
    if DEVICE.type == "cpu":
        stand_in(monkeypatch, checked=family == "modernbert")
    ours = Pooling(folder, device=DEVICE.type, **settings)
    assert ours.paths.path == "eager"
    assert_close(ours.embed(texts), expected)


@pytest.mark.timeout(900)
def test_no_step_compiles_or_syncs_after_warm_up_and_the_ranks_agree(tmp_path):
    triton_kernels()
    for family, sizes in SHAPES.items():
        write_json(tmp_path / family, "config.json", {"model_type": family} | sizes)
    settings = json.dumps({"task": "pooling", "tensor_parallel": 2})
    folders = [tmp_path / family for family in SHAPES]
    command = [sys.executable, "-m", "support.dry_run_models", *folders, "--settings", settings, "--compile", "none"]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert run.stdout.count("passed, as a pooling model") == len(SHAPES), run.stdout + run.stderr
