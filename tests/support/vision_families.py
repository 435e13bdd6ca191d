"""Tiny Qwen and Gemma models that take images, with their images and their inputs for `transformers`."""

import numpy as np
import pytest
import torch

from support import hybrids, multimodal
from support.models import make_model, reference_model, save_tokenizer
from support.observing import VOCAB
from support.vision import IMAGE, Picture, prompt_of

_TEXT = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 32}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}

_QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 48}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 25, "deepstack_visual_indexes": [2, 0]}
_QWEN = {"vision_config": _QWEN_TOWER, "image_token_id": IMAGE}
_M_ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}
_QWEN3_VL = _TEXT | {"rope_parameters": _M_ROPE | {"mrope_section": [11, 3, 2]}}
_QWEN3_5 = _TEXT | hybrids.HYBRIDS["qwen3_5_text"] | {"rope_parameters": _M_ROPE | {"mrope_section": [2, 1, 1]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}
# The window is shorter than an image.
_GEMMA3 = _TEXT | {"query_pre_attn_scalar": 20, "sliding_window": 7, "sliding_window_pattern": 2}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 24}
_GEMMA4 = {"image_token_id": IMAGE, "vision_soft_tokens_per_image": 15}
_UNIFIED_TOWER = {"patch_size": 2, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 8}

VARIANTS = {
    "qwen3_vl": _QWEN | {"text_config": _QWEN3_VL},
    "qwen3_vl_moe": _QWEN | {"text_config": _QWEN3_VL | _EXPERTS},
    "qwen3_5": _QWEN | {"text_config": _QWEN3_5},
    "qwen3_5_moe": _QWEN | {"text_config": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32}},
    "gemma3": {"text_config": _GEMMA3, "vision_config": _TOWER | {"image_size": 12, "vision_use_head": False}}
    | {"image_token_index": IMAGE, "mm_tokens_per_image": 9},
    # As E2B is: causal, with per-layer embeddings, and a tower that clips.
    "gemma4 small": _GEMMA4
    | {"text_config": multimodal.GEMMA4_SMALL, "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True}},
    "gemma4": _GEMMA4
    | {"text_config": multimodal.GEMMA4_DENSE | {"sliding_window": 7}}
    | {"vision_config": _GEMMA4_TOWER | {"standardize": True}},
    "gemma4_unified": _GEMMA4 | {"text_config": multimodal.GEMMA4_DENSE, "vision_config": _UNIFIED_TOWER},
}


def save_variant(folder, name, **overrides):
    model, generator = make_model(name.split()[0], **VARIANTS[name] | overrides), torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):  # the states decay slowly
            tensor.mul_(6).sub_(3)
        elif key.endswith(("put_min", "put_max", "std_bias", "std_scale")):
            tensor.uniform_(0.5, 1.5, generator=generator).mul_(-1 if key.endswith("min") else 1)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def picture(name, seed, size=2):
    """Where the family allows it, it has `size` rows of tokens, and is wide up to 3 rows and tall past that."""
    normal, columns = np.random.default_rng(seed).standard_normal, 3 if size > 3 else 4
    if name == "gemma3":
        return Picture([IMAGE] * 9, {"pixel_values": normal((1, 3, 12, 12), np.float32)})
    if name.startswith("qwen"):
        grid, pixels = np.array([[1, 2 * size, 2 * columns]]), normal((4 * size * columns, 24), np.float32)
        return Picture([IMAGE] * size * columns, {"pixel_values": pixels, "image_grid_thw": grid})
    side = 1 if name == "gemma4_unified" else 3
    places = np.full((1, 16 * side**2, 2), -1)
    places[0, : size * columns * side**2] = np.indices((size * side, columns * side)).reshape(2, -1).T[:, ::-1]
    pixels = normal((1, 16 * side**2, 108 // side**2), np.float32)
    return Picture([IMAGE] * size * columns, {"pixel_values": pixels, "image_position_ids": places})


def _reference_inputs(parts):
    ids, pictures = torch.tensor([prompt_of(*parts)[0]]), [one.inputs for one in parts if isinstance(one, Picture)]
    inputs = {name: torch.tensor(np.concatenate([one[name] for one in pictures])) for name in next(iter(pictures), ())}
    if pictures:
        inputs["mm_token_type_ids" if len(inputs) > 1 else "token_type_ids"] = (ids == IMAGE).long()
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def reference_answers(folder, parts, new_tokens=6, **options):
    inputs = _reference_inputs(parts)
    settings = {"do_sample": False, "max_new_tokens": new_tokens, "bad_words_ids": [[IMAGE]]} | options
    return reference_model(folder).generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] :].tolist()


@torch.no_grad()
def reference_scores(folder, parts):
    """The log-probability of each token but the first."""
    inputs = _reference_inputs(parts)
    logprobs = reference_model(folder)(**inputs).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, inputs["input_ids"][0, 1:, None])[:, 0].tolist()


def assert_as_in_reference(outcome, folder, parts, **options):
    """For a request with `logprobs`. Its scores show a wrong position or mask that would leave its tokens the same."""
    assert outcome.seqs == reference_answers(folder, parts, len(outcome.tokens), **options)
    scores = outcome.prompt_scores + [one.logprob for one in outcome.scores]
    assert scores == pytest.approx(reference_scores(folder, [*parts, outcome.tokens])[-len(scores) :], abs=5e-4)
