"""Reads a config.json that nests its decoder's settings in `text_config`, as those of multimodal models do."""

from typing import Any

from octavo.protocol.errors import StartupError

_TOKEN_IDS = ("eos_token_id", "bos_token_id", "pad_token_id")
# `transformers` looks for these at the top level first. It reads a decoder's other keys from `text_config` alone.
SHARED_KEYS = ("quantization_config", "dtype", "torch_dtype", *_TOKEN_IDS)


def is_nested(config: dict[str, Any]) -> bool:
    return isinstance(config.get("text_config"), dict)


def with_text_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """The config, with the decoder's value for each key that the top level lacks."""
    if not is_nested(config):
        return config
    text: dict[str, Any] = config["text_config"]
    if config.get("torch_dtype"):  # the older name of `dtype`
        text = text | {"dtype": config["torch_dtype"]}
    return text | {key: value for key, value in config.items() if value is not None}


def flat_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    """`--hf-overrides` may name a decoder's key alone, or inside `text_config`."""
    if not isinstance(text := overrides.get("text_config", {}), dict):
        raise StartupError("--hf-overrides: text_config must be an object")
    return {key: value for key, value in (overrides | text).items() if key != "text_config"}
