"""Edits to single scores: biases, banned phrases and n-grams, endings that come too early, and forced tokens."""

import torch
from torch import Tensor

from octavo.worker.kernels import interface as columns
from octavo.worker.kernels.interface import SamplingTables, SlotTables


def edit(scores: Tensor, slots: Tensor, tables: SlotTables, sampling: SamplingTables, used: list[bool]) -> None:
    """`used` says which of the integer columns are set in any row."""
    ints, lengths = sampling.ints[slots], tables.lengths[slots]
    if used[columns.BIASES]:
        rows, places = _spans(torch.zeros_like(lengths), ints[:, columns.BIASES])
        scores[rows, sampling.bias_ids[slots[rows], places]] += sampling.bias_values[slots[rows], places]
    if used[columns.BANS]:
        rows, phrases = _spans(torch.zeros_like(lengths), ints[:, columns.BANS])
        _ban_completions(scores, slots, tables, sampling, rows, phrases, lengths)
    if used[columns.PHRASES]:
        ban_endings(scores, slots, tables, sampling, lengths < ints[:, columns.MAY_END_AT])
    if used[columns.NGRAM]:
        _ban_repeats(scores, slots, tables, ints[:, columns.NGRAM])
    for forced, at in ((columns.FORCED_FIRST, columns.FIRST_AT), (columns.FORCED_LAST, columns.LAST_AT)):
        if used[forced]:
            rows = ((ints[:, forced] > 0) & (lengths == ints[:, at])).nonzero().squeeze(1)
            scores[rows] = -torch.inf
            scores[rows, ints[rows, forced] - 1] = 0


def ban_endings(scores: Tensor, slots: Tensor, tables: SlotTables, sampling: SamplingTables, where: Tensor) -> None:
    """Bans each token that would end its sequence, in the rows that `where` marks."""
    ints = sampling.ints[slots]
    rows, phrases = _spans(ints[:, columns.BANS], ints[:, columns.PHRASES] * where)
    _ban_completions(scores, slots, tables, sampling, rows, phrases, tables.lengths[slots] - ints[:, columns.FIRST_AT])


def _spans(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Every pair of a row and a place from its start to its end."""
    places = torch.arange(int(ends.max()), device=ends.device)
    rows, inside = ((places >= starts[:, None]) & (places < ends[:, None])).nonzero(as_tuple=True)
    return rows, inside


def _ban_completions(
    scores: Tensor,
    slots: Tensor,
    tables: SlotTables,
    sampling: SamplingTables,
    rows: Tensor,
    phrases: Tensor,
    reaches: Tensor,
) -> None:
    """Bans a phrase's last token where the rest of it ends the row, and lies within the row's last `reaches` tokens."""
    if not len(rows):
        return
    owners = slots[rows, None]
    starts = sampling.phrase_starts[owners, phrases[:, None]]
    lasts = sampling.phrase_starts[owners, phrases[:, None] + 1] - 1
    depths = torch.arange(1, int((lasts - starts).max()) + 1, device=rows.device)
    wanted = sampling.phrase_tokens[owners, (lasts - depths).clamp(min=0)]
    present = tables.tokens[owners, (tables.lengths[owners] - depths).clamp(min=0)]
    matched = ((wanted == present) | (depths > lasts - starts)).all(dim=1) & ((lasts - starts)[:, 0] <= reaches[rows])
    scores[rows[matched], sampling.phrase_tokens[owners, lasts][matched, 0]] = -torch.inf


def _ban_repeats(scores: Tensor, slots: Tensor, tables: SlotTables, sizes: Tensor) -> None:
    for size in filter(None, sizes.unique().tolist()):
        rows = ((sizes == size) & (tables.lengths[slots] >= size)).nonzero().squeeze(1)
        if not len(rows):
            continue
        lengths = tables.lengths[slots[rows], None].long()
        history = tables.tokens[:, : int(lengths.max())][slots[rows]]
        ngrams = history.unfold(1, size, 1)
        newest = history.gather(1, lengths + torch.arange(1 - size, 0, device=rows.device))
        whole = torch.arange(ngrams.shape[1], device=rows.device) <= lengths - size
        which, places = ((ngrams[:, :, :-1] == newest[:, None]).all(dim=2) & whole).nonzero(as_tuple=True)
        scores[rows[which], ngrams[which, places, -1]] = -torch.inf
