"""Families with recurrent layers equal `transformers`, and these tests notice when they do not."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors import safe_open

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.columns import SOURCE
from octavo.worker.layers import gates, recurrent
from octavo.worker.recurrent_state import RecurrentLayers
from octavo.worker.startup.model_config import ModelSource
from support.adapters import peft_tokens, save_adapter
from support.engine import Engine
from support.hybrids import HYBRID_VARIANTS, save_hybrid
from support.models import random_ids, reference_logprobs, reference_model
from support.observing import observe_on_ranks
from support.parity import assert_matches_reference, assert_observed_as_in_reference


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_hybrid(tmp_path_factory.mktemp("hybrid"), model_type, **overrides)
        for name, (model_type, _, overrides) in HYBRID_VARIANTS.items()
    }


@pytest.mark.parametrize("name", HYBRID_VARIANTS)
def test_logits_tokens_and_beams_equal_transformers(folders, name):
    with safe_open(f"{folders[name]}/model.safetensors", "pt") as file:
        assert HYBRID_VARIANTS[name][1] in file.keys()  # noqa: SIM118
    assert_matches_reference(Engine.of(folders[name], step_tokens=24, max_length=128), folders[name])


@pytest.mark.slow
def test_two_ranks_equal_transformers(folders):
    for folder, observed in observe_on_ranks(folders.values(), 2).items():
        assert_observed_as_in_reference(observed, folder)


@pytest.mark.parametrize(("name", "modules"), [("nemotron", ["in_proj", "q_proj"]), ("qwen3-next", ["in_proj_qkvz"])])
def test_an_adapter_follows_the_rearranged_input_layer(folders, name, modules, tmp_path):
    adapter, prompt = save_adapter(folders[name], tmp_path, r=4, target_modules=modules), random_ids(20)
    engine = Engine.of(folders[name], lora_slots=1)
    adapted = engine.generate(prompt, 8, adapter=engine.store(adapter)).tokens
    assert engine.generate(prompt, 8).tokens != adapted == peft_tokens(folders[name], adapter, prompt, 8)


def slower_decay(self, params, make=recurrent.Scan.__init__):
    make(self, replace(params, decay_rates=params.decay_rates * 0.9))


def no_reset(self, kernels, rows, kept=None, plan=RecurrentLayers.plan):
    (planned := plan(self, kernels, rows, kept)).moves[:, SOURCE].clamp_(min=0)
    return planned


@pytest.mark.parametrize("name", ["qwen3.5", "granite"])
@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [
        (recurrent.Scan, "__init__", slower_decay),
        (
            gates.GatedRMSNorm,
            "forward",
            lambda self, x, gate, batch, run=gates.GatedRMSNorm.forward: run(self, x, x, batch),
        ),
        (RecurrentLayers, "plan", no_reset),
    ],
    ids=["decay", "gate", "reset"],
)
def test_a_fault_fails_the_comparison(folders, monkeypatch, name, owner, method, fault):
    monkeypatch.setattr(owner, method, fault)
    engine = Engine.of(folders[name], max_length=128)
    for cache in engine.runner.kv_cache.tensors:  # so that a stale state gives wrong numbers, and not NaN
        cache.fill_(0.1)
    with pytest.raises(AssertionError):
        assert_matches_reference(engine, folders[name])


@pytest.mark.parametrize("gate", ["swish", "sigmoid"])
def test_output_gate_type_chooses_the_delta_nets_gate(folders, gate):
    model, prompt = reference_model.__wrapped__(folders["qwen3-next"]), random_ids(30)
    for name, norm in model.named_modules():
        if name.endswith("linear_attn.norm") and gate == "sigmoid":  # a sigmoid is SiLU over its input
            norm.register_forward_hook(lambda _, given, gated: gated / given[1])
    engine = Engine.of(folders["qwen3-next"], max_length=128, hf_overrides={"output_gate_type": gate})
    expected = reference_logprobs(model, prompt)[range(29), prompt[1:]].tolist()
    assert engine.generate(prompt, 1, score_prompt=True).prompt_scores == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qwen3-next", {"attn_output_gate": False}, "attn_output_gate"),
        ("lfm2", {"layer_types": ["conv"] * 3}, "no attention layer"),
        ("granite", {"layer_types": ["attention"]}, "layer_types has 1 entries, for 3 layers"),
        ("nemotron", {"layers_block_type": [], "hybrid_override_pattern": "M*X"}, "hybrid_override_pattern"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(folders, tmp_path, name, change, cause):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads(Path(folders[name], "config.json").read_text()) | change)
    )
    with pytest.raises(StartupError, match=cause):
        ModelSource.read(str(tmp_path))
