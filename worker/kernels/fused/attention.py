"""Paged attention, read in place: one kernel for decode and prefill, and for every rule.

A program takes one KV head of one row, and a tile of that row's (query, head in the group) pairs, so that keys are
read once for the whole group. In decode, a long row is also split along its keys, and a second kernel merges.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.fused.grids import ceil_div, power_of_two
from octavo.worker.kernels.interface import AttentionRule, Keys, Rows

_FEWEST_SPLITS, _MOST_SPLITS = 4, 32
# The fewest keys worth a split: few while the card has idle multiprocessors, many once it is full.
_IDLE_SPLIT_KEYS, _BUSY_SPLIT_KEYS = 128, 2048
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _split_keys(length, splits, least_keys, KEY_BLOCK: tl.constexpr):
    """The size of a row's splits comes from its true length, so one captured grid suits every length."""
    return tl.cdiv(tl.maximum(tl.cdiv(length, splits), least_keys), KEY_BLOCK) * KEY_BLOCK


@triton.jit(do_not_specialize=["first_row", "tiles", "splits", "least_keys"])
def _attend(
    queries, cache, out, partials, log_sums, slots, query_starts, lengths, pages, forks, ancestry, bias, sinks,
    first_row, tiles, splits, least_keys, query_stride, pages_stride, ancestry_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, REACH: tl.constexpr,
    PAIR_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    # The KV heads of one row run side by side, since they read the same pages.
    kv_head, work, split = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS, tl.program_id(1)
    row, first_pair = first_row + work // tiles, work % tiles * PAIR_BLOCK
    slot = tl.load(slots + row).to(tl.int64)
    start = tl.load(query_starts + row)
    count = tl.load(query_starts + row + 1) - start
    length = tl.load(lengths + slot)
    split_keys = _split_keys(length, splits, least_keys, KEY_BLOCK)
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
    if split_keys >= length:
        tl.store(out + places[:, None] * DIM + dims, mixed, writable)
    elif partials is not None:
        tl.store(partials + (places * splits + split)[:, None] * DIM + dims, mixed, writable)
        tl.store(log_sums + places * splits + split, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits", "least_keys"])
def _merge(
    out, partials, log_sums, slots, query_starts, lengths, splits, least_keys,
    HEADS: tl.constexpr, DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    length = tl.load(lengths + tl.load(slots + row))
    used = tl.cdiv(length, _split_keys(length, splits, least_keys, KEY_BLOCK))
    if used <= 1:
        return
    parts, dims = tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    for token in range(tl.load(query_starts + row), tl.load(query_starts + row + 1)):
        place = token * HEADS + head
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
def _tiling(head_dim: int, element_bytes: int, decoding: bool) -> _Tiling:
    dims = max(power_of_two(head_dim), 16)
    # Wide heads take smaller tiles, to fit the 99 KiB of shared memory that consumer cards have.
    wide = dims * element_bytes > 256
    if decoding:  # looking up the page uses two stages, so it takes five to load one block while computing another
        return _Tiling(16, 16 if wide else 32, dims, 5)
    return _Tiling(32, 16, dims, 3) if wide else _Tiling(64, 64, dims, 3)


class _Splits(NamedTuple):
    per_row: int = 1
    least_keys: int = 1
    partials: Tensor | None = None
    log_sums: Tensor | None = None


_UNSPLIT = _Splits()


class PlannedAttention:
    def __init__(self, rows: Rows, keys: Keys) -> None:
        self._rows, self._keys = rows, keys
        decode_counts, prefill_counts = rows.counts[: rows.decode_rows], rows.counts[rows.decode_rows :]
        self.decode_tokens = int(decode_counts.sum())
        self._most_decode_queries = int(decode_counts.max(initial=0))
        self._most_prefill_queries = int(prefill_counts.max(initial=0))

    def __call__(self, queries: Tensor, cache: Tensor, rule: AttentionRule) -> Tensor:
        out = queries.new_empty(queries.shape)
        self.decode(queries, cache, rule, out)
        if self._most_prefill_queries:
            self._launch(queries, cache, rule, out, _UNSPLIT)
        return out

    def decode(self, queries: Tensor, cache: Tensor, rule: AttentionRule, out: Tensor) -> None:
        """Fills the part of `out` that belongs to the decoding rows."""
        if not (rows := self._rows.decode_rows):
            return
        wanted = ceil_div(_programs_to_fill(queries.device), rows * rule.kv_heads)
        count = min(max(wanted, _FEWEST_SPLITS), _MOST_SPLITS)
        tokens = min(self.decode_tokens, len(queries))  # in a graph, the rows' counts may be only bounds
        partials = out.new_empty((tokens, rule.heads, count, rule.head_dim), dtype=torch.float32)
        least_keys = _IDLE_SPLIT_KEYS if wanted > 1 else _BUSY_SPLIT_KEYS
        splits = _Splits(count, least_keys, partials, partials.new_empty(partials.shape[:3]))
        tiling = self._launch(queries, cache, rule, out, splits)
        _merge[(rows, rule.heads)](
            out, partials, splits.log_sums, self._rows.slots, self._rows.query_starts, self._keys.lengths,
            count, least_keys, HEADS=rule.heads, DIM=rule.head_dim, KEY_BLOCK=tiling.keys, DIM_BLOCK=tiling.dims,
            SPLIT_BLOCK=_MOST_SPLITS, num_warps=2,
        )  # fmt: skip

    def _launch(self, queries: Tensor, cache: Tensor, rule: AttentionRule, out: Tensor, splits: _Splits) -> _Tiling:
        """Takes the decoding rows if given splits, and the prefilling rows if not."""
        rows, keys, decoding = self._rows, self._keys, splits is not _UNSPLIT
        first, end = (0, rows.decode_rows) if decoding else (rows.decode_rows, len(rows.counts))
        most_queries = self._most_decode_queries if decoding else self._most_prefill_queries
        tiling = _tiling(rule.head_dim, cache.element_size(), decoding)
        tiles = ceil_div(most_queries * (rule.heads // rule.kv_heads), tiling.pairs)
        forks, ancestry = (keys.ancestry.starts, keys.ancestry.pages) if keys.ancestry else (None, None)
        _attend[((end - first) * tiles * rule.kv_heads, splits.per_row)](
            queries, cache, out, splits.partials, splits.log_sums, rows.slots, rows.query_starts,
            keys.lengths, keys.pages, forks, ancestry, rule.bias, rule.sinks,
            first, tiles, splits.per_row, splits.least_keys, queries.stride(0), keys.pages.stride(0),
            0 if ancestry is None else ancestry.stride(0), rule.scale,
            HEADS=rule.heads, KV_HEADS=rule.kv_heads, DIM=rule.head_dim, PAGE=keys.page_tokens,
            CAUSAL=rule.causal, WINDOW=rule.window, SOFTCAP=rule.softcap,
            REACH=0 if rule.bias is None else rule.bias.shape[1] // 2,
            PAIR_BLOCK=tiling.pairs, KEY_BLOCK=tiling.keys, DIM_BLOCK=tiling.dims,
            num_warps=4, num_stages=tiling.stages,
        )  # fmt: skip
        return tiling
