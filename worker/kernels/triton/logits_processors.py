"""Logits processors: logit and sequence biases, bad words, repeated n-grams, minimum length and forced tokens."""

import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels import columns
from octavo.worker.kernels.interface import SamplingTables, SlotTables
from octavo.worker.kernels.triton.timestamps import apply_timestamp_rules

_INTS = tl.constexpr(columns.INT_COLUMNS)
_BIASES, _NGRAM = tl.constexpr(columns.BIASES), tl.constexpr(columns.NGRAM)
_BANS, _STOPS_END = tl.constexpr(columns.BANS), tl.constexpr(columns.STOPS_END)
_FIRST_AT, _LAST_AT = tl.constexpr(columns.FIRST_AT), tl.constexpr(columns.LAST_AT)
_MAY_END_AT = tl.constexpr(columns.MAY_END_AT)
_FORCED_FIRST, _FORCED_LAST = tl.constexpr(columns.FORCED_FIRST), tl.constexpr(columns.FORCED_LAST)
_BEGIN_BANS, _BEGIN_AT = tl.constexpr(columns.BEGIN_BANS), tl.constexpr(columns.BEGIN_AT)
_BIASED_SEQS = tl.constexpr(columns.BIASED_SEQS)
_ENCODER_NGRAM, _ENCODER_LENGTH = tl.constexpr(columns.ENCODER_NGRAM), tl.constexpr(columns.ENCODER_LENGTH)
_BLOCK = tl.constexpr(1024)


@triton.jit
def _ban_completions(scores, history, length, reach, token_seqs, token_seq_starts, first, end):
    for block in range(first, end, _BLOCK):
        seqs = block + tl.arange(0, _BLOCK)
        listed = seqs < end
        lasts = tl.load(token_seq_starts + seqs + 1, listed, 1) - 1
        leads = lasts - tl.load(token_seq_starts + seqs, listed, 0)
        matched = listed & (leads <= reach)
        for depth in range(1, tl.max(tl.where(matched, leads, 0), 0) + 1):
            compared = matched & (leads >= depth)
            wanted = tl.load(token_seqs + lasts - depth, compared, 0)
            matched = matched & ((leads < depth) | (wanted == tl.load(history + length - depth)))
        tl.store(scores + tl.load(token_seqs + lasts, matched, 0), -float("inf"), matched)


@triton.jit
def ban_stops(scores, history, length, ints, token_seqs, token_seq_starts):
    """Bans each token that would stop the sequence. The pointers are to one row's, or one slot's, part of a table."""
    generated, first, end = length - tl.load(ints + _FIRST_AT), tl.load(ints + _BANS), tl.load(ints + _STOPS_END)
    _ban_completions(scores, history, length, generated, token_seqs, token_seq_starts, first, end)


@triton.jit
def _bias_completions(scores, history, length, token_seqs, token_seq_starts, biases, count):
    """Applies sequence biases. Matches of one length all end differently, so going by length needs no atomics."""
    for block in range(0, count, _BLOCK):
        seqs = block + tl.arange(0, _BLOCK)
        listed = seqs < count
        lasts = tl.load(token_seq_starts + seqs + 1, listed, 1) - 1
        leads = lasts - tl.load(token_seq_starts + seqs, listed, 0)
        matched = listed & (leads <= length)
        targets, values = scores + tl.load(token_seqs + lasts, listed, 0), tl.load(biases + seqs, listed, 0.0)
        for depth in range(tl.max(tl.where(matched, leads, 0), 0) + 1):
            if depth > 0:
                wanted = tl.load(token_seqs + lasts - depth, matched & (leads >= depth), 0)
                matched = matched & (wanted == tl.load(history + length - depth))
            complete = matched & (leads == depth)
            tl.store(targets, tl.load(targets, complete, 0.0) + values, complete)
            tl.debug_barrier()


@triton.jit
def _ban_ngrams(scores, history, length, size, text, text_length):
    """Bans each token that would complete an n-gram of `text`."""
    newest, ngrams = length - size + 1, text_length - size + 1
    if (size > 0) & (newest >= 0):
        for block in range(0, ngrams, _BLOCK):
            starts = block + tl.arange(0, _BLOCK)
            matched = starts < ngrams
            for depth in range(size - 1):
                matched = matched & (tl.load(text + starts + depth, matched, 0) == tl.load(history + newest + depth))
            tl.store(scores + tl.load(text + starts + size - 1, matched, 0), -float("inf"), matched)


@triton.jit
def _process_logits(
    scores, slots, lengths, tokens, ints, bias_ids, bias_values, token_seqs, token_seq_starts, token_seq_biases,
    encoder_tokens, tokens_stride, token_seqs_stride, token_seq_starts_stride, biases_stride,
    VOCAB: tl.constexpr, MOST_BIASES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    own, history, params = scores + row * VOCAB, tokens + slot * tokens_stride, ints + slot * _INTS
    seqs, starts = token_seqs + slot * token_seqs_stride, token_seq_starts + slot * token_seq_starts_stride
    length, bans, ngram = tl.load(lengths + slot), tl.load(params + _BANS), tl.load(params + _NGRAM)
    biases = tl.arange(0, MOST_BIASES)
    biased = biases < tl.load(params + _BIASES)
    targets = own + tl.load(bias_ids + slot * MOST_BIASES + biases, biased, 0)
    tl.store(targets, tl.load(targets, biased) + tl.load(bias_values + slot * MOST_BIASES + biases, biased), biased)
    tl.debug_barrier()  # whatever else is done to a token must land after its bias
    first_begin_ban = tl.load(params + _STOPS_END)
    first_biased, values = first_begin_ban + tl.load(params + _BEGIN_BANS), token_seq_biases + slot * biases_stride
    _bias_completions(own, history, length, seqs, starts + first_biased, values, tl.load(params + _BIASED_SEQS))
    if length == tl.load(params + _BEGIN_AT):
        _ban_completions(own, history, length, length, seqs, starts, first_begin_ban, first_biased)
    _ban_completions(own, history, length, length, seqs, starts, bans * 0, bans)
    if length < tl.load(params + _MAY_END_AT):
        ban_stops(own, history, length, params, seqs, starts)
    _ban_ngrams(own, history, length, ngram, history, length)
    encoder_ids = encoder_tokens + slot * tokens_stride
    _ban_ngrams(own, history, length, tl.load(params + _ENCODER_NGRAM), encoder_ids, tl.load(params + _ENCODER_LENGTH))
    apply_timestamp_rules(own, history, length, params, VOCAB)
    forced = tl.load(params + _FORCED_LAST, length == tl.load(params + _LAST_AT), 0)
    forced = tl.where(forced > 0, forced, tl.load(params + _FORCED_FIRST, length == tl.load(params + _FIRST_AT), 0))
    tl.debug_barrier()  # and a forced token after a ban
    if forced > 0:
        for block in range(0, VOCAB, _BLOCK):
            ids = block + tl.arange(0, _BLOCK)
            tl.store(own + ids, tl.where(ids == forced - 1, 0.0, -float("inf")), ids < VOCAB)


def process_logits(scores: Tensor, slots: Tensor, tables: SlotTables, sampling: SamplingTables) -> None:
    seqs, starts, biases = sampling.token_seqs, sampling.token_seq_starts, sampling.token_seq_biases
    _process_logits[(len(scores),)](
        scores, slots, tables.lengths, tables.tokens, sampling.ints, sampling.bias_ids, sampling.bias_values,
        seqs, starts, biases, sampling.encoder_tokens,
        tables.tokens.stride(0), seqs.stride(0), starts.stride(0), biases.stride(0),
        VOCAB=scores.shape[1], MOST_BIASES=sampling.bias_ids.shape[1],
    )  # fmt: skip
