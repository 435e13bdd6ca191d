"""Matmuls with quantised weights in torch: a few rows are unpacked at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import FP8, Packed

# Small enough that the unpacked rows are still in a CPU's cache when they are multiplied.
_CPU_PIECE_WEIGHTS, _GPU_PIECE_WEIGHTS = 1 << 19, 1 << 25


def float_codes(codes: Tensor, bits: int) -> Tensor:
    """The numbers that e4m3 or e2m1 codes stand for, given one in each byte."""
    if bits == 8:
        return codes.view(FP8).float()
    # e2m1's fields lie within e4m3's, whose exponent is biased by 6 more.
    return ((codes & 8) << 4 | (codes & 7) << 2).view(FP8).float().mul_(64)


def float_scales(scales: Tensor, row_scales: Tensor | None) -> Tensor:
    """Scales of [rows, groups] in float32, however `Packed` keeps them."""
    if row_scales is not None:
        return scales.view(FP8).float() * row_scales[:, None]
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def unpack(packed: Packed, rows: slice) -> Tensor:
    """Dequantises those rows to float32."""
    codes = packed.codes[rows].view(torch.uint8)
    if packed.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2)
    weights = float_codes(codes, packed.bits) if packed.zeros is None else codes.float()
    weights = weights.view(len(codes), -1, packed.group)
    if packed.zeros is not None:
        weights -= packed.zeros[:, rows].T[:, :, None].float()
    scales = float_scales(packed.scales[:, rows].T, None if packed.row_scales is None else packed.row_scales[rows])
    return weights.mul_(scales[:, :, None]).flatten(1)


def multiply_rows(x: Tensor, packed: Packed, rows: range) -> Tensor:
    size = max((_CPU_PIECE_WEIGHTS if x.is_cpu else _GPU_PIECE_WEIGHTS) // x.shape[1], 16)
    pieces = (slice(first, min(first + size, rows.stop)) for first in rows[::size])
    return torch.cat([functional.linear(x, unpack(packed, piece).to(x.dtype)) for piece in pieces], dim=1)


def multiply(x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
    """x @ weights.T + bias."""
    product = multiply_rows(x, packed, range(len(packed.codes)))
    return product if bias is None else product.add_(bias)
