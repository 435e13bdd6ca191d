"""Logits processors: logit and sequence biases, bad words, repeated n-grams, minimum length and forced tokens."""

import torch
from torch import Tensor

from octavo.worker.kernels import columns
from octavo.worker.kernels.interface import SamplingTables, SlotTables
from octavo.worker.kernels.reference.timestamps import apply_timestamp_rules

# Rows, and for each of them an index into one of its slot's lists.
_Pairs = tuple[Tensor, Tensor]


def process_logits(
    scores: Tensor, slots: Tensor, tables: SlotTables, sampling: SamplingTables, used: list[bool]
) -> None:
    """Applies the processors to `scores`, in place. `used` says which of the integer columns are set in any row."""
    ints, lengths = sampling.ints[slots], tables.lengths[slots]
    if used[columns.BIASES]:
        rows, places = _spans(torch.zeros_like(lengths), ints[:, columns.BIASES])
        scores[rows, sampling.bias_ids[slots[rows], places]] += sampling.bias_values[slots[rows], places]
    if used[columns.BIASED_SEQS]:
        _bias_completions(scores, slots, tables, sampling)
    if used[columns.BEGIN_BANS]:
        first, count = ints[:, columns.STOPS_END], ints[:, columns.BEGIN_BANS] * (lengths == ints[:, columns.BEGIN_AT])
        _ban_completions(scores, slots, tables, sampling, _spans(first, first + count), lengths)
    if used[columns.BANS]:
        bans = _spans(torch.zeros_like(lengths), ints[:, columns.BANS])
        _ban_completions(scores, slots, tables, sampling, bans, lengths)
    if used[columns.STOPS_END]:
        ban_stops(scores, slots, tables, sampling, lengths < ints[:, columns.MAY_END_AT])
    if used[columns.NGRAM]:
        _ban_ngrams(scores, slots, tables, ints[:, columns.NGRAM], tables.tokens, lengths)
    if used[columns.ENCODER_NGRAM]:
        sizes, ends = ints[:, columns.ENCODER_NGRAM], ints[:, columns.ENCODER_LENGTH]
        _ban_ngrams(scores, slots, tables, sizes, sampling.encoder_tokens, ends)
    if used[columns.FIRST_TIMESTAMP]:
        apply_timestamp_rules(scores, slots, tables, ints)
    for forced, at in ((columns.FORCED_FIRST, columns.FIRST_AT), (columns.FORCED_LAST, columns.LAST_AT)):
        if used[forced]:
            rows = ((ints[:, forced] > 0) & (lengths == ints[:, at])).nonzero().squeeze(1)
            scores[rows] = -torch.inf
            scores[rows, ints[rows, forced] - 1] = 0


def ban_stops(scores: Tensor, slots: Tensor, tables: SlotTables, sampling: SamplingTables, where: Tensor) -> None:
    """Bans each token that would end its sequence, in the rows that `where` marks."""
    ints = sampling.ints[slots]
    stops = _spans(ints[:, columns.BANS], ints[:, columns.STOPS_END] * where)
    _ban_completions(scores, slots, tables, sampling, stops, tables.lengths[slots] - ints[:, columns.FIRST_AT])


def _spans(starts: Tensor, ends: Tensor) -> _Pairs:
    """Pairs each row with every index from its start to its end."""
    places = torch.arange(int(ends.max()), device=ends.device)
    rows, inside = ((places >= starts[:, None]) & (places < ends[:, None])).nonzero(as_tuple=True)
    return rows, inside


def _completions(
    slots: Tensor, tables: SlotTables, sampling: SamplingTables, rows: Tensor, seqs: Tensor, reaches: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token sequence's last id, and whether the ids before it end its row, within the last `reaches` tokens."""
    owners = slots[rows, None]
    starts = sampling.token_seq_starts[owners, seqs[:, None]]
    lasts = sampling.token_seq_starts[owners, seqs[:, None] + 1] - 1
    depths = torch.arange(1, int((lasts - starts).max()) + 1, device=rows.device)
    wanted = sampling.token_seqs[owners, (lasts - depths).clamp(min=0)]
    present = tables.tokens[owners, (tables.lengths[owners] - depths).clamp(min=0)]
    matched = ((wanted == present) | (depths > lasts - starts)).all(dim=1) & ((lasts - starts)[:, 0] <= reaches[rows])
    return sampling.token_seqs[owners, lasts][:, 0], matched


def _ban_completions(
    scores: Tensor, slots: Tensor, tables: SlotTables, sampling: SamplingTables, pairs: _Pairs, reaches: Tensor
) -> None:
    rows, seqs = pairs
    if len(rows):
        tokens, matched = _completions(slots, tables, sampling, rows, seqs, reaches)
        scores[rows[matched], tokens[matched]] = -torch.inf


def _bias_completions(scores: Tensor, slots: Tensor, tables: SlotTables, sampling: SamplingTables) -> None:
    ints, lengths = sampling.ints[slots], tables.lengths[slots]
    rows, places = _spans(torch.zeros_like(lengths), ints[:, columns.BIASED_SEQS])
    seqs = ints[rows, columns.STOPS_END] + ints[rows, columns.BEGIN_BANS] + places
    tokens, matched = _completions(slots, tables, sampling, rows, seqs, lengths)
    biases = sampling.token_seq_biases[slots[rows], places]
    scores.index_put_((rows[matched], tokens[matched]), biases[matched], accumulate=True)


def _ban_ngrams(scores: Tensor, slots: Tensor, tables: SlotTables, sizes: Tensor, texts: Tensor, ends: Tensor) -> None:
    """Bans each token that would complete an n-gram of its slot's row of `texts`, whose length is in `ends`."""
    lengths = tables.lengths[slots]
    for size in filter(None, sizes.unique().tolist()):
        rows = ((sizes == size) & (ends >= size) & (lengths >= size - 1)).nonzero().squeeze(1)
        if not len(rows):
            continue
        ngrams = texts[:, : int(ends[rows].max())][slots[rows]].unfold(1, size, 1)
        newest = tables.tokens[slots[rows, None], lengths[rows, None] + torch.arange(1 - size, 0, device=rows.device)]
        whole = torch.arange(ngrams.shape[1], device=rows.device) <= ends[rows, None] - size
        which, places = ((ngrams[:, :, :-1] == newest[:, None]).all(dim=2) & whole).nonzero(as_tuple=True)
        scores[rows[which], ngrams[which, places, -1]] = -torch.inf
