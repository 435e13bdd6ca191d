"""Matmuls and embeddings with quantised weights in torch: a few rows are unpacked at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import FP8, IQ4_LEVELS, Packed

# Small enough that the unpacked rows are still in a CPU's cache when they are multiplied.
_CPU_PIECE_WEIGHTS, _GPU_PIECE_WEIGHTS = 1 << 19, 1 << 25


def split_bytes(data: Tensor, bits: int) -> Tensor:
    """Gives each field of that many bits a byte of its own, the lowest first, along the last dimension."""
    width = 8
    while width > bits:
        width //= 2
        pairs = data.to(torch.int16, memory_format=torch.contiguous_format)
        data = pairs.bitwise_or_(pairs << 8 - width).bitwise_and_(0x101 * ((1 << width) - 1)).view(torch.uint8)
    return data


def join_bytes(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `split_bytes`."""
    while bits < 8:
        pairs = fields.contiguous().view(torch.int16)
        fields, bits = (pairs >> 8 - bits).bitwise_or_(pairs).to(torch.uint8), 2 * bits
    return fields


def byte_codes(packed: Packed, rows: slice | Tensor) -> Tensor:
    """The codes of those rows, as [rows, inputs] in uint8."""
    codes = split_bytes(packed.codes[rows].view(torch.uint8), 8 if packed.bits == 8 else 4)
    if packed.high_bits is not None:
        codes |= split_bytes(packed.high_bits[rows].view(torch.uint8), packed.bits - 4)[:, : packed.inputs] << 4
    return codes


def float_codes(codes: Tensor, bits: int, levels: bool = False) -> Tensor:
    """The numbers that e4m3 codes, e2m1 codes or `levels` stand for, given one in each byte."""
    if levels:
        return torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=codes.device)[codes.int()]
    if bits == 8:
        return codes.view(FP8).float()
    # e2m1's fields lie within e4m3's, whose exponent is biased by 6 more.
    return ((codes & 8) << 4 | (codes & 7) << 2).view(FP8).float().mul_(64)


def float_scales(scales: Tensor, row_scales: Tensor | None, super_scales: Tensor | None = None) -> Tensor:
    """Scales or mins of [rows, groups] in float32, however `Packed` keeps them."""
    if super_scales is not None:
        return scales * super_scales.float().repeat_interleave(scales.shape[1] // super_scales.shape[1], dim=1)
    if row_scales is not None:
        return scales.view(FP8).float() * row_scales[:, None]
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def unpack(packed: Packed, rows: slice | Tensor) -> Tensor:
    """Dequantises those rows to float32."""

    def own(table: Tensor, row_scales: Tensor | None, supers: Tensor | None) -> Tensor:
        return float_scales(table.T[rows], row_scales, None if supers is None else supers.T[rows])[:, :, None]

    codes, zeros = byte_codes(packed, rows).unflatten(1, (-1, packed.group)), packed.zeros
    if zeros is None:
        weights = float_codes(codes, packed.bits, packed.levels)
    else:
        weights = codes.float().sub_(zeros if isinstance(zeros, int) else zeros.T[rows][:, :, None])
    weights *= own(packed.scales, None if packed.row_scales is None else packed.row_scales[rows], packed.super_scales)
    if packed.mins is not None:
        weights -= own(packed.mins, None, packed.super_mins)
    return weights.flatten(1)


def embed(table: Packed, ids: Tensor, dtype: torch.dtype, first_id: int | None) -> Tensor:
    """The table's rows for these ids. With `first_id` it is one rank's shard, and the other ranks' ids give zeros."""
    rows = ids - (first_id or 0)
    own = rows.clamp(0, len(table.codes) - 1)
    return unpack(table, own).to(dtype).masked_fill_((own != rows)[:, None], 0)


def multiply_rows(x: Tensor, packed: Packed, rows: range) -> Tensor:
    size = max((_CPU_PIECE_WEIGHTS if x.is_cpu else _GPU_PIECE_WEIGHTS) // x.shape[1], 16)
    pieces = (slice(first, min(first + size, rows.stop)) for first in rows[::size])
    return torch.cat([functional.linear(x, unpack(packed, piece).to(x.dtype)) for piece in pieces], dim=1)


def multiply(x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
    """x @ weights.T + bias."""
    product = multiply_rows(x, packed, range(len(packed.codes)))
    return product if bias is None else product.add_(bias)
