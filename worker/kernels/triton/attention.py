"""Paged attention, read in place: one kernel for decode and prefill, and for every kind of attention.

A program takes one KV head of one entry of the work list: a tile of a row's (query, head in the group) pairs, so that
keys are read once for the whole group. A long row may also be split along its keys, and a second kernel then merges.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels import cards
from octavo.worker.kernels.interface import AttentionParams, PageTables, Rows
from octavo.worker.kernels.triton import work_list
from octavo.worker.kernels.triton.fp8 import to_read, widen
from octavo.worker.kernels.triton.grids import ceil_div, power_of_two
from octavo.worker.kernels.triton.overlap import await_inputs, overlapping
from octavo.worker.kernels.triton.work_list import Work, list_work

MOST_SPLITS = 32
# Partial results are kept for this many splits of all the tokens together.
_MOST_TOKEN_SPLITS = 4096
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _attend_keys(
    q, top, total, acc, cache, pages, pages_stride, indirection, bias, positions, ahead, begin, end, scale,
    KV_STRIDE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr, SOFTCAP: tl.constexpr, REACH: tl.constexpr, KEY_BLOCK: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds a range of keys to the online softmax, whose running maximum is `top` and running sum is `total`.

    Without MASKED, every block is whole and visible to every query. With an `indirection`, `pages` is the table of all
    slots, and not the row of one. A causal query sees `ahead` keys past its own.
    """
    dims = tl.arange(0, q.shape[1])[None, :]
    for block in range(begin, end, KEY_BLOCK):
        keys = block + tl.arange(0, KEY_BLOCK)
        held = tl.minimum(keys, end - 1) if MASKED else keys  # what lies past the end may be NaN
        if indirection is not None:
            page = tl.load(pages + tl.load(indirection + held).to(tl.int64) * pages_stride + held // PAGE)
        else:
            page = tl.load(pages + held // PAGE)
        source = cache + ((page.to(tl.int64) * PAGE + held % PAGE) * KV_STRIDE)[:, None] + dims
        k, v = tl.load(source, dims < DIM, 0.0), tl.load(source + KV_STRIDE // 2, dims < DIM, 0.0)
        scores, factor = tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision="ieee"), scale * _LOG2_E
        distances = keys[None, :] - positions[:, None]
        if SOFTCAP > 0 or bias is not None:
            scores, factor = scores * scale, _LOG2_E
        if SOFTCAP > 0:  # tanh z is 2 sigmoid 2z - 1
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        if bias is not None:
            scores += tl.load(bias[:, None] + tl.minimum(tl.maximum(distances, -REACH), REACH))
        if MASKED:
            seen = (keys < end)[None, :]
            if CAUSAL:
                seen = seen & (distances <= ahead)
            if CHUNKED:
                seen = seen & (keys[None, :] >= (positions - positions % WINDOW)[:, None])
            elif WINDOW > 0:
                seen = seen & (distances > -WINDOW)
                if not CAUSAL:
                    seen = seen & (distances < WINDOW)
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        weights, decay = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(q.dtype), widen(v, q.dtype), acc * decay[:, None], input_precision="ieee")
        top = new_top
    return top, total, acc


@triton.jit(do_not_specialize=["splits", "pages_stride", "indirection_stride"])
def _attend(
    queries, cache, out, partials, log_sums, listed, pages, forks, indirection, bias, sinks, lookaheads,
    splits, query_stride, pages_stride, indirection_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, REACH: tl.constexpr, DECODING: tl.constexpr,
    PAIR_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
    CHUNKED: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    KV_STRIDE: tl.constexpr = 2 * KV_HEADS * DIM
    # The KV heads of one row run side by side, since they read the same pages.
    kv_head, entry = tl.program_id(0) % KV_HEADS, listed + tl.program_id(0) // KV_HEADS * work_list.ENTRY_INTS
    slot, start = tl.load(entry + work_list.SLOT).to(tl.int64), tl.load(entry + work_list.FIRST_TOKEN)
    count, length = tl.load(entry + work_list.QUERIES), tl.load(entry + work_list.LENGTH)
    first_pair, split = tl.load(entry + work_list.FIRST_PAIR), tl.load(entry + work_list.SPLIT)
    split_keys = tl.load(entry + work_list.SPLIT_KEYS)
    if (count == 0) & (tl.program_id(0) > 0):
        return
    fork = length if forks is None else tl.load(forks + slot)
    await_inputs(OVERLAP)

    pairs = first_pair + tl.arange(0, PAIR_BLOCK)
    live = pairs < count * GROUP
    heads, tokens = kv_head * GROUP + pairs % GROUP, (start + pairs // GROUP).to(tl.int64)
    positions, first_position = length - count + pairs // GROUP, length - count + first_pair // GROUP
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    q = tl.load(queries + (tokens * query_stride + heads * DIM)[:, None] + dims, live[:, None] & (dims < DIM), 0.0)

    begin, end = split * split_keys, tl.minimum((split + 1) * split_keys, length)
    ahead = 0
    if lookaheads is not None:
        ahead = tl.load(lookaheads + tokens, live, 0)[:, None]
        end = tl.minimum(end, tl.max(positions[:, None] + ahead) + 1)
    elif CAUSAL:
        end = tl.minimum(end, length - count + (first_pair + PAIR_BLOCK - 1) // GROUP + 1)
    elif WINDOW > 0:
        end = tl.minimum(end, length - count + (first_pair + PAIR_BLOCK - 1) // GROUP + WINDOW)
    if CHUNKED:
        begin = tl.maximum(begin, first_position - first_position % WINDOW)
    elif WINDOW > 0:
        begin = tl.maximum(begin, first_position - WINDOW + 1)
    # A finite floor, so that a block in which a query sees nothing adds zero and not NaN.
    top = tl.full([PAIR_BLOCK], -1e30, tl.float32)
    total = tl.zeros([PAIR_BLOCK], tl.float32)
    if sinks is not None:  # it counts once, in the first split
        top = tl.where(split == 0, tl.load(sinks + heads) * _LOG2_E, top)
        total += tl.where(split == 0, 1.0, 0.0)
    acc = tl.zeros([PAIR_BLOCK, DIM_BLOCK], tl.float32)
    cache, own_pages, own_end = cache + kv_head * DIM, pages + slot * pages_stride, tl.minimum(end, fork)
    if bias is not None:
        bias += heads * (2 * REACH + 1) + REACH
    if not DECODING and WINDOW == 0:  # decoding is bound by reading, so masks cost it less than another loop would
        clear = tl.minimum(own_end, first_position + 1 if CAUSAL else end)
        clear = tl.maximum(clear // KEY_BLOCK * KEY_BLOCK, begin)
        top, total, acc = _attend_keys(
            q, top, total, acc, cache, own_pages, 0, None, bias, positions, ahead, begin, clear, scale,
            KV_STRIDE, DIM, PAGE, CAUSAL, WINDOW, CHUNKED, SOFTCAP, REACH, KEY_BLOCK, False,
        )  # fmt: skip
        begin = clear
    top, total, acc = _attend_keys(
        q, top, total, acc, cache, own_pages, 0, None, bias, positions, ahead, begin, own_end, scale,
        KV_STRIDE, DIM, PAGE, CAUSAL, WINDOW, CHUNKED, SOFTCAP, REACH, KEY_BLOCK, True,
    )  # fmt: skip
    if indirection is not None:  # only beams have keys past `fork`, so other rows skip the extra lookup
        top, total, acc = _attend_keys(
            q, top, total, acc, cache, pages, pages_stride, indirection + slot * indirection_stride, bias, positions,
            ahead, tl.maximum(begin, own_end), end, scale,
            KV_STRIDE, DIM, PAGE, CAUSAL, WINDOW, CHUNKED, SOFTCAP, REACH, KEY_BLOCK, True,
        )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    acc *= (1 / total)[:, None]
    places, writable = tokens * HEADS + heads, live[:, None] & (dims < DIM)
    if split_keys >= length:
        tl.store(out + places[:, None] * DIM + dims, acc, writable)
    else:
        tl.store(partials + (places * splits + split)[:, None] * DIM + dims, acc, writable)
        tl.store(log_sums + places * splits + split, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out, partials, log_sums, used_splits, splits,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    place, parts, dims = tl.program_id(0), tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    used = tl.load(used_splits + place // HEADS)
    if (used <= 1) & (place > 0):
        return
    await_inputs(OVERLAP)
    if used > 1:
        logs = tl.load(log_sums + place * splits + parts, parts < used, -float("inf"))
        readable = (parts < used)[:, None] & (dims < DIM)[None, :]
        values = tl.load(partials + (place * splits + parts)[:, None] * DIM + dims[None, :], readable, 0.0)
        weights = tl.exp2(logs - tl.max(logs, 0))
        tl.store(out + place * DIM + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), dims < DIM)


def merge_splits(out: Tensor, partials: Tensor, log_sums: Tensor, used_splits: Tensor, overlap: bool = False) -> None:
    """Fills `out` for the tokens whose keys were split."""
    tokens, heads, splits, dim = partials.shape
    if splits > 1:
        _merge[(tokens * heads,)](
            out, partials, log_sums, used_splits, splits,
            HEADS=heads, DIM=dim, DIM_BLOCK=max(power_of_two(dim), 16), SPLIT_BLOCK=MOST_SPLITS,
            num_warps=2, **overlapping(overlap),
        )  # fmt: skip


class _Tiling(NamedTuple):
    pairs: int
    keys: int
    warps: int
    # Pipeline stages. The page lookup takes two, so it takes five to load one block while computing another.
    stages: int
    # How many pieces of work to aim at for each SM.
    shares: int


@functools.cache
def _tiling(device: torch.device, dims: int, element_bytes: int, cached_bytes: int, decoding: bool) -> _Tiling:
    # Wide heads take smaller tiles, to fit the 99 KiB of shared memory that consumer cards have.
    wide = dims * element_bytes > 256
    if dims > 256:  # even the smallest tiles then leave room for few stages
        return _Tiling(16, 16, 8, 3 if element_bytes == 2 else 1, 8 if decoding else 2)
    if decoding:
        return _Tiling(16, (16 if wide else 32) * (2 if cached_bytes == 1 else 1), 4, 5, 8)
    return _Tiling(32, 16, 4, 3, 2) if wide else _Tiling(64, 64, 4, 3, 2)


class PagedAttention:
    """A step's attention. It works for any rows within the given bounds, so a graph can capture it."""

    def __init__(self, rows: Rows, keys: PageTables, overlap: bool = False) -> None:
        self.rows, self.keys, self._overlap = rows, keys, overlap
        self.decode_tokens = int(rows.counts[: rows.decode_rows].sum())
        # A list serves every layer that has the same heads.
        self.work_lists: dict[tuple[object, ...], Work] = {}

    def __call__(self, queries: Tensor, cache: Tensor, params: AttentionParams) -> Tensor:
        out = queries.new_empty(queries.shape)
        self.decode(queries, cache, params, out)
        if prefilling := range(self.rows.decode_rows, len(self.rows.counts)):
            self._launch(queries, cache, params, out, prefilling, len(queries))
        return out

    def decode(self, queries: Tensor, cache: Tensor, params: AttentionParams, out: Tensor) -> None:
        """Fills the part of `out` that belongs to the decoding rows."""
        if decoding := range(self.rows.decode_rows):
            self._launch(queries, cache, params, out, decoding, min(self.decode_tokens, len(queries)))

    def _launch(
        self, queries: Tensor, cache: Tensor, params: AttentionParams, out: Tensor, span: range, tokens: int
    ) -> None:
        """Runs attention for the rows in `span`, whose queries are among the first `tokens`."""
        keys, decoding, dims = self.keys, span.start < self.rows.decode_rows, max(power_of_two(params.head_dim), 16)
        tiling = _tiling(out.device, dims, queries.element_size(), cache.element_size(), decoding)
        if (key := (decoding, params.heads, params.kv_heads, tiling)) not in self.work_lists:
            shares = ceil_div(tiling.shares * cards.multiprocessors(out.device), params.kv_heads)
            splits, group = min(max(_MOST_TOKEN_SPLITS // tokens, 1), MOST_SPLITS), params.heads // params.kv_heads
            sizes = (tokens, shares, splits, group, tiling.pairs, tiling.keys)
            self.work_lists[key] = list_work(self.rows, keys, span, *sizes)
        work = self.work_lists[key]
        shape = (tokens if work.splits > 1 else 1, params.heads, work.splits, params.head_dim)
        partials, log_sums = (out.new_empty(one, dtype=torch.float32) for one in (shape, shape[:3]))
        pages = keys.pages[params.page_table]
        forks, indirection = (keys.indirection.starts, keys.indirection.slots) if keys.indirection else (None, None)
        _attend[(len(work.entries) * params.kv_heads,)](
            queries, to_read(cache), out, partials, log_sums, work.entries, pages, forks, indirection,
            params.bias, params.sinks, None if decoding else params.lookaheads(self.rows), work.splits,
            queries.stride(0), pages.stride(0), 0 if indirection is None else indirection.stride(0), params.scale,
            HEADS=params.heads, KV_HEADS=params.kv_heads, DIM=params.head_dim, PAGE=keys.page_tokens,
            CAUSAL=params.causal, WINDOW=params.window, CHUNKED=params.chunked, SOFTCAP=params.softcap,
            REACH=0 if params.bias is None else params.bias.shape[1] // 2, DECODING=decoding,
            PAIR_BLOCK=tiling.pairs, KEY_BLOCK=tiling.keys, DIM_BLOCK=dims,
            num_warps=tiling.warps, num_stages=tiling.stages, **overlapping(self._overlap),
        )  # fmt: skip
        merge_splits(out, partials, log_sums, work.used_splits, self._overlap)
