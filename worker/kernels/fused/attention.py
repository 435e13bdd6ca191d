"""Paged attention, read in place: one kernel for decode and prefill, and for every rule.

A program takes one KV head of one row, and a tile of that row's (query, head in the group) pairs, so that keys are
read once for the whole group. A long row may also be split along its keys, and a second kernel then merges.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.fused.fp8 import to_read, widen
from octavo.worker.kernels.fused.grids import ceil_div, power_of_two
from octavo.worker.kernels.fused.overlap import await_inputs, overlapping
from octavo.worker.kernels.fused.work_list import ENTRY_INTS, list_work
from octavo.worker.kernels.interface import AttentionRule, Keys, Rows

_FEWEST_SPLITS, _MOST_SPLITS = 4, 32
# The fewest keys worth a split: few while the card has idle multiprocessors, many once it is full.
_IDLE_SPLIT_KEYS, _BUSY_SPLIT_KEYS = 128, 2048
# Listed work keeps partial results for this many splits of all its tokens together.
_MOST_TOKEN_SPLITS = 4096
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["first_row", "tiles", "splits", "least_keys"])
def _attend(
    queries, cache, out, partials, log_sums, used_splits, slots, query_starts, lengths, pages, forks, ancestry,
    bias, sinks, listed, first_row, tiles, splits, least_keys, query_stride, pages_stride, ancestry_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, REACH: tl.constexpr,
    PAIR_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    # The KV heads of one row run side by side, since they read the same pages.
    kv_head, work = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    if listed is None:
        row, first_pair, split = first_row + work // tiles, work % tiles * PAIR_BLOCK, tl.program_id(1)
    else:
        entry = listed + work * ENTRY_INTS
        row, first_pair = tl.load(entry), tl.load(entry + 1) * PAIR_BLOCK
        split, least_keys = tl.load(entry + 2), tl.load(entry + 3)
    slot = tl.load(slots + row).to(tl.int64)
    start = tl.load(query_starts + row)
    count = tl.load(query_starts + row + 1) - start
    length = tl.load(lengths + slot)
    # The size of a row's splits comes from its true length, so one captured grid suits every length.
    split_keys = tl.cdiv(tl.maximum(tl.cdiv(length, splits), least_keys), KEY_BLOCK) * KEY_BLOCK
    if (first_pair >= count * GROUP) | ((split > 0) & (split * split_keys >= length)):
        return

    pairs = first_pair + tl.arange(0, PAIR_BLOCK)
    live = pairs < count * GROUP
    heads, tokens = kv_head * GROUP + pairs % GROUP, (start + pairs // GROUP).to(tl.int64)
    positions = length - count + pairs // GROUP
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    q = tl.load(queries + (tokens * query_stride + heads * DIM)[:, None] + dims, live[:, None] & (dims < DIM), 0.0)

    begin, end = split * split_keys, tl.minimum((split + 1) * split_keys, length)
    if CAUSAL:
        end = tl.minimum(end, length - count + (first_pair + PAIR_BLOCK - 1) // GROUP + 1)
    if WINDOW > 0:
        begin = tl.maximum(begin, length - count + first_pair // GROUP - WINDOW + 1)
    fork = length if forks is None else tl.load(forks + slot)
    # A finite floor, so that a block in which a query sees nothing adds zero and not NaN.
    top = tl.full([PAIR_BLOCK], -1e30, tl.float32)
    total = tl.zeros([PAIR_BLOCK], tl.float32)
    if sinks is not None:  # it counts once, in the first split
        top = tl.where(split == 0, tl.load(sinks + heads) * _LOG2_E, top)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros([PAIR_BLOCK, DIM_BLOCK], tl.float32)
    for block in range(begin, end, KEY_BLOCK):
        keys = block + tl.arange(0, KEY_BLOCK)
        present = keys < end
        page = tl.load(pages + slot * pages_stride + keys // PAGE, present & (keys < fork), 0)
        if ancestry is not None:  # masked off for all but beams, and not dependent on the load above
            page += tl.load(ancestry + slot * ancestry_stride + keys, present & (keys >= fork), 0)
        cells = page.to(tl.int64) * PAGE + keys % PAGE
        source = cache + ((cells * 2 * KV_HEADS + kv_head) * DIM)[:, None] + dims
        readable = present[:, None] & (dims < DIM)
        k, v = tl.load(source, readable, 0.0), tl.load(source + KV_HEADS * DIM, readable, 0.0)
        k, v = widen(k, q.dtype), widen(v, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:  # tanh z is 2 sigmoid 2z - 1
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        distances = keys[None, :] - positions[:, None]
        if bias is not None:
            clamped = tl.minimum(tl.maximum(distances, -REACH), REACH)
            scores += tl.load(bias + heads[:, None] * (2 * REACH + 1) + REACH + clamped)
        scores = tl.where(present[None, :], scores * _LOG2_E, -float("inf"))
        if CAUSAL:
            scores = tl.where(distances <= 0, scores, -float("inf"))
        if WINDOW > 0:
            scores = tl.where(distances > -WINDOW, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        top = new_top

    total = tl.maximum(total, 1e-30)
    mixed /= total[:, None]
    places, writable = tokens * HEADS + heads, live[:, None] & (dims < DIM)
    if partials is not None:
        tl.store(used_splits + tokens, tl.cdiv(length, split_keys), live & (heads + split == 0))
    if split_keys >= length:
        tl.store(out + places[:, None] * DIM + dims, mixed, writable)
    elif partials is not None:
        tl.store(partials + (places * splits + split)[:, None] * DIM + dims, mixed, writable)
        tl.store(log_sums + places * splits + split, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out, partials, log_sums, used_splits, splits,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    used = tl.load(used_splits + tl.program_id(0))
    if used <= 1:
        return
    place, parts, dims = tl.program_id(0) * HEADS + tl.program_id(1), tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    logs = tl.load(log_sums + place * splits + parts, parts < used, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    readable = (parts < used)[:, None] & (dims < DIM)[None, :]
    values = tl.load(partials + (place * splits + parts)[:, None] * DIM + dims[None, :], readable, 0.0)
    tl.store(out + place * DIM + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), dims < DIM)


@functools.cache
def _programs_to_fill(device: torch.device) -> int:
    """Four for each multiprocessor. The interpreter, on a CPU, plans as for a small card."""
    return 4 * (torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8)


class _Tiling(NamedTuple):
    pairs: int
    keys: int
    dims: int
    stages: int


@functools.cache
def _tiling(head_dim: int, element_bytes: int, cached_bytes: int, decoding: bool) -> _Tiling:
    dims = max(power_of_two(head_dim), 16)
    # Wide heads take smaller tiles, to fit the 99 KiB of shared memory that consumer cards have.
    wide = dims * element_bytes > 256
    if decoding:  # looking up the page uses two stages, so it takes five to load one block while computing another
        return _Tiling(16, (16 if wide else 32) * (2 if cached_bytes == 1 else 1), dims, 5)
    return _Tiling(32, 16, dims, 3) if wide else _Tiling(64, 64, dims, 3)


class _Spread(NamedTuple):
    """How some rows are spread over programs. It serves every layer that has the same heads."""

    grid: tuple[int, int]
    tiles: int = 1
    splits: int = 1
    least_keys: int = 1
    # By token, into how many splits its row fell. None if no row can be split.
    used_splits: Tensor | None = None
    listed: Tensor | None = None


class PlannedAttention:
    """Each decoding row has the same number of splits to hand, and a prompt is never split."""

    def __init__(self, rows: Rows, keys: Keys, overlap: bool = False) -> None:
        self.rows, self.keys, self._overlapping = rows, keys, overlapping(overlap)
        self.decode_tokens = int(rows.counts[: rows.decode_rows].sum())
        self._spreads: dict[tuple[int, ...], _Spread] = {}

    def __call__(self, queries: Tensor, cache: Tensor, rule: AttentionRule) -> Tensor:
        out = queries.new_empty(queries.shape)
        self.decode(queries, cache, rule, out)
        if prefilling := range(self.rows.decode_rows, len(self.rows.counts)):
            self._launch(queries, cache, rule, out, prefilling, len(queries))
        return out

    def decode(self, queries: Tensor, cache: Tensor, rule: AttentionRule, out: Tensor) -> None:
        """Fills the part of `out` that belongs to the decoding rows."""
        if decoding := range(self.rows.decode_rows):  # in a graph, the rows' counts may be only bounds
            self._launch(queries, cache, rule, out, decoding, min(self.decode_tokens, len(queries)))

    def _spread(self, span: range, tokens: int, rule: AttentionRule, pair_block: int) -> _Spread:
        most_queries = int(self.rows.counts[span.start : span.stop].max())
        tiles = ceil_div(most_queries * (rule.heads // rule.kv_heads), pair_block)
        programs = len(span) * tiles * rule.kv_heads
        if span.start >= self.rows.decode_rows:
            return _Spread((programs, 1), tiles)
        wanted = ceil_div(_programs_to_fill(self.rows.slots.device), len(span) * rule.kv_heads)
        splits = min(max(wanted, _FEWEST_SPLITS), _MOST_SPLITS)
        least_keys = _IDLE_SPLIT_KEYS if wanted > 1 else _BUSY_SPLIT_KEYS
        return _Spread((programs, splits), tiles, splits, least_keys, self.rows.slots.new_zeros(tokens))

    def _launch(
        self, queries: Tensor, cache: Tensor, rule: AttentionRule, out: Tensor, span: range, tokens: int
    ) -> None:
        """For the rows in `span`, whose queries are among the first `tokens`."""
        rows, keys = self.rows, self.keys
        tiling = _tiling(rule.head_dim, queries.element_size(), cache.element_size(), span.start < rows.decode_rows)
        if (key := (span.start, rule.heads, rule.kv_heads, tiling.pairs)) not in self._spreads:
            self._spreads[key] = self._spread(span, tokens, rule, tiling.pairs)
        spread, partials, log_sums = self._spreads[key], None, None
        if spread.used_splits is not None:
            shape = (tokens if spread.splits > 1 else 1, rule.heads, spread.splits, rule.head_dim)
            partials, log_sums = (out.new_empty(one, dtype=torch.float32) for one in (shape, shape[:3]))
        forks, ancestry = (keys.ancestry.starts, keys.ancestry.pages) if keys.ancestry else (None, None)
        _attend[spread.grid](
            queries, to_read(cache), out, partials, log_sums, spread.used_splits, rows.slots, rows.query_starts,
            keys.lengths, keys.pages, forks, ancestry, rule.bias, rule.sinks,
            spread.listed, span.start, spread.tiles, spread.splits, spread.least_keys,
            queries.stride(0), keys.pages.stride(0), 0 if ancestry is None else ancestry.stride(0), rule.scale,
            HEADS=rule.heads, KV_HEADS=rule.kv_heads, DIM=rule.head_dim, PAGE=keys.page_tokens,
            CAUSAL=rule.causal, WINDOW=rule.window, SOFTCAP=rule.softcap,
            REACH=0 if rule.bias is None else rule.bias.shape[1] // 2,
            PAIR_BLOCK=tiling.pairs, KEY_BLOCK=tiling.keys, DIM_BLOCK=tiling.dims,
            num_warps=4, num_stages=tiling.stages, **self._overlapping,
        )  # fmt: skip
        if spread.splits > 1:
            _merge[(tokens, rule.heads)](
                out, partials, log_sums, spread.used_splits, spread.splits,
                HEADS=rule.heads, DIM=rule.head_dim, DIM_BLOCK=tiling.dims, SPLIT_BLOCK=_MOST_SPLITS,
                num_warps=2, **self._overlapping,
            )  # fmt: skip


class ListedAttention(PlannedAttention):
    """Every row, a prompt too, is split by its share of the step's reading."""

    def _spread(self, span: range, tokens: int, rule: AttentionRule, pair_block: int) -> _Spread:
        group, counts = rule.heads // rule.kv_heads, self.rows.counts[span.start : span.stop]
        most_tiles = min(int((-(-counts * group // pair_block)).sum()), len(span) + tokens * group // pair_block)
        # Twice what fills the card, so that the last to start is not much of the whole.
        shares = ceil_div(2 * _programs_to_fill(self.rows.slots.device), rule.kv_heads)
        splits = min(max(_MOST_TOKEN_SPLITS // tokens, 1), _MOST_SPLITS)
        listed = list_work(self.rows, self.keys, span, most_tiles, shares, splits, group, pair_block)
        used_splits = self.rows.slots.new_zeros(tokens)
        return _Spread((len(listed) * rule.kv_heads, 1), splits=splits, used_splits=used_splits, listed=listed)
