"""Sparse attention's indexer: one kernel scores each token's groups of keys, and another lists the best.

Both read the rows' true lengths on the device, so a graph pays for the keys that there are, and not for its bound.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels import cards
from octavo.worker.kernels.interface import MOST_SCORES, Attend, AttentionParams, KeyBudget
from octavo.worker.kernels.triton import lookup
from octavo.worker.kernels.triton.fp8 import to_read, widen
from octavo.worker.kernels.triton.grids import ceil_div, power_of_two
from octavo.worker.kernels.triton.lookup import cache_rows, locate

_RANKED_BLOCK = 4096
_VARYING = ["first_token", "wanted", "score_stride", *lookup.VARYING]


@triton.jit(do_not_specialize=_VARYING)
def _score_keys(
    queries, weights, cache, scores, first_token, wanted, score_stride, weight_stride,
    slots, query_starts, lengths, rows, pages, pages_stride, forks, indirection, indirection_stride, PAGE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, GROUP: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """Stores each score as an integer that sorts as it does. A token's programs take its blocks of keys in turn."""
    token = first_token + tl.program_id(0).to(tl.int64)
    slot, seen = locate(token, slots, query_starts, lengths, rows)
    groups = seen // GROUP
    if (groups > wanted) & (tl.program_id(1) * KEY_BLOCK < groups):
        heads, dims = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
        q = tl.load(queries + (token * HEADS + heads) * DIM + dims, (heads < HEADS) & (dims < DIM), 0.0)
        if weights is not None:
            by_head = tl.load(weights + token * weight_stride + heads, heads < HEADS, 0.0).to(tl.float32)
        for block in range(tl.program_id(1) * KEY_BLOCK, groups, tl.num_programs(1) * KEY_BLOCK):
            numbers = block + tl.arange(0, KEY_BLOCK)
            lasts = tl.minimum(numbers + 1, groups) * GROUP - 1
            held = cache_rows(slot, lasts, pages, pages_stride, forks, indirection, indirection_stride, PAGE)
            k = widen(tl.load(cache + held[:, None] * DIM + dims, dims < DIM, 0.0), q.dtype)
            dots = tl.maximum(tl.dot(q, tl.trans(k), input_precision="ieee"), 0.0)
            bits = tl.sum(dots if weights is None else dots * by_head, 0).to(tl.int32, bitcast=True)
            ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
            tl.store(scores + tl.program_id(0) * score_stride + numbers, ordered, numbers < groups)


@triton.jit
def _least_kept(scores, groups, wanted, BLOCK: tl.constexpr):
    """The `wanted`-th highest score, found a byte at a time, and how many of the scores that equal it are kept."""
    digits, least = tl.arange(0, 256), tl.zeros([], tl.int32)
    for shift in tl.static_range(24, -8, -8):
        counts = tl.zeros([256], tl.int32)
        for block in range(0, groups, BLOCK):
            numbers = block + tl.arange(0, BLOCK)
            values, counted = tl.load(scores + numbers, numbers < groups, 0), numbers < groups
            if shift == 24:  # this byte has the sign
                own = (values >> 24) + 128
            else:
                own, counted = (values >> shift) & 255, counted & (values >> (shift + 8) == least)
            # Those that are left out count as the lowest digit, whose own count decides nothing.
            counts += tl.histogram(tl.where(counted, own, 0), 256)
        above = tl.sum(counts, 0) - tl.cumsum(counts, 0)
        digit = tl.min(tl.where(above < wanted, digits, 255), 0)
        wanted -= tl.sum(tl.where(digits == digit, above, 0), 0)
        least = digit - 128 if shift == 24 else least * 256 + digit
    return least, wanted


@triton.jit(do_not_specialize=[*_VARYING[:3], "rows"])
def _list_best(
    scores, selected, first_token, wanted, score_stride, slots, query_starts, lengths, rows,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, width = first_token + tl.program_id(0).to(tl.int64), (wanted + 1) * GROUP - 1
    _, seen = locate(token, slots, query_starts, lengths, rows)
    groups, selected, scores = seen // GROUP, selected + token * width, scores + tl.program_id(0) * score_stride
    if groups > wanted:
        least, ties = _least_kept(scores, groups, wanted, BLOCK)
        listed = tl.zeros([], tl.int32)
        for block in range(0, groups, BLOCK):
            numbers = block + tl.arange(0, BLOCK)
            values = tl.load(scores + numbers, numbers < groups, 0)
            tied = ((values == least) & (numbers < groups)).to(tl.int32)
            kept = ((values > least) & (numbers < groups)) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))
            places = (listed + tl.cumsum(kept.to(tl.int32), 0) - 1) * GROUP
            for member in tl.static_range(GROUP):
                tl.store(selected + places + member, numbers * GROUP + member, kept)
            listed, ties = listed + tl.sum(kept.to(tl.int32), 0), ties - tl.sum(tied, 0)
    # What remains is the unfinished group, or else every key of a token that is within the budget.
    first, skipped = tl.where(groups > wanted, wanted * GROUP, 0), tl.maximum(groups - wanted, 0) * GROUP
    for block in range(first, width, BLOCK):
        rest = block + tl.arange(0, BLOCK)
        tl.store(selected + rest, tl.where(rest + skipped < seen, rest + skipped, -1), rest < width)


def select_keys(
    plan: Attend, queries: Tensor, weights: Tensor | None, cache: Tensor, params: AttentionParams, budget: KeyBudget
) -> Tensor | None:
    if (longest := int(lookup.sequences_of(plan)[0].length_bounds.max())) <= budget.width:
        return None
    groups, wanted, dims = (
        longest // budget.group,
        budget.tokens // budget.group,
        max(power_of_two(params.head_dim), 16),
    )
    piece = min(max(MOST_SCORES // groups, 1), len(queries))
    scores = queries.new_empty((piece, groups), dtype=torch.int32)
    selected = scores.new_empty((len(queries), budget.width))
    key_block, rows = min(16384 // (dims * queries.element_size()), 64), lookup.row_arguments(plan)
    for first in range(0, len(queries), piece):
        tokens = min(piece, len(queries) - first)
        # Even a full batch has several programs for each token, since one long row may hold most of its keys.
        shares = max(ceil_div(4 * cards.multiprocessors(cache.device), tokens), ceil_div(groups, 8192))
        _score_keys[(tokens, min(shares, ceil_div(groups, 4 * key_block)))](
            queries.contiguous(), weights, to_read(cache), scores, first, wanted, groups,
            0 if weights is None else weights.stride(0), **rows, **lookup.page_arguments(plan, params.page_table),
            HEADS=params.heads, DIM=params.head_dim, GROUP=budget.group,
            HEAD_BLOCK=max(power_of_two(params.heads), 16), DIM_BLOCK=dims, KEY_BLOCK=max(key_block, 16),
        )  # fmt: skip
        _list_best[(tokens,)](
            scores, selected, first, wanted, groups, **rows, GROUP=budget.group, BLOCK=_RANKED_BLOCK, num_warps=16
        )
    return selected
