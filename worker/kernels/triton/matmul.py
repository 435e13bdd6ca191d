"""A linear layer with its activation and residual, on the tensor cores.

Where a layer has too few tiles to fill the card, it uses split-K. The last split to finish adds them all up, in a
fixed order, so the result does not depend on which that was.
"""

import triton
import triton.language as tl

from octavo.worker.kernels.triton import nibbles
from octavo.worker.kernels.triton.epilogue import finish, matrix_rows
from octavo.worker.kernels.triton.fp8 import widen
from octavo.worker.kernels.triton.overlap import await_inputs, prefetch, release_next


@triton.jit
def _sum_floats(
    sums, row_starts, token_starts, matrix_map, x_map, row_scales, gain, eps, first, span, inputs,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr,
):  # fmt: skip
    ROW_BLOCK: tl.constexpr = sums.shape[0]
    squares = tl.zeros([sums.shape[1], BLOCK], tl.float32)
    for done in range(0, span, BLOCK):
        block = first + done
        offsets = block + tl.arange(0, BLOCK)[None, :]
        if matrix_map is not None:
            weights = matrix_map.load([0, tl.program_id(2) * (ROW_BLOCK // PARTS), block]).reshape(ROW_BLOCK, BLOCK)
            x = x_map.load([tl.program_id(0) * sums.shape[1], block])
        elif EVEN:
            weights, x = tl.load(row_starts + offsets), tl.load(token_starts + offsets)
        else:
            weights = tl.load(row_starts + offsets, offsets < inputs, 0.0)
            x = tl.load(token_starts + offsets, offsets < inputs, 0.0)
        if gain is not None:
            values = x.to(tl.float32)
            squares += values * values
            x = (values * tl.load(gain + offsets, offsets < inputs, 0.0).to(tl.float32)).to(x.dtype)
        if weights.dtype == x.dtype:
            sums = tl.dot(weights, tl.trans(x), sums)
        else:
            # Widened weights go to the tensor cores from registers. Scaling each product here makes the loop wait for
            # it. Left in flight, its registers would be overwritten by the next block's (see wgmma.py).
            sums += tl.dot(widen(weights, x.dtype), tl.trans(x)) * row_scales[:, None]
    if gain is not None:
        sums *= tl.rsqrt(tl.sum(squares, 1) / inputs + eps)[None, :]
    return sums


@triton.jit
def _sum_nibbles(sums, row_starts, token_starts, groups, first, span, rows, GROUP: tl.constexpr):
    QUARTER: tl.constexpr = min(nibbles.RUN // 4, GROUP)
    offsets = tl.arange(0, QUARTER)[None, :]
    for done in range(0, span, nibbles.RUN):
        block = first + done
        for part in tl.static_range(nibbles.RUN // QUARTER):
            if part % 4 == 0:
                words = tl.load(row_starts + tl.multiple_of(block // 4, QUARTER) + part // 4 * QUARTER + offsets)
            if part * QUARTER % GROUP == 0:
                group = tl.load(groups + (block // GROUP + part * QUARTER // GROUP) * rows)
            x = tl.load(token_starts + block + part * QUARTER + offsets)
            sums = tl.dot(nibbles.quarter(words, group, part % 4, x.dtype), tl.trans(x), sums)
    return sums


@triton.jit
def _add_splits(product, partials, arrivals, live, MOST_SPLITS: tl.constexpr):
    """Returns whether this split was the last, and if so the sum of all."""
    TOKENS: tl.constexpr = product.shape[0]
    ROWS: tl.constexpr = product.shape[1]
    number, splits = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(1)
    places = partials + (number * splits * TOKENS + tl.arange(0, TOKENS)[:, None]) * ROWS + tl.arange(0, ROWS)[None, :]
    tl.store(places + tl.program_id(1) * TOKENS * ROWS, product, live)
    tl.debug_barrier()  # every thread has written before one of them says so
    is_last = tl.atomic_add(arrivals + number, 1, sem="acq_rel") == splits - 1
    if is_last:
        tl.store(arrivals + number, 0)
        product = tl.zeros([TOKENS, ROWS], tl.float32)
        for split in tl.static_range(MOST_SPLITS):
            product += tl.load(
                places + split * TOKENS * ROWS, tl.where(live, split, splits) < splits, 0.0, cache_modifier=".cg"
            )
    return is_last, product


@triton.jit(do_not_specialize=["tokens", "adds", "ahead_bytes", "late"])
def multiply_tiles(
    x, token_scales, matrix, scales, groups, bias, gain, out, matrix_map, x_map, partials, arrivals,
    eps, tokens, inputs, width, adds, ahead_bytes, late,
    KIND: tl.constexpr, PARTS: tl.constexpr, TOKEN_BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr, GROUP: tl.constexpr, EVEN: tl.constexpr, MOST_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes one tile of the layer. The grid is (tiles of tokens, splits, tiles of rows)."""
    tile, span = tl.program_id(2), inputs // tl.num_programs(1)
    first = tl.multiple_of(tl.program_id(1) * span, INPUT_BLOCK)
    stride = inputs if groups is None else tl.multiple_of(inputs // 4, 16)
    if OVERLAP:  # noqa: SIM102, since only this test is made while compiling
        if ahead_bytes > 0:  # they are on their way while the last kernel finishes
            threads, piece = tl.arange(0, 128), ahead_bytes // (128 // ROW_BLOCK)
            own = matrix_rows(tile, threads % ROW_BLOCK, width, ROW_BLOCK, PARTS).to(tl.int64)
            starts = matrix + own * stride + (first if groups is None else first // 4)
            prefetch(starts.to(tl.pointer_type(tl.int8)) + threads // ROW_BLOCK * piece, piece)
    rows = matrix_rows(tile, tl.arange(0, ROW_BLOCK), width, ROW_BLOCK, PARTS)
    ids = (tl.program_id(0) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)
    row_starts = matrix + rows.to(tl.int64)[:, None] * stride
    token_starts = x + tl.minimum(ids, tokens - 1)[:, None] * inputs
    await_inputs(OVERLAP, late != 0)

    sums = tl.zeros([ROW_BLOCK, TOKEN_BLOCK], tl.float32)
    WIDENS: tl.constexpr = groups is None and matrix.dtype != x.dtype
    if groups is None:
        row_scales = tl.load(scales + rows) if WIDENS else None
        sums = _sum_floats(
            sums, row_starts, token_starts, matrix_map, x_map, row_scales, gain, eps, first, span, inputs,
            PARTS, INPUT_BLOCK, EVEN,
        )  # fmt: skip
    else:
        sums = _sum_nibbles(sums, row_starts, token_starts, groups + rows, first, span, PARTS * width, GROUP)
    release_next(OVERLAP, late != 0)
    is_last, product = True, tl.trans(sums)
    if tl.num_programs(1) > 1:
        is_last, product = _add_splits(product, partials, arrivals, (ids < tokens)[:, None], MOST_SPLITS)
    if is_last:
        if token_scales is not None:
            product *= tl.load(token_scales + ids, ids < tokens, 0.0)[:, None]
        finish(product, None if WIDENS else scales, bias, out, tile, ids, tokens, width, adds != 0, KIND, PARTS)
