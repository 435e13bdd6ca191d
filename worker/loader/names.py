"""What a tensor's name says: which part of a model it belongs to, and whether it may be left unread."""

import logging
import re
from collections.abc import Iterable

from octavo.protocol.errors import StartupError

log = logging.getLogger(__name__)

# Saved beside the weights by old releases and training frameworks. Each follows from config.json, or is for training.
_BUFFERS = (
    *("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", "._float_tensor", "._extra_state"),
    *(".attn.bias", ".attention.bias", ".masked_bias", ".causal_mask", "coder.version"),
)
# Activations are never quantised with a checkpoint's scales, so leaving these out only avoids a rounding.
_ACTIVATION_SCALES = (
    *("input_scale", "activation_scale", "input_zero_point", "output_scale", "input_global_scale"),
    *("k_proj.k_bias", "v_proj.v_bias"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point"),
)
# A head that is tied to the embedding runs, though no tensor of its name is read.
_HEADS = ("lm_head.", "embed_out.")
# A multimodal checkpoint's encoders and their projectors, by a word in the name of their top module.
_TOWER = re.compile(r"(model\.)*[^.]*(vision|visual|image|audio|video|projector|connector|aligner)")
_NESTED_DECODER = re.compile(r"(model\.)?(language_model|text_model|backbone)\.(model\.)*")
_NUMBERED_BLOCK = re.compile(r".*?\.\d+\.")


def strip_base_prefix(name: str) -> str:
    """Removes the base model's prefix, which a checkpoint saved without its head lacks."""
    return name.removeprefix("model.").removeprefix("transformer.").removeprefix("gpt_neox.")


def decoder_name(name: str) -> str:
    """The name that a multimodal checkpoint's tensor or module would have if its decoder were saved alone."""
    if not (prefix := _NESTED_DECODER.match(name)):
        return name
    # `transformers` saves Kimi K2.5's layers as blocks.
    rest = re.sub(r"\Ablocks\.", "layers.", name[prefix.end() :])
    return rest if rest.startswith("lm_head") else f"model.{rest}"


def short_name(name: str) -> str:
    """The name without any of the prefixes that depend on how the model was saved."""
    return strip_base_prefix(decoder_name(name))


def is_in_tower(name: str) -> bool:
    """Whether it belongs to an image or audio encoder, or to its projector, which text never passes through."""
    return bool(_TOWER.match(name))


def _layer_of(name: str) -> str | None:
    """The prefix of its numbered block, as in `layers.3.`, or else of its own module, as in `lm_head.`."""
    if block := _NUMBERED_BLOCK.match(name):
        return block[0]
    return name.removesuffix("weight") if name.endswith(".weight") else None


def in_used_layers(names: Iterable[str], used: Iterable[str]) -> list[str]:
    layers = (*_HEADS, *{layer for name in used if (layer := _layer_of(short_name(name)))})
    return [name for name in names if short_name(name).startswith(layers)]


def check_unused(unused: Iterable[str], used: Iterable[str], is_quantised: bool) -> None:
    """Refuses a checkpoint if a tensor that may change the model's answers was not used."""
    names = sorted(name for name in unused if not name.endswith(_BUFFERS + _ACTIVATION_SCALES))
    # One in a layer that runs means that the checkpoint's model computes something that this one does not.
    if misplaced := in_used_layers(names, used):
        advice = "config.json may name the wrong model_type, or lack a quantization_config"
        raise StartupError(f"{_complaint(misplaced)}. Leaving them out would change its answers. {advice}")
    # The rest are in modules that do not run at all, such as another head, a vision tower or a layer past the last.
    if names and is_quantised:
        raise StartupError(f"{_complaint(names)}. In a quantised checkpoint they may change what the others mean")
    if names:
        log.warning("%s. They belong to no layer that it runs", _complaint(names))


def _complaint(names: list[str]) -> str:
    return f"the model has no place for {len(names)} tensors of its checkpoint: {names[:8]}"
