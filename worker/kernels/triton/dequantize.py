"""Reads a block of some rows' weights from a `Packed` matrix, in any of its formats."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.interface import IQ4_LEVELS, Packed, PackedFormat

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_BLOCK_INPUTS, _LEAST_BLOCK_BYTES = 128, 64


@dataclass(frozen=True)
class BlockLayout:
    """What a kernel is compiled for, of a `Packed` matrix."""

    format: PackedFormat
    outputs: int
    inputs: int
    bits: int
    # The zero point of every group, if they have no table of them.
    zero: int | None
    group: int
    super_group: int
    # The inputs that are read at a time.
    block: int


def kernel_arguments(packed: Packed) -> tuple[tuple[Tensor | None, ...], BlockLayout]:
    """A matrix as kernels take it. They read a group at a time, unless that is too little of a row to be quick."""
    is_short = packed.group * packed.bits < 8 * _LEAST_BLOCK_BYTES
    block = math.gcd(packed.inputs, _BLOCK_INPUTS) if is_short else packed.group
    zeros, zero = (packed.zeros, None) if isinstance(packed.zeros, Tensor) else (None, packed.zeros)
    tables = (packed.codes, packed.high_bits, packed.scales, zeros, packed.mins, packed.super_scales, packed.super_mins)
    sizes = (len(packed.codes), packed.inputs, packed.bits, zero, packed.group, packed.super_group, block)
    return (*tables, packed.row_scales), BlockLayout(packed.format, *sizes)


@triton.jit
def _from_e4m3(codes):
    """The fields are moved into float16's, whose exponent is biased by 8 more. Ampere has no such type."""
    halves = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.uint16)
    return halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _fields(words, COUNT: tl.constexpr, BITS: tl.constexpr):
    """[rows, words * COUNT]: the lowest fields of each word, in order.

    Shifting by a range would be shorter, but Triton would then give each field to a thread of its own.
    """
    for level in tl.static_range(3):
        if COUNT >> level > 1:
            words = tl.interleave(words, words >> (BITS * COUNT >> level + 1))
    return words & ((1 << BITS) - 1)


@triton.jit
def _permute_bytes(low, high, selectors):
    """PTX's `prmt`: each of the four lowest nibbles of a selector picks one of the eight bytes of `low` and `high`."""
    if _INTERPRETED:
        picks = (selectors[:, :, None] >> (tl.arange(0, 4) * 4)[None, None, :]) & 15
        picked = (tl.where(picks < 4, low[:, :, None], high[:, :, None]) >> (picks % 4 * 8)) & 255
        result = tl.sum(picked << (tl.arange(0, 4) * 8)[None, None, :], 2)
    else:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], dtype=tl.int32, is_pure=True, pack=1
        )
    return result


@triton.constexpr_function
def _level_word(index):
    return int.from_bytes(bytes(level + 128 for level in IQ4_LEVELS[4 * index :][:4]), "little", signed=True)


@triton.jit
def _levels(words):
    """Looks up the four lowest codes of each word at once. Each gives a byte, which is its level plus 128."""
    blank, within = tl.zeros_like(words), words & 0x7777
    lower = _permute_bytes(blank + _level_word(0), blank + _level_word(1), within)
    upper = _permute_bytes(blank + _level_word(2), blank + _level_word(3), within)
    return _permute_bytes(lower, upper, ((words >> 1) & 0x4444) | 0x3210)


@triton.jit
def _load_codes(codes, high_bits, rows, live, block, LAYOUT: tl.constexpr):
    """[rows, groups, a group's inputs] in int32."""
    BITS: tl.constexpr = 8 if LAYOUT.bits == 8 else 4
    WORDS: tl.constexpr = LAYOUT.block * BITS // 32
    columns = (block * WORDS + tl.arange(0, WORDS))[None, :]
    words = tl.load(codes + rows[:, None] * (LAYOUT.inputs * BITS // 32) + columns, live[:, None], 0)
    # This changes no value. It keeps Triton from unpacking each word again in every warp that multiplies by it.
    words = tl.where(columns >= 0, words, 0)
    if LAYOUT.format == "iq4_nl" or LAYOUT.format == "iq4_xs":
        spread = _fields(tl.interleave(_levels(words), _levels(words >> 16)), 4, 8)
    else:
        spread = _fields(words, 32 // BITS, BITS)
    if high_bits is not None:
        # A word's high bits are one or two bytes, so the thread that has the word can load them by the same index.
        HIGH: tl.constexpr = LAYOUT.bits - 4
        starts = high_bits + rows[:, None] * ((LAYOUT.inputs * HIGH + 31) // 32)
        high = tl.load(starts.to(tl.pointer_type(tl.int8 if HIGH == 1 else tl.int16)) + columns, live[:, None], 0)
        spread |= _fields(high.to(tl.int32), 8, HIGH) << 4
    return spread.reshape(rows.shape[0], LAYOUT.block // LAYOUT.group, LAYOUT.group)


@triton.jit
def _load_groups(table, supers, rows, live, block, LAYOUT: tl.constexpr):
    """[rows, groups] of a table of [groups, outputs]: as stored, or in float32 if they are multiples of `supers`."""
    COUNT: tl.constexpr = LAYOUT.block // LAYOUT.group
    groups = (block * COUNT + tl.arange(0, COUNT)).to(tl.int64)[None, :]
    found = tl.load(table + groups * LAYOUT.outputs + rows[:, None], live[:, None], 0)
    if supers is not None:
        if LAYOUT.super_group >= LAYOUT.block:
            owners = tl.cast(block // (LAYOUT.super_group // LAYOUT.block), tl.int64)
        else:
            owners = groups // (LAYOUT.super_group // LAYOUT.group)
        factors = tl.load(supers + owners * LAYOUT.outputs + rows[:, None], live[:, None], 0.0)
        found = found.to(tl.float32) * factors.to(tl.float32)
    return found


@triton.jit
def load_block(
    codes, high_bits, scales, zeros, mins, super_scales, super_mins, rows, live, block, LAYOUT: tl.constexpr
):
    """[rows, block] of weights in float32, and each row's scale. Rows that are not live have weights of zero.

    A block that is one group comes unscaled, and is then exact in the 16-bit types too. Others come scaled, and their
    rows' scales are 1. So do 4-bit floats, which stay exact when they are scaled.
    """
    spread = _load_codes(codes, high_bits, rows, live, block, LAYOUT)
    factors = _load_groups(scales, super_scales, rows, live, block, LAYOUT)
    IS_FP4: tl.constexpr = LAYOUT.format == "mxfp4" or LAYOUT.format == "nvfp4"
    if IS_FP4:
        stored = factors.to(tl.int32)
        factors = _from_e4m3(stored) if LAYOUT.format == "nvfp4" else (stored << 23).to(tl.float32, bitcast=True)
        # e2m1 is moved into float16's fields too, whose exponent is biased by 14 more.
        halves = (((spread & 8) << 12) | ((spread & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True)
        weights, factors = halves.to(tl.float32), factors * 16384.0
    elif LAYOUT.format == "fp8":
        weights = _from_e4m3(spread)
    else:  # a small integer in the mantissa of 2 ** 23, which is quicker than converting it
        weights = (spread | 0x4B000000).to(tl.float32, bitcast=True)
        if zeros is None:
            weights -= 8388608.0 + (128 if LAYOUT.zero is None else LAYOUT.zero)
        else:
            weights -= (_load_groups(zeros, None, rows, live, block, LAYOUT).to(tl.float32) + 8388608.0)[:, :, None]
    if LAYOUT.block == LAYOUT.group and mins is None and not IS_FP4:
        scale = factors.to(tl.float32).reshape(rows.shape[0])
    else:
        # Scaling each product, by what is not a constant, makes the caller's loop wait for it. Left in flight, its
        # registers would be overwritten by the next block's (see wgmma.py).
        weights, scale = weights * factors.to(tl.float32)[:, :, None], live.to(tl.float32)
        if mins is not None:
            weights -= _load_groups(mins, super_mins, rows, live, block, LAYOUT).to(tl.float32)[:, :, None]
    return weights.reshape(rows.shape[0], LAYOUT.block), scale
