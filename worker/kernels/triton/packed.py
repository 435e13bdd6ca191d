"""Matmuls and embeddings with quantised weights. They read the codes in place, whatever the size of the step."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from octavo.protocol.config.tuning import Shape
from octavo.worker.kernels.interface import Packed
from octavo.worker.kernels.triton.dequantize import kernel_arguments, load_block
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


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x, codes, high_bits, scales, zeros, mins, super_scales, super_mins, row_scales, bias, out, tokens,
    LAYOUT: tl.constexpr, TOKEN_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr,
):  # fmt: skip
    """Computes one tile of the matmul. With several splits, `out` is [splits, tokens, outputs] in float32."""
    OUTPUTS: tl.constexpr = LAYOUT.outputs
    BLOCKS: tl.constexpr = LAYOUT.inputs // LAYOUT.block
    ids = (tl.program_id(0) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)
    rows = (tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)).to(tl.int64)
    split, share = tl.program_id(2), tl.cdiv(BLOCKS, tl.num_programs(2))
    live, present = rows < OUTPUTS, ids < tokens
    # The weights are the left operand, which tensor cores take straight from registers.
    product = tl.zeros([OUTPUT_BLOCK, TOKEN_BLOCK], tl.float32)
    for block in range(split * share, tl.minimum((split + 1) * share, BLOCKS)):
        starts = x + (ids * BLOCKS + block) * LAYOUT.block
        inputs = tl.load(starts[None, :] + tl.arange(0, LAYOUT.block)[:, None], present[None, :], 0.0)
        weights, scale = load_block(
            codes, high_bits, scales, zeros, mins, super_scales, super_mins, rows, live, block, LAYOUT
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


@triton.jit(do_not_specialize=["count", "first_id"])
def _unpack(
    codes, high_bits, scales, zeros, mins, super_scales, super_mins, row_scales, ids, out, count, first_id,
    LAYOUT: tl.constexpr, ROW_BLOCK: tl.constexpr,
):  # fmt: skip
    """Dequantises the first `count` rows, or those of that many `ids`. An id that has no row here gives zeros."""
    block, places = tl.program_id(0), (tl.program_id(1) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)).to(tl.int64)
    rows = places if ids is None else tl.load(ids + places, places < count, -1).to(tl.int64) - first_id
    live = (rows >= 0) & (rows < LAYOUT.outputs)
    weights, scale = load_block(
        codes, high_bits, scales, zeros, mins, super_scales, super_mins, rows, live, block, LAYOUT
    )
    if row_scales is not None:
        scale *= tl.load(row_scales + rows, live, 0.0)
    starts = out + places * LAYOUT.inputs + block * LAYOUT.block
    tl.store(starts[:, None] + tl.arange(0, LAYOUT.block)[None, :], weights * scale[:, None], (places < count)[:, None])


def embed(table: Packed, ids: Tensor, dtype: torch.dtype, first_id: int | None) -> Tensor:
    (tables, layout), out = kernel_arguments(table), ids.new_empty((len(ids), table.inputs), dtype=dtype)
    grid = (layout.inputs // layout.block, ceil_div(len(ids), 16))
    _unpack[grid](*tables, ids.contiguous(), out, len(ids), first_id or 0, LAYOUT=layout, ROW_BLOCK=16)
    return out


def multiply(x: Tensor, packed: Packed, bias: Tensor | None, tiles: TunedTiles = UNTUNED) -> Tensor:
    outputs, (tokens, inputs), (tables, layout) = len(packed.codes), x.shape, kernel_arguments(packed)
    blocks = inputs // layout.block
    tuned = tiles.find(Shape("packed", packed.format, outputs, inputs, (packed.group,)), tokens)
    if tuned == ():  # unpacking the layer for cuBLAS was measured to be quicker
        weights = x.new_empty(outputs, inputs)
        _unpack[(blocks, ceil_div(outputs, 64))](*tables, None, weights, outputs, 0, LAYOUT=layout, ROW_BLOCK=64)
        return functional.linear(x, weights, bias)
    tile = PackedTile._make(tuned) if tuned else default_tile(tokens, x.element_size())
    grid = (ceil_div(tokens, tile.tokens), ceil_div(outputs, tile.rows))
    splits = max(min(tile.splits or _WANTED_PROGRAMS // (grid[0] * grid[1]), _MOST_SPLITS, blocks), 1)
    out = x.new_empty(tokens, outputs)
    partials = out if splits == 1 else x.new_empty((splits, tokens, outputs), dtype=torch.float32)
    _multiply[(*grid, splits)](
        x.contiguous(), *tables, bias, partials, tokens, LAYOUT=layout, TOKEN_BLOCK=tile.tokens,
        OUTPUT_BLOCK=tile.rows, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        _sum_splits[(ceil_div(out.numel(), 512),)](partials, out, out.numel(), splits, BLOCK=512)
    return out
