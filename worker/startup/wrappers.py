"""Multimodal models that wrap a decoder, and answer text exactly as that decoder would alone.

A native family serves the text side of these. Any other wrapper may change its decoder's answers in ways that
config.json does not show, so only its own `transformers` class may run it.
"""

from typing import Any, NamedTuple

from octavo.protocol.config.nested import is_nested
from octavo.protocol.errors import StartupError
from octavo.worker.models.config import ModelConfig


class Wrapper(NamedTuple):
    """What the wrapper's `transformers` configuration class assumes where config.json is silent."""

    text_model_type: str
    tie_word_embeddings: bool = False


WRAPPERS = {
    "deepseek_vl": Wrapper("llama", True),
    "gemma3": Wrapper("gemma3_text", True),
    "gemma4": Wrapper("gemma4_text", True),
    "gemma4_unified": Wrapper("gemma4_unified_text", True),
    "idefics2": Wrapper("mistral"),
    "idefics3": Wrapper("llama"),
    "internvl": Wrapper("qwen2", True),
    "kimi_k25": Wrapper("deepseek_v3", True),
    "lfm2_vl": Wrapper("lfm2", True),
    "llava": Wrapper("llama"),
    "llava_next": Wrapper("llama"),
    "llava_next_video": Wrapper("llama"),
    "llava_onevision": Wrapper("qwen2"),
    "mistral3": Wrapper("mistral", True),
    "qwen2_audio": Wrapper("qwen2"),
    "qwen3_5": Wrapper("qwen3_5_text"),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text"),
    "qwen3_vl": Wrapper("qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text"),
    "qwen4": Wrapper("qwen4_text"),
    "qwen4_exp": Wrapper("qwen4_exp_text"),
    "qwen4_moe": Wrapper("qwen4_moe_text"),
    "smolvlm": Wrapper("llama"),
    "video_llava": Wrapper("llama"),
    "vipllava": Wrapper("llama"),
}
# Wrappers that are known to change their decoder's answers, and how.
REFUSED_WRAPPERS = {
    "blip-2": "its decoder answers only after an image's queries",
    "diffusion_gemma": "it writes blocks of tokens by diffusion",
    "florence2": "its decoder reads an image through cross-attention layers",
    "instructblip": "its decoder answers only after an image's queries",
    "instructblipvideo": "its decoder answers only after a video's queries",
    "paligemma": "it attends to the whole prompt in both directions, with a prefix mask",
    "shieldgemma2": "it classifies images, with a head of its own",
}
_LOGIT_TRANSFORMS = ("final_logit_softcapping", "logits_scaling", "logit_scale")


def text_config(stored: dict[str, Any]) -> dict[str, Any] | None:
    """The config of the decoder alone, if `stored` is that of a known wrapper."""
    if not (wrapper := WRAPPERS.get(str(stored.get("model_type")))):
        return None
    if not is_nested(stored):
        raise StartupError("config.json: text_config must be an object")
    text: dict[str, Any] = {"model_type": wrapper.text_model_type} | stored["text_config"]
    # Checkpoints from before `transformers` 5 say it in text_config. A head that is stored is used in any case.
    tied = stored.get("tie_word_embeddings", wrapper.tie_word_embeddings) or text.get("tie_word_embeddings")
    return text | {"tie_word_embeddings": bool(tied)}


def ignored_by_head(model_type: str, text_model_type: str, config: ModelConfig) -> str | None:
    """A setting of the decoder's head that the wrapper's own head lacks, since it was written for another decoder."""
    if WRAPPERS[model_type].text_model_type == text_model_type:
        return None
    return next((key for key in _LOGIT_TRANSFORMS if getattr(config, key, None) not in (None, 1)), None)
