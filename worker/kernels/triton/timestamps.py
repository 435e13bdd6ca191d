"""Whisper's rules for timestamps. `reference/timestamps.py` states them."""

import triton
import triton.language as tl

from octavo.worker.kernels import columns

_FIRST_AT, _FIRST_TIMESTAMP = tl.constexpr(columns.FIRST_AT), tl.constexpr(columns.FIRST_TIMESTAMP)
_INITIAL_TIMESTAMPS, _TEXT_END = tl.constexpr(columns.INITIAL_TIMESTAMPS), tl.constexpr(columns.TEXT_END)
_BLOCK = tl.constexpr(1024)
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def apply_timestamp_rules(scores, history, length, ints, VOCAB: tl.constexpr):
    """The pointers are to one row's, or one slot's, part of a table."""
    first, start = tl.load(ints + _FIRST_TIMESTAMP), tl.load(ints + _FIRST_AT)
    if first > 0:
        tl.debug_barrier()  # it weighs the scores that the other processors have left
        lanes, latest = tl.arange(0, _BLOCK), first - 1
        for block in range(start, length, _BLOCK):
            latest = tl.maximum(latest, tl.max(tl.load(history + block + lanes, block + lanes < length, 0), 0))
        follows_timestamp = tl.load(history + length - 1, length > start, 0) >= first
        ends_segment = follows_timestamp & (tl.load(history + length - 2, length > start + 1, first) < first)
        # What stays is the other tokens from `text_from` on, and the timestamps from `time_from` to `time_end`.
        text_from = tl.where(length <= start, first, tl.where(ends_segment, tl.load(ints + _TEXT_END), 0))
        time_from = tl.where(ends_segment, latest, tl.where(follows_timestamp, VOCAB, latest + 1))
        time_end = tl.minimum(tl.where(length <= start, first + tl.load(ints + _INITIAL_TIMESTAMPS), VOCAB), VOCAB)
        best_text, best_time = tl.full([_BLOCK], _NO_SCORE, tl.float32), tl.full([_BLOCK], _NO_SCORE, tl.float32)
        totals = tl.zeros([_BLOCK], tl.float32)
        for block in range(text_from, first, _BLOCK):
            best_text = tl.maximum(best_text, tl.load(scores + block + lanes, block + lanes < first, _NO_SCORE))
        for block in range(time_from, time_end, _BLOCK):
            own = tl.load(scores + block + lanes, block + lanes < time_end, -float("inf"))
            higher = tl.maximum(best_time, own)
            totals, best_time = totals * tl.exp(best_time - higher) + tl.exp(own - higher), higher
        best = tl.max(best_time, 0)
        together = best + tl.log(tl.maximum(tl.sum(totals * tl.exp(best_time - best), 0), 1.0))
        text_from = tl.where(together > tl.max(best_text, 0), first, text_from)
        tl.debug_barrier()
        for block in range(0, VOCAB, _BLOCK):
            ids = block + lanes
            banned = tl.where(ids < first, ids < text_from, (ids < time_from) | (ids >= time_end))
            tl.store(scores + ids, -float("inf"), banned & (ids < VOCAB))
