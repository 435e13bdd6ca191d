"""The GPU path at full width and with no card: see `support.dry_run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.models import save_model
from support.triton_kernels import triton_kernels

ROOT = Path(__file__).parents[2]
# Each is a shape, a type, a layout and other settings. One card's models share a process, and so their kernels.
USUAL = ("llama-3.1-8b", "bfloat16", "", {})
MADE_UP = {"mixtral": {"hidden_size": 384, "intermediate_size": 256}, "gemma3_text": {"head_dim": 256}}
TWO_GROUPS = {"hf_overrides": {"num_hidden_layers": 2}, "max_sequences": 21}
OFFLOADING = {"kv_cache_tokens": 4096, "kv_offload_gb": 0.1, "kv_offload_folder": "kv"}
THREE_STAGES = {"hf_overrides": {"num_hidden_layers": 3}, "pipeline_parallel": 3, "max_sequences": 20}
DRY_RUNS = {
    80: [
        USUAL,
        ("llama-3.1-8b", "float16", "awq", {"kv_cache_dtype": "fp8"}),
        ("llama-3.1-8b", "bfloat16", "q4_k", {"enforce_eager": True}),
        ("gemma3_text", "bfloat16", "", TWO_GROUPS | OFFLOADING),
        ("mixtral", "float32", "gptq8", {}),
    ],
    89: [("llama-3.1-8b", "bfloat16", "", {"kv_cache_dtype": "fp8"})],
    90: [
        USUAL,
        ("llama-3.1-8b", "bfloat16", "", {"tensor_parallel": 2, "speculate": "ngram"}),
        ("llama-3.1-8b", "bfloat16", "", THREE_STAGES | {"speculate": "ngram"}),
        ("qwen3-30b-a3b", "bfloat16", "fp8", {}),
        ("llama-3.1-8b", "bfloat16", "", {"tensor_parallel": 2, "model_impl": "transformers"}),
        ("qwen3-30b-a3b", "bfloat16", "fp8", {"model_impl": "transformers"}),
        ("qwen3-30b-a3b", "bfloat16", "awq", {"gpu_trial": ["all"], "speculate": "ngram", "max_sequences": 20}),
        ("qwen3-0.6b", "bfloat16", "", {"quantize": "int4", "gpu_trial": ["matmuls"], "max_sequences": 20}),
        ("flan-t5-large", "bfloat16", "", {"gpu_trial": ["all"], "quantize": "fp8", "kv_cache_dtype": "fp8"}),
    ],
    100: [USUAL],
    120: [USUAL],
}

pytestmark = pytest.mark.slow


@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", DRY_RUNS)
def test_kernels_compile_for_the_card_and_no_step_compiles_or_syncs_after_warm_up(capability, tmp_path):
    triton_kernels()
    arguments = [sys.executable, "-m", "support.dry_run", str(capability)]
    for shape, dtype, layout, settings in DRY_RUNS[capability]:
        folder = ROOT / "benchmarks" / "shapes" / shape
        if shape in MADE_UP:
            folder = save_model(tmp_path / shape, shape, **MADE_UP[shape])
        settings = settings | {name: str(tmp_path / "kv") for name in settings.keys() & {"kv_offload_folder"}}
        arguments += [folder, dtype, layout, json.dumps(settings)]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(arguments, cwd=ROOT / "tests", env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
