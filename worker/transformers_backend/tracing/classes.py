"""Finds the `transformers` class of a config, and builds it without weights."""

import copy
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from octavo.protocol.errors import StartupError
from octavo.worker.transformers_backend.graph import UnsupportedModelError
from octavo.worker.transformers_backend.tracing.forward import ATTENTION


def parse_config(stored: dict[str, Any]) -> Any:
    if str(stored.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError("`transformers` does not know it, and a repository's own code is never run")
    try:
        with tempfile.TemporaryDirectory() as folder:  # only from a file does it decode all that it writes
            Path(folder, "config.json").write_text(json.dumps(stored))
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each class checks its fields in its own way
        raise StartupError(f"config.json: {' '.join(str(error).split())}") from None


def model_class(config: Any) -> tuple[Any, Any]:
    """The class, and the config that it takes. A wrapper may change its decoder's answers, so its class is used."""
    if getattr(config, "is_encoder_decoder", False):
        raise UnsupportedModelError("it is an encoder-decoder")
    mappings: tuple[Any, ...] = (transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    if not (found := [mapping[type(config)] for mapping in mappings if type(config) in mapping]):
        raise UnsupportedModelError("`transformers` has no class that generates text with it")
    chosen = next((one for one in found if one.__name__ in (config.architectures or ())), found[0])
    text = config.get_text_config(decoder=True)
    return chosen, text if isinstance(text, chosen.config_class) else config


@torch.inference_mode()
def build_without_weights(config: Any, dtype: torch.dtype) -> Any:
    """Its weights are on the meta device. Buffers that follow from the config have their values, as after loading."""
    chosen, config = model_class(copy.deepcopy(config))
    try:
        with torch.device("meta"):
            model = chosen._from_config(
                config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
            )
        _compute_buffers(model.eval())
    except Exception as error:  # a class may raise anything
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise UnsupportedModelError(
            f"`transformers` cannot build {chosen.__name__} from its config ({cause})"
        ) from None
    # It is set only now, since some classes choose their modules by it.
    for module in model.modules():
        if isinstance(own := getattr(module, "config", None), transformers.PreTrainedConfig):
            own._attn_implementation = ATTENTION
    kept_wide = [re.compile(pattern.replace("*", ".*")) for pattern in model._get_dtype_plan(dtype)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(pattern.search(name) for pattern in kept_wide):
            tensor.data = tensor.data.float()
    return model


def _compute_buffers(model: Any) -> None:
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    model.initialize_weights()
