"""Quantised layers for `--random-weights`, in the formats that config.json gives them."""

import torch
from torch import Tensor

from octavo.worker.kernels.interface import FP4_GROUPS, FP8, PackedFormat
from octavo.worker.quantization.codes import Codes

_STEP = 0.01
# As an e8m0 and as an e4m3 number.
_NEARLY_STEP, _ONE = 120, 0x38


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
