"""Rotary position embeddings: the frequencies of each scaling scheme, and the table that kernels read."""

import math
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from octavo.protocol.errors import StartupError, blame_field

ROPE_TABLES = {"rope_parameters", "rope_scaling"}
# These may stand in a table, or beside it.
LOOSE_KEYS = {"rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
ROPE_KEYS = ROPE_TABLES | LOOSE_KEYS


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """Field names are those of config.json."""

    rope_type: str = "default"
    rope_theta: float = 10000.0
    max_position_embeddings: int
    original_max_position_embeddings: int
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float | None = None
    beta_slow: float | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    # They divide the frequencies. A GGUF file has them in place of Llama 3's settings, and of Gemma 4's.
    freq_factors: tuple[float, ...] = ()
    # Queries are scaled by 1 + beta * log(1 + position // original_max_position_embeddings).
    llama_4_scaling_beta: float = 0.0

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def context(self) -> int:
        """YaRN is usually switched on by adding a factor, with max_position_embeddings left as it was."""
        stretched = int(self.original_max_position_embeddings * self.stretch) if self.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, stretched)

    @property
    def rescale_past(self) -> int | None:
        """LongRoPE gives a sequence that is longer than this other frequencies, at all of its positions."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None

    def table(self, head_dim: int, positions: int, device: torch.device) -> Tensor:
        """[rows, 2 * rotated dimensions] in float32: the cosines, then the sines with their first half negated.

        A row is a position. LongRoPE's short frequencies come first, and its long ones start at row `rescale_past`.
        With `llama_4_scaling_beta`, one more column holds the queries' scale.
        """
        rotated = head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)
        plain = 1.0 / self.rope_theta ** (torch.arange(0, rotated, 2).float() / rotated)
        plain = _divided(plain, self.freq_factors, "freq_factors") if self.freq_factors else plain
        parts = [(positions, _SCHEMES[self.rope_type](self, plain))]
        if self.rescale_past:
            parts.insert(0, (self.rescale_past, _divided(plain, self.short_factor)))
        angles = torch.cat([torch.arange(rows, device=device)[:, None] * rates.to(device) for rows, rates in parts])
        cos, sin = angles.cos(), angles.sin()
        table = torch.cat([cos, cos, -sin, sin], dim=1).mul_(self._gain())
        if not self.llama_4_scaling_beta:
            return table
        contexts = torch.cat([torch.arange(rows, device=device) for rows, _ in parts])
        contexts //= self.original_max_position_embeddings
        return torch.cat([table, 1 + self.llama_4_scaling_beta * contexts.log1p()[:, None]], dim=1)

    def _gain(self) -> float:
        if self.rope_type == "longrope":
            usual = math.sqrt(1 + math.log(max(self.stretch, 1), self.original_max_position_embeddings))
            return self.attention_factor or usual
        return self._yarn_gain() if self.rope_type == "yarn" else 1.0

    def _yarn_gain(self) -> float:
        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(self.stretch, 1))

        if self.attention_factor is not None:
            return self.attention_factor
        return gain(self.mscale) / gain(self.mscale_all_dim) if self.mscale and self.mscale_all_dim else gain(1)


def _divided(plain: Tensor, factors: tuple[float, ...], names: str = "short_factor and long_factor") -> Tensor:
    if len(factors) != len(plain):
        raise StartupError(f"config.json: {names} must each have {len(plain)} numbers")
    return plain / torch.tensor(factors)


def _llama3(rope: Rope, plain: Tensor) -> Tensor:
    turns_in_context = rope.original_max_position_embeddings * plain / (2 * math.pi)
    kept = (turns_in_context - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(plain / rope.stretch, plain, kept.clamp(0, 1))


def _proportional(rope: Rope, plain: Tensor) -> Tensor:
    """It pairs dimensions across the whole head, and leaves the slowest pairs still."""
    turns = torch.arange(len(plain)) < int(rope.partial_rotary_factor * len(plain))
    return plain * turns / (rope.factor or 1.0)


def _yarn(rope: Rope, plain: Tensor) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        wavelengths = rope.original_max_position_embeddings / (turns * 2 * math.pi)
        return len(plain) * math.log(wavelengths) / math.log(rope.rope_theta)

    first, last = pair_that_makes(rope.beta_fast or 32), pair_that_makes(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    stretched = (torch.arange(len(plain)) - first) / (last - first or 0.001)
    return torch.lerp(plain, plain / rope.stretch, stretched.clamp(0, 1))


_SCHEMES = {
    "default": lambda rope, plain: plain,
    # The same as the default within the configured context, which is as far as we let it go.
    "dynamic": lambda rope, plain: plain,
    "linear": lambda rope, plain: plain / rope.stretch,
    "llama3": _llama3,
    "longrope": lambda rope, plain: _divided(plain, rope.long_factor),
    "proportional": _proportional,
    "yarn": _yarn,
}


def read_rope(config: dict[str, Any], context: int, defaults: dict[str, Any], layer_type: str | None = None) -> Rope:
    """Takes `rope_scaling`, with `type` or `rope_type`, or the newer `rope_parameters`. They win over `defaults`.

    Either may hold a table for each layer type, if the family gives a `layer_type`. A family takes a
    `partial_rotary_factor` or a `llama_4_scaling_beta` only if its `defaults` have one.
    """
    given = [_table(config.get(name), layer_type) for name in ("rope_parameters", "rope_scaling")]
    values = {"max_position_embeddings": context, "original_max_position_embeddings": context} | defaults
    for part in (config, *given):
        if part is not config and "type" in part:
            values["rope_type"] = part["type"]
        names = LOOSE_KEYS if part is config else part
        values.update({name: part[name] for name in names if part.get(name) is not None})
    # M-RoPE gives each frequency one of three positions, and those of a text token are all the same.
    if values.get("rope_type") == "mrope":
        values["rope_type"] = "default"
    if "llama_4_scaling_beta" not in defaults:  # `transformers` ignores it for other families
        values.pop("llama_4_scaling_beta", None)
    try:
        rope = msgspec.convert(values, Rope)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json, RoPE settings: {blame_field(error)}") from None
    if rope.rope_type not in _SCHEMES:
        raise StartupError(f"RoPE type {rope.rope_type!r} is not supported. These are: {', '.join(_SCHEMES)}")
    if rope.rope_type in ("linear", "llama3") and rope.factor is None:
        raise StartupError(f"config.json: RoPE type {rope.rope_type!r} needs a factor")
    if rope.rope_type == "default" and rope.factor not in (None, 1):
        raise StartupError(f"config.json: a RoPE factor needs a rope_type. These are: {', '.join(_SCHEMES)}")
    if rope.partial_rotary_factor != 1 and rope.rope_type != "proportional" and "partial_rotary_factor" not in defaults:
        raise StartupError("config.json: this family has no partial_rotary_factor other than 1")
    return rope


def _table(given: object, layer_type: str | None) -> dict[str, Any]:
    if not isinstance(table := given or {}, dict):
        raise StartupError("config.json: rope_scaling and rope_parameters must be objects")
    if not any(isinstance(value, dict) for value in table.values()):
        return table
    if layer_type is None:
        raise StartupError("config.json: this family has no RoPE settings by layer type")
    return _table(table.get(layer_type), None)
