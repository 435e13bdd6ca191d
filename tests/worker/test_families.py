"""Logits of tiny random models against `transformers`, through the scheduler, in chunks and on shuffled pages."""

import json
from pathlib import Path

import msgspec
import pytest
import torch
import transformers

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.cpu.library import runnable_builds
from octavo.worker.models.config import FAMILIES
from support.engine import Engine
from support.hybrids import HYBRID_VARIANTS
from support.models import make_model, random_ids, reference_logprobs, save_model
from support.observing import observe_on_ranks
from support.parity import VARIANTS, assert_matches_reference, assert_observed_as_in_reference


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_model(tmp_path_factory.mktemp("model"), kind, **more) for name, (kind, more) in VARIANTS.items()}


@pytest.fixture(scope="module")
def on_two_ranks(folders):
    return observe_on_ranks(folders.values(), 2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_beams_match_on_two_ranks_and_with_each_of_the_cpus_kernels(variant, folders, on_two_ranks, caplog):
    folder = folders[variant]
    assert_observed_as_in_reference(on_two_ranks[folder], folder)
    for kernels in ("torch", *runnable_builds()):
        assert_matches_reference(Engine.of(folder, step_tokens=24, max_length=128, cpu_kernels=kernels), folder)
    assert "no place" not in caplog.text


def test_every_family_has_a_variant(folders):
    configs = [json.loads(Path(folder, "config.json").read_text()) for folder in folders.values()]
    configs += [transformers.AutoConfig.for_model(kind).to_dict() for kind, _, _ in HYBRID_VARIANTS.values()]
    # Whisper takes sound, and is compared in `speech/`.
    assert {config.get("text_config", config)["model_type"] for config in configs} == FAMILIES.keys() - {"whisper"}


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in VARIANTS.values()}))
def test_the_tiny_models_would_show_a_swapped_page_or_a_shifted_position(model_type):
    model, tokens = make_model(model_type), random_ids(40)
    encoder_ids = random_ids(9) if model.config.is_encoder_decoder else None
    right = reference_logprobs(model, tokens, encoder_ids)[-1]
    swapped = reference_logprobs(model, tokens[16:32] + tokens[:16] + tokens[32:], encoder_ids)[-1]
    if encoder_ids:
        shifted = reference_logprobs(model, tokens, encoder_ids[1:] + encoder_ids[:1])[-1]
    else:
        positions = torch.tensor([[*range(39), 40]])
        shifted = model(torch.tensor([tokens]), attention_mask=torch.ones(1, 40), position_ids=positions).logits[0, -1]
    assert min((right - swapped).abs().max(), (right - shifted.log_softmax(-1)).abs().max()) > 0.02


@pytest.mark.parametrize("model_type", FAMILIES)
def test_what_config_json_leaves_out_defaults_as_in_transformers(model_type):
    theirs = transformers.AutoConfig.for_model(model_type).get_text_config().to_dict()
    fields = [field for field in msgspec.structs.fields(FAMILIES[model_type]) if field.name in theirs]
    ours = {field.name: field.default for field in fields if not field.required and field.default is not None}
    if not theirs.get("use_sliding_window", True):
        del ours["sliding_window"]  # `transformers` clears it then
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


@pytest.mark.parametrize(
    ("model_type", "spelling"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 300}),
        ("gpt_neox", {}),
        ("mixtral", {}),
        ("gemma3_text", {"rope_theta": 300.0, "rope_local_base_freq": 40.0, "layer_types": None}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}),
        ("gemma2", {"layer_types": None}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 20}),
    ],
    ids=str,
)
def test_each_familys_published_spelling_and_defaults_match(model_type, spelling, tmp_path):
    folder = with_config(save_model(tmp_path, model_type), **spelling)
    assert_matches_reference(Engine.of(folder), folder)


def test_t5s_stored_activation_wins_over_what_feed_forward_proj_implies(tmp_path):
    folder = with_config(save_model(tmp_path, "mt5"), feed_forward_proj="gelu", is_gated_act=True, dense_act_fn="silu")
    assert_matches_reference(Engine.of(folder), folder)


@pytest.mark.parametrize("name", ["longrope", "su"])
def test_longrope_changes_frequencies_when_a_sequence_passes_the_original_context(name, tmp_path):
    factors = {"short_factor": [1 + n / 10 for n in range(6)], "long_factor": [2.0 + n for n in range(6)]}
    spelling = {
        "rope_scaling": {"type": name, "original_max_position_embeddings": 36, **factors},
        "partial_rotary_factor": 0.75,
    }
    folder = with_config(save_model(tmp_path, "phi3"), original_max_position_embeddings=36, **spelling)
    engine, prompts = Engine.of(folder), [random_ids(50)[:length] for length in (20, 33, 36, 37, 50)]
    outcomes = [engine.submit(prompt, 8, seqs=2, logprobs=0) for prompt in prompts]
    engine.finish()
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        best = [reference_logprobs(folder, prompt + outcome.tokens[:step])[-1].max(dim=0) for step in range(8)]
        assert outcome.seqs == [[int(step.indices) for step in best]] * 2
        expected = sorted(2 * [float(step.values) for step in best])
        assert sorted(step.logprob for step in outcome.scores) == pytest.approx(expected, abs=5e-4)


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
        ("llama", {"model_type": "mamba"}, {}, "'mamba' model is not supported: .*These are: .*qwen3"),
        ("llama", {"partial_rotary_factor": 0.5}, {}, "no partial_rotary_factor"),
        ("mixtral", {"num_experts_per_tok": 6}, {}, "there are 5 experts"),
        ("gemma2", {"layer_types": ["full_attention"]}, {}, "1 entries, for 2 layers"),
        ("gemma3_text", {"use_bidirectional_attention": True}, {}, "does not generate"),
        ("llama", {"architectures": ["LlamaModel"], "is_causal": False}, {}, "is_causal is false"),
        ("llama", {"model_type": "llava", "text_config": {"is_causal": False}}, {}, "is_causal is false"),
        ("gemma2", {}, {"dtype": "float16"}, "overflow float16"),
        ("t5", {}, {"dtype": "float16"}, "overflow float16. Use --dtype bfloat16"),
        ("bart", {"architectures": ["BartForSequenceClassification"]}, {}, "does not generate"),
        ("bart", {"encoder_attention_heads": 3}, {}, "must be the same"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, {}, "quantised with hqq"),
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
