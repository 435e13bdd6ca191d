"""Matmuls with quantised weights. They read the codes in place, whatever the size of the step."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from octavo.protocol.config.tuning import Shape
from octavo.worker.kernels.interface import FP4_GROUPS, Packed
from octavo.worker.kernels.triton.grids import ceil_div
from octavo.worker.kernels.tuned import UNTUNED, TunedTiles

# Too few output blocks leave the card idle, so the inputs are split as well, to make about this many programs.
_WANTED_PROGRAMS, _MOST_SPLITS = 512, 8


class PackedTile(NamedTuple):
    tokens: int
    rows: int
    warps: int
    stages: int
    # The split-K factor. 0 chooses as many splits as fill the card.
    splits: int = 0


def default_tile(tokens: int, element_bytes: int) -> PackedTile:
    """The tile for a layer that has not been tuned. Each fits the 99 KiB of shared memory of consumer cards."""
    if tokens > 256 and element_bytes == 2:  # a larger tile converts each weight fewer times
        return PackedTile(128, 128, 8, 2, splits=1)
    return PackedTile(16 if tokens <= 16 else 32 if tokens <= 32 else 64, 64, 4, 8 // element_bytes)


def kernel_arguments(packed: Packed) -> tuple[tuple[Tensor | None, ...], dict[str, Any]]:
    """A matrix as kernels take it. They read a group at a time, but 4-bit floats' groups are too short for that."""
    assert not isinstance(packed.zeros, int) and not packed.levels
    block = math.gcd(len(packed.scales) * packed.group, 128) if packed.format in FP4_GROUPS else packed.group
    sizes = {"FORMAT": packed.format, "GROUP": packed.group, "INPUT_BLOCK": block}
    return (packed.codes, packed.scales, packed.zeros, packed.row_scales), sizes


@triton.jit
def _from_e4m3(codes):
    """The fields are moved into float16's, whose exponent is biased by 8 more. Ampere has no such type."""
    halves = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.uint16)
    return halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def load_block(
    codes, scales, zeros, rows, live, block,
    ROWS: tl.constexpr, BLOCKS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """[rows, BLOCK] of weights in float32, and each row's scale. The weights are exact in the 16-bit types too.

    4-bit floats stay exact when they are scaled, so they come scaled, and their rows' scales are 1.
    """
    BITS: tl.constexpr = 8 if FORMAT == "int8" or FORMAT == "fp8" else 4
    PER_WORD: tl.constexpr = 32 // BITS
    WORDS: tl.constexpr = BLOCK // PER_WORD
    words = tl.load(codes + ((rows * BLOCKS + block) * WORDS)[:, None] + tl.arange(0, WORDS)[None, :], live[:, None], 0)
    spread = (words[:, :, None] >> (tl.arange(0, PER_WORD) * BITS)[None, None, :]) & ((1 << BITS) - 1)
    if BITS == 4 and zeros is None:
        groups = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
        stored = tl.load(scales + rows[:, None] + groups.to(tl.int64)[None, :] * ROWS, live[:, None], 0).to(tl.int32)
        factors = _from_e4m3(stored) if FORMAT == "nvfp4" else (stored << 23).to(tl.float32, bitcast=True)
        # e2m1 is moved into float16's fields too, whose exponent is biased by 14 more.
        halves = (((spread & 8) << 12) | ((spread & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True)
        weights = halves.to(tl.float32).reshape(rows.shape[0], BLOCK // GROUP, GROUP) * (factors * 16384.0)[:, :, None]
        scale = tl.full(rows.shape, 1.0, tl.float32)
    else:
        scale = tl.load(scales + block * ROWS + rows, live, 0.0).to(tl.float32)
        if zeros is None:
            weights = _from_e4m3(spread)
        else:  # a small integer in the mantissa of 2 ** 23, which is quicker than converting it
            zero = tl.load(zeros + block * ROWS + rows, live, 0).to(tl.float32) + 8388608.0
            weights = (spread | 0x4B000000).to(tl.float32, bitcast=True) - zero[:, None, None]
    return weights.reshape(rows.shape[0], BLOCK), scale


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x, codes, scales, zeros, row_scales, bias, out, tokens,
    OUTPUTS: tl.constexpr, BLOCKS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, INPUT_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr,
):  # fmt: skip
    """Computes one tile of the matmul. With several splits, `out` is [splits, tokens, outputs] in float32."""
    ids = (tl.program_id(0) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)
    rows = (tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)).to(tl.int64)
    split, share = tl.program_id(2), tl.cdiv(BLOCKS, tl.num_programs(2))
    live, present = rows < OUTPUTS, ids < tokens
    # The weights are the left operand, which tensor cores take straight from registers.
    product = tl.zeros([OUTPUT_BLOCK, TOKEN_BLOCK], tl.float32)
    for block in range(split * share, tl.minimum((split + 1) * share, BLOCKS)):
        starts = x + (ids * BLOCKS + block) * INPUT_BLOCK
        inputs = tl.load(starts[None, :] + tl.arange(0, INPUT_BLOCK)[:, None], present[None, :], 0.0)
        weights, scale = load_block(
            codes, scales, zeros, rows, live, block, OUTPUTS, BLOCKS, FORMAT, GROUP, INPUT_BLOCK
        )
        product += tl.dot(weights.to(inputs.dtype), inputs, input_precision="ieee") * scale[:, None]
    if row_scales is not None:
        product *= tl.load(row_scales + rows, live, 0.0)[:, None]
    if bias is not None:
        product += tl.load(bias + rows, live, 0.0).to(tl.float32)[:, None] * tl.where(split == 0, 1.0, 0.0)
    places = ((split * tokens + ids) * OUTPUTS)[None, :] + rows[:, None]
    tl.store(out + places, product, live[:, None] & present[None, :])


@triton.jit(do_not_specialize=["size", "splits"])
def _sum_splits(partials, out, size, splits, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        total += tl.load(partials + split * size + places, places < size, 0.0)
    tl.store(out + places, total, places < size)


@triton.jit
def _unpack(
    codes, scales, zeros, row_scales, out,
    OUTPUTS: tl.constexpr, BLOCKS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, INPUT_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
):  # fmt: skip
    block, rows = tl.program_id(0), (tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)).to(tl.int64)
    live = rows < OUTPUTS
    weights, scale = load_block(codes, scales, zeros, rows, live, block, OUTPUTS, BLOCKS, FORMAT, GROUP, INPUT_BLOCK)
    if row_scales is not None:
        scale *= tl.load(row_scales + rows, live, 0.0)
    starts = out + (rows * BLOCKS + block) * INPUT_BLOCK
    tl.store(starts[:, None] + tl.arange(0, INPUT_BLOCK)[None, :], weights * scale[:, None], live[:, None])


def multiply(x: Tensor, packed: Packed, bias: Tensor | None, tiles: TunedTiles = UNTUNED) -> Tensor:
    outputs, (tokens, inputs), (tables, layout) = len(packed.codes), x.shape, kernel_arguments(packed)
    layout |= {"OUTPUTS": outputs, "BLOCKS": (blocks := inputs // layout["INPUT_BLOCK"])}
    tuned = tiles.find(Shape("packed", packed.format, outputs, inputs, (packed.group,)), tokens)
    if tuned == ():  # unpacking the layer for cuBLAS was measured to be quicker
        weights = x.new_empty(outputs, inputs)
        _unpack[(blocks, ceil_div(outputs, 64))](*tables, weights, **layout, OUTPUT_BLOCK=64)
        return functional.linear(x, weights, bias)
    tile = PackedTile._make(tuned) if tuned else default_tile(tokens, x.element_size())
    grid = (ceil_div(tokens, tile.tokens), ceil_div(outputs, tile.rows))
    splits = max(min(tile.splits or _WANTED_PROGRAMS // (grid[0] * grid[1]), _MOST_SPLITS, blocks), 1)
    out = x.new_empty(tokens, outputs)
    partials = out if splits == 1 else x.new_empty((splits, tokens, outputs), dtype=torch.float32)
    _multiply[(*grid, splits)](
        x.contiguous(), *tables, bias, partials, tokens, **layout, TOKEN_BLOCK=tile.tokens, OUTPUT_BLOCK=tile.rows,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        _sum_splits[(ceil_div(out.numel(), 512),)](partials, out, out.numel(), splits, BLOCK=512)
    return out
