"""Logits of tiny random models against `transformers`, through the scheduler, in chunks and on shuffled pages."""

import json
from pathlib import Path

import msgspec
import pytest
import torch
import transformers

from octavo.protocol.errors import StartupError
from octavo.worker.models import FAMILIES
from support.engine import Engine
from support.models import make_model, random_ids, reference_logprobs, save_model
from support.parity import VARIANTS, assert_matches_reference


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match(variant, tmp_path):
    model_type, overrides = VARIANTS[variant]
    folder = save_model(tmp_path, model_type, **overrides)
    assert_matches_reference(Engine.of(folder, step_tokens=24), folder)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_tiny_models_would_show_a_swapped_page_or_a_shifted_position(model_type):
    model, tokens = make_model(model_type), random_ids(40)
    right = reference_logprobs(model, tokens)[-1]
    swapped = reference_logprobs(model, tokens[16:32] + tokens[:16] + tokens[32:])[-1]
    positions = torch.tensor([[*range(39), 40]])
    shifted = model(torch.tensor([tokens]), attention_mask=torch.ones(1, 40), position_ids=positions).logits[0, -1]
    assert min((right - swapped).abs().max(), (right - shifted.log_softmax(-1)).abs().max()) > 0.1


@pytest.mark.parametrize("model_type", FAMILIES)
def test_what_config_json_leaves_out_defaults_as_in_transformers(model_type):
    theirs = transformers.AutoConfig.for_model(model_type).to_dict()
    fields = [field for field in msgspec.structs.fields(FAMILIES[model_type]) if field.name in theirs]
    ours = {field.name: field.default for field in fields if not field.required and field.default is not None}
    ours.pop("sliding_window", None)  # `transformers` clears it when use_sliding_window is off
    assert ours == {name: theirs[name] for name in ours}


def with_config(folder, **changes):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    config.pop("rope_parameters", None)
    path.write_text(json.dumps(config | changes))
    return folder


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", **YARN}},
        {"rope_scaling": {"type": "yarn", "beta_fast": 4, "truncate": False, "attention_factor": 1.3, **YARN}},
        {"rope_scaling": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5, **YARN}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    ],
    ids=json.dumps,
)
def test_each_rope_spelling_matches_past_the_original_context(spelling, tmp_path):
    folder = with_config(save_model(tmp_path), **spelling)
    assert_matches_reference(Engine.of(folder), folder)


def test_max_length_may_pass_a_rope_models_context_with_a_warning(tmp_path, caplog):
    folder = save_model(tmp_path, max_position_embeddings=32)
    assert_matches_reference(Engine.of(folder, max_length=128), folder)
    assert "passes the model's context of 32" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_theta": 50.0}, {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ({"rope_scaling": None}, {"rope_theta": 700.0}),
    ],
)
def test_an_override_wins_over_the_checkpoints_other_spelling(overrides, meant, tmp_path):
    folder = save_model(tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 700.0})
    engine = Engine.of(folder, hf_overrides=overrides)
    assert_matches_reference(engine, with_config(folder, **meant))


def test_hf_overrides_change_the_model(tmp_path):
    folder, scaling = save_model(tmp_path, max_position_embeddings=32), {"rope_type": "yarn", **YARN}
    engine = Engine.of(folder, hf_overrides={"rope_scaling": scaling})
    assert engine.capacity.max_length == 128
    assert_matches_reference(engine, with_config(folder, rope_scaling=scaling))


@pytest.mark.parametrize(
    ("model_type", "changes", "settings", "cause"),
    [
        ("llama", {"rope_scaling": {"type": "spiral", "factor": 2}}, {}, "'spiral' is not supported"),
        ("llama", {"rope_scaling": {"type": "linear"}}, {}, "needs a factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, {"max_length": 600}, "dynamic RoPE"),
        ("llama", {"rope_scaling": {"factor": 4.0}}, {}, "needs a rope_type"),
        ("llama", {}, {"hf_overrides": {"max_postion_embeddings": 5}}, "'max_postion_embeddings' would have no effect"),
        ("gpt2", {}, {"hf_overrides": {"rope_theta": 5}}, "'rope_theta' would have no effect"),
        ("llama", {"model_type": "mamba"}, {}, "'mamba' is not supported. These are: .*qwen3"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, {}, "quantised .awq"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, {}, "does not generate"),
        ("llama", {"hidden_act": "mish"}, {}, "'mish'"),
        ("llama", {"hidden_size": "96"}, {}, "hidden_size"),
        ("gpt2", {}, {"max_length": 600}, "512 tokens and its positions are learned"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_are_needed(model_type, changes, settings, cause, tmp_path):
    make_model(model_type).config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=cause):
        Engine.of(with_config(tmp_path, **changes), **settings)
