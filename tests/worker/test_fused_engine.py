"""The GPU path end to end: on the card if there is one, else under the interpreter with capture stood in for."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from octavo.protocol import codec
from octavo.worker import startup, step_graphs
from octavo.worker.kernels.choice import checked_fused_kernels
from support.adapters import KINDS, peft_tokens, save_adapter
from support.engine import Engine
from support.fused import DEVICE, IS_HOPPER, fused_kernels, pretend_card
from support.models import random_ids, reference_logprobs, reference_tokens, save_model
from support.parity import VARIANTS, assert_matches_reference
from support.quantised import save_packed

ROOT = Path(__file__).parents[2]


@pytest.fixture
def fused_engine(monkeypatch):
    fused_kernels()
    from octavo.worker.kernels.fused import kernels as make

    def start(folder, own_matmuls=False, **settings):
        small = {"device": DEVICE.type, "dtype": "float32", "max_sequences": 4, "step_tokens": 24, "max_length": 64}
        with monkeypatch.context() as patch:
            if DEVICE.type == "cpu":
                pretend_card(patch, 89 if own_matmuls or "gpu_trial" in settings else 0)
                patch.setattr("octavo.worker.kernels.fused.kernels", lambda **_: make(own_matmuls=own_matmuls))
                patch.setattr(startup, "choose_library", lambda *_: None)
                patch.setattr(startup, "choose_kernels", checked_fused_kernels)
                patch.setattr(startup, "cuda_capture", lambda: lambda work: work)
                patch.setattr(startup, "warmup", mock.Mock())  # it is slow to interpret, and the dry run covers it
            elif own_matmuls and IS_HOPPER:
                settings["gpu_trial"] = ["matmuls", "overlap"]
            return Engine.of(folder, **small | settings)

    return start


@pytest.mark.parametrize("variant", ["gemma3", "phi3", "starcoder", "qwen3 moe", "t5", "bart"])
def test_logits_match_transformers(fused_engine, variant, tmp_path):
    model_type, overrides = VARIANTS[variant]
    folder = save_model(tmp_path, model_type, **overrides)
    assert_matches_reference(fused_engine(folder), folder, lengths=(35, 18), new_tokens=4, width=2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding tokens hold whatever their memory did
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_short_steps_replay_graphs_that_suit_any_rows(fused_engine, kind, tmp_path, monkeypatch):
    sizes = {
        "llama": {"num_attention_heads": 2, "num_key_value_heads": 1},
        "t5": {"num_layers": 1, "num_heads": 1},
    }
    folder, replayed, replay = save_model(tmp_path, kind, **sizes[kind]), set(), step_graphs._Graphs.__call__
    monkeypatch.setattr(
        step_graphs._Graphs, "__call__", lambda self, ops: replayed.add(len(ops.inputs.cells)) or replay(self, ops)
    )
    engine = fused_engine(folder, gpu_trial=["step-graphs"])
    assert_matches_reference(engine, folder, lengths=(29, 11), new_tokens=3, width=2)
    assert max(replayed) > 16 > min(replayed)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_draft_model_and_its_checking_replay_graphs_too(fused_engine, tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    engine = fused_engine(folder, gpu_trial=["step-graphs"], speculate=folder)
    assert engine.generate(random_ids(5), 8).tokens == reference_tokens(folder, random_ids(5), 8)
    assert any(step.decode_rows and max(codec.unpack(step.counts)) > 1 for step in engine.steps)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_neox"])
def test_one_launch_layers_give_the_reference_scores(fused_engine, kind, tmp_path):
    """The models are as small as can be, since the interpreter takes a while over every two rows."""
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1} | ({"num_key_value_heads": 1, "head_dim": 16} if kind == "gemma2" else {})
    folder, prompt = save_model(tmp_path, kind, **sizes, **heads), [3, 9, 4, 20, 7]
    engine = fused_engine(folder, own_matmuls=True)
    outcome = engine.generate(prompt, 2, logprobs=0, score_prompt=True)
    tokens = prompt + outcome.tokens
    expected = reference_logprobs(str(folder), tokens)[range(6), tokens[1:]].tolist()
    assert outcome.prompt_scores + [one.logprob for one in outcome.scores] == pytest.approx(expected, abs=5e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_adapters_over_a_quantised_base_through_padded_graphs(fused_engine, tmp_path):
    quantised, floats = save_packed(tmp_path, "awq")
    folders = [save_adapter(floats, tmp_path / kind, **KINDS[kind]) for kind in ("dora", "query and value")]
    engine = fused_engine(quantised, lora_slots=2, max_lora_rank=8, gpu_trial=["step-graphs"])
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


# Each is a shape, a type, a layout and other settings. One card's models share a process, and so their kernels.
DRY_RUNS = {
    80: [("llama-3.1-8b", "float16", "awq", {"kv_cache_dtype": "fp8"})],
    89: [("mixtral", "float32", "gptq8", {})],
    90: [
        ("qwen3-30b-a3b", "bfloat16", "fp8", {}),
        ("qwen3-30b-a3b", "bfloat16", "awq", {"gpu_trial": ["all"], "speculate": "ngram", "max_sequences": 20}),
        ("flan-t5-large", "bfloat16", "", {"gpu_trial": ["all"], "quantize": "fp8", "kv_cache_dtype": "fp8"}),
    ],
}


@pytest.mark.parametrize("capability", DRY_RUNS)
def test_kernels_compile_for_the_card_and_no_step_compiles_or_syncs_after_warm_up(capability, tmp_path):
    fused_kernels()
    arguments = [sys.executable, "-m", "support.dry_run", str(capability)]
    for shape, dtype, layout, settings in DRY_RUNS[capability]:
        folder = ROOT / "benchmarks" / "shapes" / shape
        if shape == "mixtral":
            folder = save_model(tmp_path, shape, hidden_size=384, intermediate_size=256)
        arguments += [folder, dtype, layout, json.dumps(settings)]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(arguments, cwd=ROOT / "tests", env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
