"""`--quantize`: each weight is rounded to the nearest of 8 bits' levels as it loads."""

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import FP8, FP8_REACH
from octavo.worker.quantization.codes import Codes

_GROUP, _ZERO, _REACH = 64, 128, 127
# FP8's levels repeat with every doubling, so these stretches of a row's scale cover all the ways that it can round.
_STRETCHES = [2 ** (step / 8) for step in range(8)]
# Small enough to stay in a CPU's cache through every pass.
_PIECE_WEIGHTS = 1 << 18


def _pieces(weight: Tensor, device: torch.device) -> list[slice]:
    size = max(_PIECE_WEIGHTS * (1 if device.type == "cpu" else 64) // weight.shape[1], 1)
    return [slice(first, first + size) for first in range(0, len(weight), size)]


def round_to_int8(weight: Tensor, device: torch.device) -> Codes:
    """With a scale for each group of inputs."""
    outputs, inputs = weight.shape
    groups = -(-inputs // _GROUP)
    values = torch.empty(outputs, inputs, dtype=torch.uint8, device=device)
    scales = torch.empty(outputs, groups, device=device)
    for rows in _pieces(weight, device):
        padded = functional.pad(weight[rows].to(device, torch.float32), (0, -inputs % _GROUP))
        grouped = padded.reshape(-1, groups, _GROUP)
        scales[rows] = grouped.abs().amax(dim=2).clamp_(min=1e-30) / _REACH
        values[rows] = (grouped / scales[rows, :, None]).round_().add_(_ZERO).flatten(1)[:, :inputs]
    return Codes(values, scales, torch.full_like(scales, _ZERO, dtype=torch.uint8), torch.arange(inputs) // _GROUP, 8)


def _fp8_error(rows: Tensor) -> Tensor:
    """Each row's distance from its rounding, found by dropping bits, since a CPU converts to FP8 slowly."""
    rounded = (rows.view(torch.int32) + (1 << 19)).bitwise_and_(-1 << 20).view(torch.float32)
    return torch.linalg.vector_norm(rounded.sub_(rows), dim=1, keepdim=True)  # type: ignore[no-any-return]


def round_to_fp8(weight: Tensor, device: torch.device) -> Codes:
    """With a scale for each row, which is the finest that FP8 matmuls take on every card. The best of a few is kept."""
    values = torch.empty(weight.shape, dtype=torch.uint8, device=device)
    scales = torch.empty(len(weight), 1, device=device)
    for rows in _pieces(weight, device):
        piece = weight[rows].to(device, torch.float32)
        least = piece.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) / FP8_REACH
        errors = torch.cat([_fp8_error(piece / (least * stretch)) * stretch for stretch in _STRETCHES], dim=1)
        scales[rows] = least * _STRETCHES[1] ** errors.argmin(dim=1, keepdim=True)
        values[rows] = (piece / scales[rows]).to(FP8).view(torch.uint8)
    return Codes(values, scales, None, torch.zeros(weight.shape[1], dtype=torch.int64), 8)


ROUNDINGS = {"int8": round_to_int8, "fp8": round_to_fp8}
