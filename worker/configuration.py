"""config.json, with `--hf-overrides` applied."""

from typing import Any

from octavo.protocol.errors import StartupError
from octavo.worker.layers.rope import ROPE_KEYS, ROPE_TABLES
from octavo.worker.models import read_family
from octavo.worker.models.family import Family

_READ_FOR_EVERY_FAMILY = {"model_type", "architectures", "quantization_config", "dtype", "torch_dtype", "eos_token_id"}
_READ_FOR_ENCODERS = {"decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"}


def read_configuration(stored: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], Family]:
    config = dict(stored)
    # An override must win whichever of RoPE's spellings it and the checkpoint use.
    for name in ROPE_TABLES if ROPE_KEYS & overrides.keys() else ():
        if isinstance(table := config.get(name), dict) and "full_attention" not in table:
            config[name] = table = dict(table)
            config |= {key: table.pop(key) for key in ("rope_theta", "partial_rotary_factor") if table.get(key)}
            if ROPE_TABLES & overrides.keys():
                del config[name]
    config |= overrides
    family = read_family(config)
    if overrides:
        read = family.keys_read | _READ_FOR_EVERY_FAMILY | (_READ_FOR_ENCODERS if family.encoder_values else set())
        if unread := sorted(overrides.keys() - read):
            raise StartupError(f"--hf-overrides: {unread[0]!r} would have no effect on a {config['model_type']} model")
    return config, family
