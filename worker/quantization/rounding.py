"""`--quantize`: round-to-nearest quantisation to int8, int4 or FP8, as the weights load."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import FP8, FP8_MAX
from octavo.worker.quantization.codes import Codes

_INT8_GROUP, _INT8_MAX, _NARROW_GROUP = 64, 127, 32
# Where narrow codes try to put a group's largest weight, relative to their lowest level. Beyond it, that is clipped.
_PEAK_PLACES = (0.875, 0.9375, 1.0, 1.0625, 1.125)
# FP8's levels repeat with every doubling, so these multiples of a row's scale cover all the ways that it can round.
_SCALE_FACTORS = [2 ** (step / 8) for step in range(8)]
# Small enough to stay in a CPU's cache through every pass.
_PIECE_WEIGHTS = 1 << 18
# FP8 skips the first and last layers only from this depth, since they are too large a part of a shallower model.
_DEEP_LAYERS = 16
# FP8 skips attention below this width, where a card reads its matrices in about the time of a launch.
_WIDE = 1024
_ATTENTION = re.compile(r"(attn|attention)\.")
_VALUE_PROJECTIONS = (".v_proj", ".v", ".value", ".v_lin")


def _pieces(weight: Tensor, device: torch.device) -> list[slice]:
    size = max(_PIECE_WEIGHTS * (1 if device.type == "cpu" else 64) // weight.shape[1], 1)
    return [slice(first, first + size) for first in range(0, len(weight), size)]


def _round_groups(
    weight: Tensor, device: torch.device, bits: int, group: int, choose_scales: Callable[[Tensor], Tensor]
) -> Codes:
    """Quantises around the middle code. `choose_scales` takes [rows, groups, inputs]. bfloat16 holds any of them."""
    (outputs, inputs), middle = weight.shape, 1 << (bits - 1)
    values = torch.empty(outputs, inputs, dtype=torch.uint8, device=device)
    scales = torch.empty(outputs, -(-inputs // group), dtype=torch.bfloat16, device=device)
    for rows in _pieces(weight, device):
        padded = functional.pad(weight[rows].to(device, torch.float32), (0, -inputs % group))
        grouped = padded.reshape(len(padded), -1, group)
        scales[rows] = choose_scales(grouped)
        codes = (grouped / scales[rows, :, None].float()).round_().clamp_(-middle, middle - 1).add_(middle)
        values[rows] = codes.flatten(1)[:, :inputs]
    return Codes(values, scales, middle, torch.arange(inputs) // group, bits)


def round_to_int8(weight: Tensor, device: torch.device) -> Codes:
    return _round_groups(weight, device, 8, _INT8_GROUP, lambda x: x.abs().amax(dim=2).clamp_(min=1e-30) / _INT8_MAX)


def _least_squares_scales(grouped: Tensor, middle: int) -> Tensor:
    """The best of a few scales for each group. Its sign gives the largest weight the side that has one more level.

    Each error counts by its weight's square, since a model suffers most where its few large weights are clipped.
    """
    highest, lowest = grouped.amax(dim=2), grouped.amin(dim=2)
    peaks = torch.where(highest > -lowest, highest, lowest.clamp(max=-1e-30))
    units, best_fit, best_scales = grouped / -peaks[:, :, None], torch.zeros_like(peaks), torch.ones_like(peaks)
    importance = units.square()
    for place in _PEAK_PLACES:
        codes = (units * (place * middle)).round_().clamp_(-middle, middle - 1)
        weighted = codes * importance
        products = torch.linalg.vecdot(weighted, units)
        scales = products / torch.linalg.vecdot(weighted, codes)
        # The squared error is that of the weights themselves, less this.
        fit = products * scales
        best_scales, best_fit = torch.where(fit > best_fit, scales, best_scales), torch.fmax(fit, best_fit)
    return best_scales * -peaks


def round_to_int4(weight: Tensor, device: torch.device, bits: int = 4) -> Codes:
    return _round_groups(weight, device, bits, _NARROW_GROUP, partial(_least_squares_scales, middle=1 << (bits - 1)))


def _fp8_error(rows: Tensor) -> Tensor:
    """Each row's distance from its rounding, found by dropping bits, since a CPU converts to FP8 slowly."""
    rounded = (rows.view(torch.int32) + (1 << 19)).bitwise_and_(-1 << 20).view(torch.float32)
    return torch.linalg.vector_norm(rounded.sub_(rows), dim=1, keepdim=True)  # type: ignore[no-any-return]


def round_to_fp8(weight: Tensor, device: torch.device) -> Codes:
    """Quantises with the best of a few scales for each row. Not every card's FP8 matmul takes finer scales."""
    values = torch.empty(weight.shape, dtype=torch.uint8, device=device)
    scales = torch.empty(len(weight), 1, device=device)
    for rows in _pieces(weight, device):
        piece = weight[rows].to(device, torch.float32)
        least = piece.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) / FP8_MAX
        errors = torch.cat([_fp8_error(piece / (least * factor)) * factor for factor in _SCALE_FACTORS], dim=1)
        scales[rows] = least * _SCALE_FACTORS[1] ** errors.argmin(dim=1, keepdim=True)
        values[rows] = (piece / scales[rows]).to(FP8).view(torch.uint8)
    return Codes(values, scales, None, torch.zeros(weight.shape[1], dtype=torch.int64), 8)


def is_skipped_by_fp8(name: str, depth: int, width: int) -> bool:
    """Whether `--quantize fp8` leaves this linear layer alone, as costing too much accuracy for the time saved.

    Better scales would not help, since e4m3 keeps four significant bits whatever the scale. The sizes are the whole
    model's, so that sharding changes nothing.
    """
    layer, deep = next(int(part) for part in name.split(".") if part.isdigit()), depth >= _DEEP_LAYERS
    if _ATTENTION.search(name):
        return width < _WIDE or (deep and layer == 0)
    return deep and layer in (0, depth - 2, depth - 1)


Rounding = Callable[[Tensor, torch.device], Codes]
ROUNDINGS: dict[str, Rounding] = {"int8": round_to_int8, "int4": round_to_int4, "fp8": round_to_fp8}


def choose_rounding(quantize: str, name: str, is_head: bool) -> Rounding | None:
    """How to round that layer. The head and the value projections lose the most accuracy, and so keep more bits."""
    if is_head:
        return None if quantize == "fp8" else round_to_int8
    if quantize == "int4" and name.endswith(_VALUE_PROJECTIONS):
        return partial(round_to_int4, bits=5)
    return ROUNDINGS[quantize]
