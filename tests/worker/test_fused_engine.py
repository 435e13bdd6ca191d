"""The GPU path end to end: on the card if there is one, else under the interpreter with capture stood in for."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from octavo.worker import startup
from octavo.worker.kernels.choice import checked_fused_kernels
from support.adapters import KINDS, peft_tokens, save_adapter
from support.engine import Engine
from support.fused import DEVICE, fused_kernels
from support.models import GPT2, SMOL, random_ids, reference_tokenizer, reference_tokens, save_model
from support.parity import VARIANTS, assert_matches_reference, error_ratio
from support.quantised import save_packed
from support.servers import Server

ROOT = Path(__file__).parents[2]
PROMPTS = ["The capital of France is", "def fibonacci(n):", "It was a dark and stormy night. " * 40]


@pytest.fixture
def fused_engine(monkeypatch):
    fused_kernels()

    def start(folder, **settings):
        small = {"device": DEVICE.type, "dtype": "float32", "max_sequences": 4, "step_tokens": 24, "max_length": 64}
        with monkeypatch.context() as patch:
            if DEVICE.type == "cpu":
                patch.setattr(startup, "choose_library", lambda *_: None)
                patch.setattr(startup, "choose_kernels", checked_fused_kernels)
                patch.setattr(startup, "cuda_capture", lambda: lambda work: work)
                patch.setattr(startup, "warmup", mock.Mock())  # it is slow to interpret, and the dry run covers it
            return Engine.of(folder, **small | settings)

    return start


@pytest.mark.parametrize("variant", ["gemma3", "phi3", "starcoder", "qwen3 moe", "t5", "bart"])
def test_logits_match_transformers(fused_engine, variant, tmp_path):
    model_type, overrides = VARIANTS[variant]
    folder = save_model(tmp_path, model_type, **overrides)
    assert_matches_reference(fused_engine(folder), folder, lengths=(35, 18), new_tokens=4, width=2)


def test_adapters_over_a_quantised_base_through_padded_graphs(fused_engine, tmp_path):
    quantised, floats = save_packed(tmp_path, "awq")
    folders = [save_adapter(floats, tmp_path / kind, **KINDS[kind]) for kind in ("dora", "query and value")]
    engine = fused_engine(quantised, lora_slots=2, max_lora_rank=8)
    outcomes = [engine.submit(random_ids(5), 3, adapter=one) for one in (*map(engine.store, folders), None)]
    engine.finish()
    assert [one.tokens for one in outcomes] == [peft_tokens(floats, one, random_ids(5), 3) for one in (*folders, None)]


def test_sampled_tokens_equal_the_twins_through_padding_and_preemption(fused_engine, tiny):
    wish = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.3}
    engine, twin = fused_engine(tiny, kv_cache_tokens=80), Engine.of(tiny)
    assert engine.runner.network.kernels is not twin.runner.network.kernels
    outcomes = [engine.submit(random_ids(14, seed), 6, seed=seed, **wish) for seed in range(3)]
    engine.finish()
    assert engine.scheduler.load().preemptions
    expected = [twin.generate(random_ids(14, seed), 6, seed=seed, **wish).tokens for seed in range(3)]
    assert [outcome.tokens for outcome in outcomes] == expected


# Each is a shape, a type and a layout. One card's models share a process, and the kernels that they have in common.
DRY_RUNS = {
    80: [("llama-3.1-8b", "float16", "awq")],
    89: [("mixtral", "float32", "gptq8")],
    90: [("qwen3-30b-a3b", "bfloat16", "fp8"), ("qwen3-30b-a3b", "bfloat16", ""), ("flan-t5-large", "bfloat16", "")],
}


@pytest.mark.parametrize("capability", DRY_RUNS)
def test_kernels_compile_for_the_card_and_no_step_compiles_or_syncs_after_warm_up(capability, tmp_path):
    fused_kernels()
    arguments = [sys.executable, "-m", "support.dry_run", str(capability)]
    for shape, dtype, layout in DRY_RUNS[capability]:
        folder = ROOT / "benchmarks" / "shapes" / shape
        if shape == "mixtral":
            folder = save_model(tmp_path, shape, hidden_size=384, intermediate_size=256)
        arguments += [folder, dtype, layout]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(arguments, cwd=ROOT / "tests", env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("name", [SMOL, GPT2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_error_is_within_one_and_a_half_times_that_of_transformers(name, dtype):
    engine = Engine.of(name, device="cuda", dtype=dtype, kv_cache_tokens=8192)
    prompts = [reference_tokenizer(name).encode(text) for text in PROMPTS]
    assert error_ratio(engine, name, getattr(torch, dtype), prompts, "cuda") <= 1.5


@pytest.mark.gpu
def test_launching_a_step_never_waits_for_the_card(tiny, monkeypatch):
    engine = Engine.of(tiny, device="cuda", kv_cache_tokens=16384)
    launch = engine.runner.launch

    def strictly(step):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(engine.runner, "launch", strictly)
    wish = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.0, "logit_bias": {1: 1.0}, "logprobs": 3}
    for size in (5, 300, 40):
        engine.submit(random_ids(size), 9, score_prompt=size == 40, **wish)
        engine.turn()
    engine.finish()
    assert [outcome.endings for outcome in engine.outcomes.values()] == [[None]] * 3


@pytest.mark.gpu
def test_two_nccl_ranks_give_the_reference_tokens(tiny):
    cards = "cuda:0,1" if torch.cuda.device_count() > 1 else "cuda:0,0"
    flags = ("--device", cards, "--tensor-parallel", 2, "--dtype", "float32", "--kv-cache-tokens", 16384)
    with Server(tiny, *flags) as server:
        assert server.ready().tokens(random_ids(50), 20) == reference_tokens(tiny, random_ids(50), 20)
        server.assert_healthy()
