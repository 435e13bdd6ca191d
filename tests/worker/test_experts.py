"""What the families with experts need beyond the comparison in `test_families.py`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo.protocol.errors import StartupError
from octavo.worker.distributed import TensorParallel
from octavo.worker.kernels import reference
from octavo.worker.kernels.interface import ClampedSwiGLU
from octavo.worker.layers import Attention, Batch, FusedMoE, Router
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.models.base import CausalLM
from octavo.worker.startup.model_config import ModelSource
from support.adapters import peft_tokens, save_adapter
from support.engine import Engine
from support.models import make_model, random_ids, save_model
from support.parity import assert_matches_reference


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {kind: save_model(tmp_path_factory.mktemp(kind), kind) for kind in ("gpt_oss", "glm4_moe", "minimax_m2")}


@pytest.mark.parametrize(
    ("kind", "part", "changes"),
    [
        ("gpt_oss", "params", {"sinks": None}),
        ("gpt_oss", "params", {"window": 0}),
        ("gpt_oss", "experts", {"up_bias": None}),
        ("gpt_oss", "experts", {"down_bias": None}),
        ("gpt_oss", "experts", {"activation": ClampedSwiGLU(1.702, 7.0)}),
        ("glm4_moe", "routing", {"groups": 1, "top_groups": 1}),
        ("glm4_moe", "routing", {"correction_bias": None}),
        ("glm4_moe", "routing", {"scale": 1.0}),
        ("minimax_m2", "routing", {"correction_bias": None}),
        ("minimax_m2", "routing", {"sigmoid": False}),
    ],
    ids=str,
)
def test_the_comparison_notices_each_detail(kind, part, changes, saved, monkeypatch):
    def load_and_spoil(source, loader, load=ModelSource.load) -> CausalLM:
        model = load(source, loader)
        for layer in model.find({"params": Attention, "experts": FusedMoE, "routing": Router}[part]):
            setattr(layer, part, replace(getattr(layer, part), **changes))
        return model

    monkeypatch.setattr(ModelSource, "load", load_and_spoil)
    engine = Engine.of(saved[kind], max_length=128)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_reference(engine, saved[kind])


@pytest.mark.parametrize("kind", ["glm4_moe", "minimax_m2"])
def test_layers_of_multi_token_prediction_are_skipped_in_a_quantised_checkpoint_too(kind, tmp_path, caplog):
    path = Path(save_model(tmp_path, kind), "model.safetensors")
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    assert any(".experts.0." in name for name in tensors), "they are published one by one"
    extra = {f"model.layers.2.{name}.weight": torch.ones(4) for name in ("eh_proj", "enorm", "shared_head.norm")}
    save_file(tensors | extra, path, {"format": "pt"})
    engine = Engine.of(tmp_path, max_length=128, hf_overrides={"quantization_config": {"quant_method": "fp8"}})
    assert_matches_reference(engine, str(tmp_path))
    assert "no place" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "spelling"),
    [
        ("gpt_oss", {"layer_types": None}),
        ("gpt_oss", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}}),
        ("glm4_moe", {"partial_rotary_factor": 0.25, "rope_theta": 500.0}),
        ("minimax_m2", {"rotary_dim": 4}),
    ],
    ids=str,
)
def test_published_spellings_and_defaults_match(kind, spelling, tmp_path):
    path = Path(save_model(tmp_path, kind), "config.json")
    config = {key: one for key, one in json.loads(path.read_text()).items() if not key.startswith(("rope", "partial"))}
    path.write_text(json.dumps(config | spelling))
    assert_matches_reference(Engine.of(tmp_path, max_length=128), str(tmp_path))


def test_adapters_change_attention_and_shared_experts(saved, tmp_path):
    base, prompt = saved["glm4_moe"], random_ids(30)
    adapter = save_adapter(base, tmp_path, target_modules=["k_proj", "shared_experts.down_proj"])
    engine = Engine.of(base, lora_slots=1, max_length=128)
    outcomes = [engine.submit(prompt, 8, adapter=digest) for digest in (None, engine.store(adapter))]
    engine.finish()
    assert [one.tokens for one in outcomes] == [peft_tokens(base, one, prompt, 8) for one in (None, adapter)]
    assert outcomes[0].tokens != outcomes[1].tokens


@pytest.mark.parametrize(("float32", "gap"), [(True, 2**-10), (False, 0)])
def test_a_float32_router_tells_apart_logits_that_bfloat16_would_tie(float32, gap, tmp_path):
    save_file({"gate.weight": torch.tensor([[1.0, 0.0], [1.0, 2**-10]])}, path := tmp_path / "model.safetensors")
    loader = Loader(Checkpoint("router", [path]), Shard(), Layout(torch.device("cpu"), torch.bfloat16), None)
    batch = Batch(reference.KERNELS, TensorParallel(Shard()), torch.bfloat16, *[None] * 3)
    routes = Router(loader, "gate", 2, 2, 2, float32=float32)(torch.ones(1, 2, dtype=torch.bfloat16), batch)
    assert float(routes[0, 2].log() - routes[0, 3].log()) == pytest.approx(gap, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("glm4_moe", {"n_group": 3}, "8 experts do not fit n_group 3"),
        ("glm4_moe", {"topk_group": 5}, "n_group 4 with topk_group 5"),
        ("glm4_moe", {"num_experts_per_tok": 5}, "leaves fewer than 5 experts"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"quantization_config": {"quant_method": "gptq", "desc_act": True}}, "act-order in experts"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_are_needed(kind, changes, cause, tmp_path):
    make_model(kind).config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=cause):
        Engine.of(tmp_path, hf_overrides=changes)
