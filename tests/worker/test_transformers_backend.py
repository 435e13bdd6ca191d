"""Decoders that have no model file, and are served from their `transformers` class."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.olmo2 import modeling_olmo2 as olmo2

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.capacity import FullAttentionSpec, SlidingWindowSpec
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.sharding import Shard
from octavo.worker.startup.model_config import ModelSource
from support.adapters import KINDS, peft_tokens, save_adapter
from support.any_model import random_model, save_tiny, tiny_config
from support.card import stand_in
from support.engine import Engine
from support.models import make_model, random_ids, reference_tokens, save_model
from support.observing import observe, observe_on_ranks
from support.parity import assert_matches_reference, assert_observed_as_in_reference, error_ratio
from support.quantised import save_packed, save_pair
from support.triton_kernels import DEVICE

SMALL = {"step_tokens": 24, "max_length": 128}
TWO_LAYERS = {"num_hidden_layers": 2}
WINDOWS = TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "interleaved RoPE, a window, and a scale after the head": ("cohere2", WINDOWS),
    "learned positions, and no tp_plan": ("opt", TWO_LAYERS),
    "a head with a bias, and partial RoPE": ("phi", TWO_LAYERS),
    "a norm across the heads": ("olmo2", TWO_LAYERS),
    "values narrower than keys": ("minicpm3", TWO_LAYERS),
    "sinks and experts": ("granitemoe_swa", WINDOWS),
    "gated attention, and experts stored one by one": ("laguna", WINDOWS),
    "experts that run their own forward": ("dbrx", {"n_layers": 1}),
    "a wrapper that drops its decoder's scale": ("aya_vision", {}),
    "Llama 4 in its wrapper, with chunked attention": ("llama4", {}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: save_tiny(tmp_path_factory.mktemp(kind), kind, **fields) for kind, fields in MODELS.values()}


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO, "octavo")


@pytest.mark.parametrize("trait", MODELS)
def test_logits_and_beams_match(trait, folders, caplog):
    folder = folders[MODELS[trait][0]]
    assert_matches_reference(Engine.of(folder, **SMALL), folder)
    assert "of `transformers` runs on Octavo's layers" in caplog.text
    assert "cannot be recorded" not in caplog.text and "no place" not in caplog.text


@pytest.mark.slow
def test_two_ranks_match(folders):
    chosen = [folders[kind] for kind in ("opt", "olmo2", "granitemoe_swa", "laguna", "llama4")]
    for folder, observed in observe_on_ranks(chosen, 2).items():
        assert_observed_as_in_reference(observed, folder)


def whole_layers(folder, caplog):
    """What the second of two ranks says that it holds whole."""
    source, layout = ModelSource.read(folder), Layout(torch.device("cpu"), torch.float32)
    source.load(source.loader(Settings(model=folder), Shard(1, 2), layout, torch.float32))
    return caplog.messages[-1].removeprefix("these layers are whole on every rank: ")


@pytest.mark.parametrize(
    ("kind", "whole"),
    [("laguna", "gate"), ("opt", "k_proj, out_proj, q_proj, v_proj"), ("minicpm3", "kv_a_proj_with_mqa, q_a_proj")],
)
def test_layers_are_split_by_the_plan_and_plain_blocks_also_without_one(kind, whole, folders, caplog):
    assert whole_layers(folders[kind], caplog) == whole


def test_a_plan_that_would_change_the_answers_is_not_followed(folders, caplog, monkeypatch):
    """With no gain, a norm across all heads would run on half of them without an error."""
    plan = {f"layers.*.self_attn.{name}_proj": "rowwise" if name == "o" else "colwise" for name in "qkvo"}
    monkeypatch.setattr(transformers.Olmo2Config, "base_model_tp_plan", plan)
    monkeypatch.setattr(olmo2.Olmo2RMSNorm, "forward", lambda _, x: x / x.norm(dim=-1, keepdim=True))
    assert whole_layers(folders["olmo2"], caplog) == "k_proj, o_proj, q_proj, v_proj"
    assert "in model.layers.0.self_attn.q_norm would need the values of other ranks" in caplog.text


def test_a_window_is_declared_to_the_cache(folders):
    groups = Engine.of(folders["laguna"], **SMALL).capacity.kv_cache_groups
    assert set(groups) == {SlidingWindowSpec(20), FullAttentionSpec()}


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}])
def test_a_native_family_needs_no_torch_operator_and_answers_as_it_does_natively(settings, tmp_path, caplog):
    folder = save_model(tmp_path, "qwen3", tie_word_embeddings=True)
    native = Engine.of(folder, **SMALL, **settings)
    assert "of `transformers`" not in caplog.text
    engine = Engine.of(folder, **SMALL, **settings, model_impl="transformers")
    assert "Qwen3ForCausalLM of `transformers`" in caplog.text and "run in torch" not in caplog.text
    assert engine.weight_bytes == native.weight_bytes
    for ours, expected in zip(observe(engine)["greedy"], observe(native)["greedy"], strict=True):
        torch.testing.assert_close(ours["top"], expected["top"], atol=1e-4, rtol=0)


def _with_another_epsilon(self, x):
    return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.3)


def _clamped(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-2, 2))


def _scaled_by_place(q, k, cos, sin, plain=olmo2.apply_rotary_pos_emb):
    q, k = plain(q, k, cos, sin)
    return q * (1 + torch.arange(q.shape[2]) // 40)[:, None], k


@pytest.mark.parametrize(
    ("owner", "name", "changed"),
    [
        (olmo2.Olmo2RMSNorm, "forward", _with_another_epsilon),
        (olmo2.Olmo2MLP, "forward", _clamped),
        (olmo2, "rotate_half", lambda x: x.roll(x.shape[-1] // 2, -1)),
    ],
)
def test_a_part_with_a_usual_name_and_another_behaviour_keeps_it(owner, name, changed, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(owner, name, changed)
    folder = save_tiny(tmp_path, "olmo2", num_hidden_layers=1)
    assert_matches_reference(Engine.of(folder, **SMALL), folder, lengths=(30,), width=2)
    assert "run in torch" in caplog.text


def test_counting_the_tokens_of_a_sequence_gives_their_positions(tmp_path, monkeypatch):
    monkeypatch.setattr(olmo2, "apply_rotary_pos_emb", _scaled_by_place)
    engine, model = (
        Engine.of(save_tiny(tmp_path, "olmo2", **TWO_LAYERS), **SMALL),
        random_model(tiny_config("olmo2", **TWO_LAYERS)),
    )
    prompt = random_ids(70)
    expected = model(torch.tensor([prompt])).logits[0].log_softmax(1)[range(69), prompt[1:]].tolist()
    assert engine.generate(prompt, 1, score_prompt=True).prompt_scores == pytest.approx(expected, abs=5e-4)


def test_16_bits_are_as_exact_as_in_transformers(folders, caplog):
    engine = Engine.of(folders["phi"], **SMALL, dtype="bfloat16", cpu_kernels="torch")
    assert error_ratio(engine, folders["phi"], torch.bfloat16, [random_ids(30), random_ids(9)]) < 1.5
    assert "run in torch" not in caplog.text


def test_adapters_over_a_quantised_checkpoint_match_peft(tmp_path):
    quantised, floats = save_packed(tmp_path, "awq")
    adapters = [save_adapter(floats, tmp_path / kind, **KINDS[kind]) for kind in ("dora", "rank 5, all linear")]
    engine = Engine.of(quantised, **SMALL, model_impl="transformers", lora_slots=2)
    outcomes = [engine.submit(random_ids(9), 6, adapter=one) for one in (*map(engine.store, adapters), None)]
    engine.finish()
    assert [one.tokens for one in outcomes] == [peft_tokens(floats, one, random_ids(9), 6) for one in (*adapters, None)]


def test_quantised_experts_under_their_old_names_stay_packed(tmp_path):
    """This checkpoint has `block_sparse_moe.experts.0.w1`, where the class has `mlp.experts.gate_up_proj`."""
    model = random_model(tiny_config("phimoe", **TWO_LAYERS))
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data = (weight.data * 64).to(torch.float8_e4m3fn).float() / 64
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path)
    tensors = {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if ".block_sparse_moe.experts." in name:
            tensors |= {name: (weight * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
    quantised, floats = save_pair(tmp_path, model, tensors, {"quant_method": "fp8"})
    engine = Engine.of(quantised, **SMALL)
    assert_matches_reference(engine, floats)
    assert engine.weight_bytes < 0.65 * Engine.of(floats, **SMALL).weight_bytes


def test_it_can_be_a_draft_model(folders):
    engine = Engine.of(folders["olmo2"], **SMALL, speculate=folders["olmo2"])
    assert engine.generate(random_ids(9), 12).tokens == reference_tokens(
        folders["olmo2"], random_ids(9), 12, eos_token_id=None
    )
    assert len(engine.steps) < 12


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("model_type", "path"), [("laguna", "graphs"), ("dbrx", "eager")])
def test_the_gpu_path_matches_and_has_graphs_where_the_class_allows(model_type, path, tmp_path, monkeypatch, caplog):
    fields = {"n_layers": 1} if model_type == "dbrx" else {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}
    folder = save_tiny(tmp_path, model_type, **fields)
    if DEVICE.type == "cpu":
        stand_in(monkeypatch, checked=False)
    sizes = {"max_sequences": 2, "kv_cache_tokens": 256, "step_tokens": 24, "max_length": 64}
    engine = Engine.of(folder, **sizes, device=DEVICE.type, dtype="float32")
    assert engine.generate(random_ids(6), 3).tokens == reference_tokens(folder, random_ids(6), 3)
    assert engine.paths.path == path
    assert ("no CUDA graphs are captured: the experts of transformer.blocks.0.ffn.experts" in caplog.text) == (
        path == "eager"
    )


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("mamba", {}, "layers of type"),
        ("olmo_hybrid", {}, r"layers of type .* `conv1d` in model\.layers\.0\.linear_attn mixes tokens"),
        ("rwkv", {}, "no layer that uses the attention interface"),
        ("bloom", {}, "no layer that uses the attention interface"),
        ("doge", {}, "self_attn computes its own attention mask"),
        ("jetmoe", {}, "router decides what to compute from the values"),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "attends to cached keys other than its own"),
        ("bert", {"is_decoder": False}, "not causal"),
        ("pegasus", {}, "encoder-decoder"),
        ("vit", {}, "no class that generates text"),
        ("dbrx", {"quantization_config": {"quant_method": "fp8"}}, "quantised, and .* run their own code"),
    ],
)
def test_what_cannot_run_is_refused_from_its_configuration_with_the_list(model_type, fields, cause, tmp_path):
    tiny_config(model_type, **fields).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"'{model_type}' model is not supported: .*{cause}.*These are: .*llama"):
        Engine.of(tmp_path)


MIXERS = {
    "`cumsum` in model.layers.0.mlp mixes tokens": lambda x: x.cumsum(1),
    "`roll` in model.layers.0.mlp mixes tokens": lambda x: x.roll(1, 1),
    "`mean` in model.layers.0.mlp mixes tokens": lambda x: x - x.mean(1, keepdim=True),
    "`matmul` in model.layers.0.mlp mixes tokens": lambda x: x @ x.mT @ x,
    "what model.layers.0.mlp computes depends on the length": lambda x: x / x.shape[1] ** 0.5,
    "model.layers.0.mlp decides what to compute from the values": lambda x: x if x.max() > 0 else -x,
}


@pytest.mark.parametrize("cause", MIXERS, ids=range(len(MIXERS)))
def test_a_class_that_mixes_tokens_outside_attention_is_refused_without_its_weights(cause, tmp_path, monkeypatch):
    plain = olmo2.Olmo2MLP.forward
    monkeypatch.setattr(olmo2.Olmo2MLP, "forward", lambda self, x: plain(self, MIXERS[cause](x)))
    tiny_config("olmo2", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=cause):
        Engine.of(tmp_path)


def test_the_context_ends_where_the_class_starts_to_compute_otherwise(tmp_path, caplog):
    """Past its original context, LongRoPE gives even the first tokens other frequencies."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 96, "factor": 4.0}
    rope |= {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "short_mscale": 1.2, "long_mscale": 1.4}
    folder = save_tiny(tmp_path, "phimoe", rope_parameters=rope, num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"context is 96 tokens and past that, what .* depends on the length"):
        Engine.of(folder, max_length=97)
    assert_matches_reference(Engine.of(folder), folder, lengths=(90,), width=2)
    assert "the context is cut to 96 tokens" in caplog.text


def test_a_repositorys_own_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(StartupError, match="own code is never run"):
        Engine.of(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel": 7}, "heads allow 1 to 6"),
        ({"max_length": 600}, "512 tokens and OlmoForCausalLM is served only within it"),
        ({"hf_overrides": {"hiden_size": 3}}, "no effect"),
    ],
)
def test_what_is_unavailable_is_refused_before_the_weights_are_needed(settings, cause, tmp_path):
    make_model("olmo").config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=cause):
        Engine.of(tmp_path, **settings)


def test_a_missing_or_misshapen_tensor_is_named_and_random_weights_need_none(tmp_path):
    save_model(tmp_path, "olmo")
    with pytest.raises(StartupError, match=r"proj.weight has shape \[112, 96\]; config.json implies \[100, 96\]"):
        Engine.of(tmp_path, hf_overrides={"intermediate_size": 100})
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"no tensor model\.layers\.1\.mlp\.up_proj\.weight"):
        Engine.of(tmp_path)
    assert len(Engine.of(tmp_path, random_weights=True, dtype="bfloat16").generate(random_ids(20), 5).tokens) == 5


def test_a_tied_weight_may_be_stored_under_either_name_and_a_spare_tensor_is_reported(tmp_path, caplog):
    folder = save_model(tmp_path / "usual", "olmo", tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    save_file(tensors | {"spare": torch.zeros(1)}, tmp_path / "model.safetensors")
    assert Engine.of(tmp_path).generate(random_ids(9), 5).tokens == reference_tokens(folder, random_ids(9), 5)
    assert caplog.text.count("no place for 1 tensors of its checkpoint: ['spare']") == 1
