"""Quantised layers for `--random-weights`, in the formats that config.json gives them."""

import fnmatch
import functools
import re

import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import FP4_GROUPS, FP8, PackedFormat
from octavo.worker.quantization.codes import Codes
from octavo.worker.quantization.formats import QuantizationConfig, module_key

_STEP = 0.01
# As an e8m0 and as an e4m3 number.
_NEARLY_STEP, _ONE = 120, 0x38


def format_of(name: str, config: QuantizationConfig) -> PackedFormat | None:
    """The format in which the checkpoint would have that layer, or None for floats."""
    parts = module_key(name).split(".")
    modules = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
    wildcards, expressions = _compile(config.ignored)
    if any(map(wildcards.match, modules)) or any(one.match(name) for one in expressions):
        return None
    return next((config.layer_formats[one] for one in modules if one in config.layer_formats), config.usual_format)


@functools.cache
def _compile(ignored: tuple[str, ...]) -> tuple[re.Pattern[str], list[re.Pattern[str]]]:
    """Names may have wildcards, and compressed-tensors marks a regular expression with `re:`."""
    wildcards = (fnmatch.translate(module_key(one)) for one in ("", *ignored) if not one.startswith("re:"))
    try:
        return re.compile("|".join(wildcards)), [re.compile(one[3:]) for one in ignored if one.startswith("re:")]
    except re.error as error:
        raise StartupError(f"config.json, quantization_config: an ignored module is no pattern: {error}") from None


def random_codes(weights: Tensor, kind: PackedFormat, group: int, inputs: int, columns: range) -> Codes:
    """Codes that are about as large as `weights`, which are those columns of a layer that has that many inputs."""
    group = FP4_GROUPS.get(kind, group)
    steps, groups = weights.float() / _STEP, torch.arange(columns.start, columns.stop) // group
    scales = steps.new_full((len(weights), -(-inputs // group)), _STEP, dtype=torch.float16)
    if kind == "fp8":
        return Codes(steps.to(FP8).view(torch.uint8), scales, None, groups, 8)
    if kind in FP4_GROUPS:
        values = (steps.abs() * 2).round().clamp(max=7).to(torch.uint8) + 8 * (steps < 0).to(torch.uint8)
        row_scales = steps.new_full((len(weights),), _STEP) if kind == "nvfp4" else None
        scales = torch.full_like(scales, _ONE if kind == "nvfp4" else _NEARLY_STEP, dtype=torch.uint8)
        return Codes(values, scales, None, groups, 4, row_scales)
    bits = 4 if kind == "int4" else 8
    zeros = torch.full_like(scales, middle := 1 << (bits - 1), dtype=torch.uint8)
    return Codes((steps.round() + middle).clamp(0, 2 * middle - 1).to(torch.uint8), scales, zeros, groups, bits)
