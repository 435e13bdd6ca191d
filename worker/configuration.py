"""config.json, with `--hf-overrides` applied."""

from typing import Any

from octavo.protocol.errors import StartupError
from octavo.worker.models import read_family
from octavo.worker.models.family import Family

_READ_FOR_EVERY_FAMILY = {"model_type", "architectures", "quantization_config", "dtype", "torch_dtype", "eos_token_id"}
_ROPE_TABLES = {"rope_parameters", "rope_scaling"}
_READ_FOR_ROPE = {*_ROPE_TABLES, "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}


def read_configuration(stored: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], Family]:
    config = dict(stored)
    # An override must win whichever of RoPE's spellings it and the checkpoint use.
    for name in _ROPE_TABLES:
        if isinstance(table := config.get(name), dict):
            config[name] = table = dict(table)
            if theta := table.pop("rope_theta", None):
                config["rope_theta"] = theta
            if _ROPE_TABLES & overrides.keys():
                del config[name]
    config |= overrides
    family = read_family(config)
    read = {*family.__struct_fields__, *_READ_FOR_EVERY_FAMILY, *(_READ_FOR_ROPE if family.rope else ())}
    if unread := sorted(overrides.keys() - read):
        raise StartupError(f"--hf-overrides: {unread[0]!r} would have no effect on a {config['model_type']} model")
    return config, family
