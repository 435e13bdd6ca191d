"""Proposers of draft tokens. Both kinds work on the device, and never wait for it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.steps import NO_TOKEN, Admission
from octavo.worker.device import upload
from octavo.worker.kernels.columns import PENALISED
from octavo.worker.kernels.interface import Ints, Rows, SamplingTables, SlotTables
from octavo.worker.model_executor import ModelExecutor

_LONGEST_MATCH = 4


@dataclass(frozen=True)
class DraftRows:
    """The rows of a step that have draft tokens, those with the most first."""

    rows: Ints
    slots: Tensor
    # For each draft position, how many rows have a token there.
    rows_by_position: list[int]
    length_bounds: Ints


class Proposer:
    def admit(self, admissions: list[Admission]) -> None:
        """Sees each step's new sequences, for a proposer that keeps state."""

    def extend(self, slot: int, forced: list[int], room: int, rows: int) -> list[int]:
        """The forced tokens and then any that the host can draft, up to `room` in all, in a step of that many rows."""
        return forced

    def draft(self, step: Rows, draft_rows: DraftRows, sampling: SamplingTables, drafts: Tensor) -> None:
        """Fills `drafts`, which is [rows, most draft tokens], wherever it holds `NO_TOKEN`."""

    def commit(self, draft_rows: DraftRows, lengths_before: Tensor) -> None:
        """Is called once the slots' lengths include the accepted tokens."""


class NgramProposer(Proposer):
    """Prompt lookup on the device: proposes what followed the longest and latest match of a sequence's end."""

    def __init__(self, tables: SlotTables) -> None:
        self._tables = tables

    def draft(self, step: Rows, draft_rows: DraftRows, sampling: SamplingTables, drafts: Tensor) -> None:
        tokens = self._tables.tokens[:, : int(draft_rows.length_bounds.max()) + 1].index_select(0, draft_rows.slots)
        lasts, width = self._tables.lengths[draft_rows.slots, None].long(), tokens.shape[1]
        positions = torch.arange(width, device=tokens.device)
        matches = positions < lasts
        ranking = matches * positions
        for back in range(min(_LONGEST_MATCH, width)):
            matches[:, :back] = False
            matches[:, back:] &= tokens[:, : width - back] == tokens.gather(1, (lasts - back).clamp(min=0))
            ranking += matches * width
        ends = ranking.argmax(dim=1, keepdim=True)
        # A continuation that runs past the newest token repeats from its start.
        places = torch.arange(drafts.shape[1], device=tokens.device)
        following = tokens.gather(1, ends + 1 + places % (lasts - ends).clamp(min=1))
        drafts.copy_(following.where(drafts == NO_TOKEN, drafts))


class DraftModelProposer(Proposer):
    """Runs a draft model, which must see every step.

    Its KV uses the target model's page numbers, so prefix caching and preemption cover it too. It samples with the
    sequence's own noise, so that a sampled draft token is accepted about as often as the two models agree.
    """

    def __init__(self, executor: ModelExecutor, tables: SlotTables) -> None:
        self._executor, self._tables = executor, tables

    def admit(self, admissions: list[Admission]) -> None:
        self._executor.admit(admissions)

    def draft(self, step: Rows, draft_rows: DraftRows, sampling: SamplingTables, drafts: Tensor) -> None:
        executor, tables, device = self._executor, self._tables, drafts.device
        lengths, counts = tables.lengths.clone(), step.counts.copy()
        counts[draft_rows.rows] = 1
        starts = np.cumsum([0, *counts], dtype=np.int32)
        batch, states = executor.run(replace(step, query_starts=upload(starts, device), counts=counts), None, None)
        states = states.index_select(0, upload(starts[draft_rows.rows], device))
        sampling = replace(sampling, ints=sampling.ints.clone())
        sampling.ints[:, PENALISED].zero_()  # or the penalties would count draft tokens as generated
        for position, count in enumerate(draft_rows.rows_by_position):
            slots, chosen = draft_rows.slots[:count], drafts.new_empty(count, 2)
            scores = executor.logits(batch, states[:count]).float().contiguous()
            executor.kernels.select(scores, slots, tables, sampling, chosen)
            forced = drafts[:count, position]
            chosen[:, 0] = drafts[:count, position] = chosen[:, 0].where(forced == NO_TOKEN, forced)
            executor.kernels.record(tables, slots, chosen)
            states = self._run_draft_token(draft_rows, position, states)
        tables.lengths.copy_(lengths)

    def _run_draft_token(self, draft_rows: DraftRows, position: int, states: Tensor) -> Tensor:
        """Returns the hidden states that follow. It runs after a row's last draft token too, to write its KV."""
        ones = np.ones(draft_rows.rows_by_position[position], np.int32)
        return self._executor.run(_first_rows(draft_rows, ones), None, None)[1]


class RecurrentDraftModelProposer(DraftModelProposer):
    """A draft model with recurrent layers, whose state may take in only accepted tokens.

    So each pass runs all the draft tokens so far from the same state, which costs little more than running one.
    """

    def _run_draft_token(self, draft_rows: DraftRows, position: int, states: Tensor) -> Tensor:
        if position + 1 == len(draft_rows.rows_by_position):
            return states
        rows = _first_rows(draft_rows, np.full(draft_rows.rows_by_position[position + 1], position + 1, np.int32))
        self._tables.lengths.index_add_(0, rows.slots, torch.full_like(rows.slots, -position))
        return self._executor.run(rows, None, None, torch.zeros_like(rows.slots))[1][position :: position + 1]

    def commit(self, draft_rows: DraftRows, lengths_before: Tensor) -> None:
        lengths, slots = self._tables.lengths, draft_rows.slots
        verified, starts = lengths.clone(), lengths_before[slots] + 1
        counts = (np.arange(len(slots))[:, None] < draft_rows.rows_by_position).sum(axis=1, dtype=np.int32)
        lengths.index_put_((slots,), starts)
        self._executor.run(_first_rows(draft_rows, counts), None, None, verified[slots] - starts)
        lengths.copy_(verified)


def _first_rows(draft_rows: DraftRows, counts: Ints) -> Rows:
    rows, starts = len(counts), upload(np.cumsum([0, *counts], dtype=np.int32), draft_rows.slots.device)
    return Rows(draft_rows.slots[:rows], starts, rows, counts, draft_rows.length_bounds[:rows])
