"""Images on the GPU path: on the card if there is one, else under Triton's interpreter, and in the dry run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.card import stand_in
from support.engine import Engine
from support.triton_kernels import DEVICE, triton_kernels
from support.vision import ask, picture, reference_answers, save_vision_model, text

pytestmark = pytest.mark.slow

_TEXT = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1, "head_dim": 128}
_TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 3200}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 2}
_SIGLIP |= {"patch_size": 14}
_GEMMA4 = {"global_head_dim": 128, "hidden_size_per_layer_input": 0, "layer_types": ["full_attention"]}
# The published towers' widths, with few layers.
TOWERS = {
    "smolvlm": {"vision_config": _SIGLIP | {"image_size": 384}, "scale_factor": 3},
    "mistral3": {"vision_config": {"patch_size": 14, "num_hidden_layers": 2}},
    "qwen3_vl": {
        "vision_config": {"patch_size": 16, "depth": 2, "out_hidden_size": 2048, "deepstack_visual_indexes": [0]}
    },
    "gemma3": {"vision_config": _SIGLIP | {"image_size": 896}, "image_token_index": 9},
    "gemma4": {"vision_config": {"patch_size": 16, "num_hidden_layers": 2}, "text_config": _TEXT | _GEMMA4},
}


def test_the_triton_kernels_give_the_tokens_of_transformers(tmp_path, monkeypatch):
    triton_kernels()
    folder, parts = save_vision_model(tmp_path), [text(2), picture("idefics3", 0, 1), text(2, 1)]
    if DEVICE.type == "cpu":
        stand_in(monkeypatch, checked=False)
    engine = Engine.of(folder, device=DEVICE.type, dtype="float32", max_sequences=1, enforce_eager=True, max_length=32)
    assert engine.paths.path == "eager"
    assert ask(engine, parts, 2).seqs == reference_answers(folder, parts, 2)


@pytest.mark.timeout(900)
def test_no_image_compiles_or_syncs_or_takes_more_memory_than_was_set_aside_and_the_ranks_agree(tmp_path):
    triton_kernels()
    for model_type, own in TOWERS.items():
        (tmp_path / model_type).mkdir()
        stored = {"model_type": model_type, "text_config": _TEXT, "image_token_id": 9} | own
        (tmp_path / model_type / "config.json").write_text(json.dumps(stored))
    options = [
        "--settings",
        json.dumps({"tensor_parallel": 2, "max_sequences": 2}),
        "--compile",
        "none",
        "--requests",
        "0",
    ]
    command = [sys.executable, "-m", "support.dry_run_models", *(tmp_path / one for one in TOWERS), *options]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert run.stdout.count("passed, with images") == len(TOWERS), run.stdout + run.stderr
