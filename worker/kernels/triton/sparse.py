"""Attention over the keys that an indexer selected. They differ by token, so a program takes heads of one token."""

import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels import cards
from octavo.worker.kernels.interface import Attend, AttentionParams
from octavo.worker.kernels.triton import lookup, wide_heads
from octavo.worker.kernels.triton.attention import merge_splits
from octavo.worker.kernels.triton.fp8 import to_read
from octavo.worker.kernels.triton.grids import ceil_div
from octavo.worker.kernels.triton.lookup import cache_rows, locate
from octavo.worker.kernels.triton.wide_heads import add_keys, finish, load_part

_FEWEST_SPLIT_KEYS = 128


@triton.jit(do_not_specialize=["width", "splits", *lookup.VARYING])
def _attend_selected(
    queries, rotated_queries, cache, selected, out, partials, log_sums, used_splits,
    width, splits, query_stride, rotated_stride, scale,
    slots, query_starts, lengths, rows, pages, pages_stride, forks, indirection, indirection_stride, PAGE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr,
    PAIR_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + PAIR_BLOCK - 1) // PAIR_BLOCK
    CACHED: tl.constexpr = DIM + ROPE if ROPE > 0 else 2 * KV_HEADS * DIM
    # A token's tiles run side by side, since they read the same keys.
    token, tile = tl.program_id(0).to(tl.int64) // (KV_HEADS * TILES), tl.program_id(0) % (KV_HEADS * TILES)
    kv_head, members, split = tile // TILES, tile % TILES * PAIR_BLOCK + tl.arange(0, PAIR_BLOCK), tl.program_id(1)
    heads, live = kv_head * GROUP + members, members < GROUP
    slot, seen = locate(token, slots, query_starts, lengths, rows)
    q = load_part(queries + token * query_stride + heads * DIM, live, DIM, DIM_BLOCK)
    rotated = q
    if ROPE > 0:
        rotated = load_part(rotated_queries + (token * HEADS + heads) * rotated_stride, live, ROPE, ROPE_BLOCK)
    end = tl.minimum(seen, width).to(tl.int32)
    # A finite floor, so that a block with no selected key adds zero and not NaN.
    top, total = tl.full([PAIR_BLOCK], -1e30, tl.float32), tl.zeros([PAIR_BLOCK], tl.float32)
    acc = tl.zeros([PAIR_BLOCK, DIM_BLOCK], tl.float32)
    for block in range(split * KEY_BLOCK, end, splits * KEY_BLOCK):
        places = block + tl.arange(0, KEY_BLOCK)
        positions = tl.load(selected + token * width + places, places < end, -1)
        held = cache_rows(
            slot, tl.maximum(positions, 0), pages, pages_stride, forks, indirection, indirection_stride, PAGE
        )
        sources, visible = cache + held * CACHED + kv_head * DIM, (positions >= 0)[None, :]
        top, total, acc = add_keys(q, rotated, top, total, acc, sources, visible, scale, DIM, ROPE, KV_HEADS * DIM)
    finish(out, partials, log_sums, token * HEADS + heads, live, top, total, acc, splits == 1, split, splits, DIM)
    tl.store(used_splits + token, splits)


def attend_selected(
    plan: Attend,
    queries: Tensor,
    cache: Tensor,
    params: AttentionParams,
    selected: Tensor,
    rotated_queries: Tensor | None = None,
) -> Tensor:
    """For MLA, `queries` are the absorbed ones, and the rotated ones come apart."""
    out, (tokens, width), kv_heads = queries.new_empty(queries.shape), selected.shape, cache.shape[2]
    tiles = wide_heads.tiling(out.device, out.shape[2], out.element_size(), params.heads // kv_heads)
    programs = tokens * kv_heads * ceil_div(params.heads // kv_heads, tiles.pairs)
    wanted = min(ceil_div(2 * cards.multiprocessors(out.device), programs), ceil_div(width, _FEWEST_SPLIT_KEYS))
    splits, used_splits = min(wanted, wide_heads.most_splits(out, tokens)), selected.new_empty(tokens)
    partials, log_sums = wide_heads.split_buffers(out, tokens, splits)
    _attend_selected[(programs, splits)](
        queries, rotated_queries, to_read(cache), selected, out, partials, log_sums, used_splits,
        width, splits, queries.stride(0), params.head_dim, params.scale,
        **lookup.row_arguments(plan), **lookup.page_arguments(plan, params.page_table),
        KV_HEADS=kv_heads, **wide_heads.launch_options(params, out.shape[2], tiles),
    )  # fmt: skip
    merge_splits(out, partials, log_sums, used_splits)
    return out
