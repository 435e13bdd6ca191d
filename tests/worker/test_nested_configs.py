"""The text side of checkpoints whose config.json nests a decoder."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.requests import Chat, Options
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.inputs.chat import Conversation
from octavo.services.tokenizer.params.defaults import read_defaults
from octavo.services.tokenizer.vocabulary import load_vocabulary
from octavo.worker.layers.rope import read_rope
from octavo.worker.loader.names import decoder_name, is_in_tower
from octavo.worker.startup.model_config import read_with_overrides
from octavo.worker.startup.wrappers import WRAPPERS
from support.engine import Engine
from support.models import _LLAMA, _VISION, random_ids, save_model
from support.parity import assert_matches_reference

TEXT = _LLAMA | {"model_type": "llama", "eos_token_id": None, "pad_token_id": None}


def save_wrapper(folder, model_type="llava", text=TEXT, **outer):
    return save_model(folder, model_type, text_config=text, vision_config=_VISION, **outer)


@pytest.mark.parametrize(
    ("model_type", "text", "outer"),
    [
        ("llava", TEXT | {"tie_word_embeddings": True}, {}),
        ("idefics3", TEXT, {}),
        # The top level has sizes too, which are not the decoder's.
        ("mistral3", TEXT | {"model_type": "mistral"}, {"tie_word_embeddings": False, "hidden_size": 8}),
    ],
)
def test_the_text_side_matches_under_its_published_names(model_type, text, outer, tmp_path, caplog):
    folder = save_wrapper(tmp_path, model_type, text, **outer)
    assert_matches_reference(Engine.of(folder, max_length=128), folder)
    assert "no place" not in caplog.text and "of `transformers`" not in caplog.text


@pytest.mark.parametrize("model_type", sorted(WRAPPERS.keys() & transformers.CONFIG_MAPPING.keys()))
def test_each_wrapper_has_the_defaults_and_the_tensor_names_that_we_expect(model_type):
    wrapper, config = WRAPPERS[model_type], transformers.AutoConfig.for_model(model_type, text_config={})
    assert wrapper == (config.text_config.model_type, getattr(config, "tie_word_embeddings", False))
    if not model_type.startswith("gemma4"):  # it counts its layers in several ways
        config.text_config.num_hidden_layers = 1
    with torch.device("meta"):
        model = transformers.AutoModelForMultimodalLM.from_config(config)
    decoder = {f"model.{name}" for name in model.get_decoder().state_dict()} | {"lm_head.weight"}
    assert {decoder_name(name) for name in model.state_dict() if not is_in_tower(name)} == decoder
    published = {decoder_name(name) for name in revert_weight_conversion(model, model.state_dict())}
    assert {"model.embed_tokens.weight", "lm_head.weight"} <= published
    assert all(is_in_tower(name) or name.startswith(("model.", "lm_head.")) for name in published)


def test_qwen3_vls_experts_load_as_they_are_published(tmp_path):
    folder, file = save_model(tmp_path, "qwen3_vl_moe"), tmp_path / "model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if ".experts." in name]:
        shape = (96, 80) if name.endswith("gate_up_proj") else (40, 96)
        tensors[name] = tensors[name] if tensors[name].shape[1:] == shape else tensors[name].mT.contiguous()
    save_file(tensors, file)
    assert_matches_reference(Engine.of(folder, max_length=128), folder)


def test_a_quantised_checkpoint_may_hold_towers_but_no_stray_tensor_in_its_decoder(tmp_path, caplog):
    folder, file = save_wrapper(tmp_path), tmp_path / "model.safetensors"
    tensors, name = load_file(file), "language_model.model.layers.0.mlp.up_proj.weight"
    rounded, overrides = tensors[name].to(torch.float8_e4m3fn), {"quantization_config": {"quant_method": "fp8"}}
    save_file(tensors | {name: rounded.float()}, file)
    expected = Engine.of(folder).generate(random_ids(20), 8).tokens
    tensors |= {name: rounded, f"{name}_scale": torch.ones(1)}
    save_file(tensors, file)
    assert Engine.of(folder, hf_overrides={"text_config": overrides}).generate(random_ids(20), 8).tokens == expected
    save_file(tensors | {"language_model.model.layers.1.gate.weight": torch.ones(1)}, file)
    with pytest.raises(StartupError, match=r"language_model\.model\.layers\.1\.gate\.weight.*change its answers"):
        Engine.of(folder, hf_overrides=overrides)


@pytest.mark.parametrize("overrides", [{"rope_theta": 50.0}, {"text_config": {"rope_theta": 50.0}}])
@pytest.mark.parametrize("model_type", ["llava", "gemma3"])
def test_an_override_reaches_the_decoder_at_either_level(model_type, overrides):
    stored = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    assert read_with_overrides(stored, overrides)[1].rope.rope_theta == 50.0
    with pytest.raises(StartupError, match=f"'vision_config' would have no effect on a {model_type} model"):
        read_with_overrides(stored, overrides | {"vision_config": {}})


@pytest.mark.parametrize(
    ("outer", "dtype", "ends"),
    [({}, "float16", [5]), ({"torch_dtype": "bfloat16", "eos_token_id": 7}, "bfloat16", [7])],
)
def test_the_top_level_wins_where_both_may_hold_a_key(outer, dtype, ends, tmp_path):
    stored = {"model_type": "llava", "text_config": {"dtype": "float16", "eos_token_id": 5}} | outer
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert read_with_overrides(stored, {})[0]["dtype"] == dtype
    assert read_defaults(Settings(model=str(tmp_path)), ModelFiles(str(tmp_path))).eos_token_ids == ends


def test_a_processors_chat_template_serves_a_tokenizer_that_has_none(tmp_path):
    """Like many of them, it reads a message's content only as a list of parts."""
    folder, parts = save_wrapper(tmp_path), "{% for part in one.content %}{{ part.text }}{% endfor %}"
    template = "{% for one in messages %}<{{ one.role }}>" + parts + "{% endfor %}<assistant>"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    vocabulary = load_vocabulary(Settings(model=folder), ModelFiles(folder))
    assert Conversation(Chat([{"role": "user", "content": "hi"}]), Options(), vocabulary).text == "<user>hi<assistant>"


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma2"}}, "prefix mask"),
        ({"model_type": "llava", "text_config": TEXT | {"model_type": "gemma2"}}, "head of its own"),
        ({"model_type": "llava", "text_config": 3}, "text_config must be an object"),
        ({"model_type": "gemma3", "text_config": {}, "architectures": ["Gemma3ForScoring"]}, "does not generate"),
        ({"model_type": "llama", "rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "by layer type"),
    ],
)
def test_what_would_answer_otherwise_is_refused_with_the_cause(stored, cause):
    with pytest.raises(StartupError, match=cause):
        read_with_overrides(stored, {})


def test_m_rope_is_plain_rope_for_text():
    table = {"type": "mrope", "mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
    defaults = {"partial_rotary_factor": 0.25}
    assert read_rope({"rope_scaling": table}, 64, defaults) == read_rope({"partial_rotary_factor": 0.5}, 64, defaults)
