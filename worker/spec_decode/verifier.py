"""Verifies draft tokens one position at a time with the ordinary sampler, so speculation changes no output."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.steps import Admission, StepResult
from octavo.protocol.transport import codec
from octavo.worker.device import download, upload
from octavo.worker.input_batch import InputBatch
from octavo.worker.kernels.interface import Ints, Rows, SamplingTables
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.sampling.logprobs import Logprobs, TokenScores
from octavo.worker.spec_decode.proposers import DraftModelProposer, DraftRows, Proposer


@dataclass(frozen=True)
class Speculation:
    """What speculative decoding needs from the model runner."""

    executor: ModelExecutor
    input_batch: InputBatch
    logprobs: Logprobs
    # Only rank 0 has these.
    proposer: Proposer | None
    sampling: SamplingTables | None

    def admit(self, admissions: list[Admission]) -> None:
        if self.proposer:
            self.proposer.admit(admissions)

    def begin(self, slots: Ints, starts: Ints, counts: Ints, decode_rows: int) -> "DraftTokens | None":
        """Proposes the step's draft tokens, or returns None if it has none. Call it before the model runs."""
        if counts[:decode_rows].max(initial=1) == 1 and not isinstance(self.proposer, DraftModelProposer):
            return None
        device = self.input_batch.tables.lengths.device
        query_starts = upload(np.cumsum([0, *counts], dtype=np.int32), device)
        rows = Rows(upload(slots, device), query_starts, decode_rows, counts, starts + counts)
        drafts = DraftTokens(self, rows, slots)
        return drafts if len(drafts.rows) else None


class DraftTokens:
    """One step's draft tokens. Creating it writes them after each row's newest token, where the model reads them."""

    def __init__(self, spec: Speculation, step: Rows, slots: Ints) -> None:
        self._spec, tables, device = spec, spec.input_batch.tables, step.slots.device
        wide = np.flatnonzero(step.counts[: step.decode_rows] > 1)
        self.rows = rows = wide[np.argsort(-step.counts[wide], kind="stable")].astype(np.int32)
        self._slots, self._widths, self._epochs = slots[rows], step.counts[rows], spec.input_batch.epochs[slots[rows]]
        rows_by_position = [int((self._widths > position).sum()) for position in range(1, self._widths.max(initial=1))]
        self._draft_rows = DraftRows(rows, upload(self._slots, device), rows_by_position, step.length_bounds[rows])
        self._drafts = tables.tokens.new_zeros(len(rows), len(rows_by_position))
        self._step, self._lengths_before = step, tables.lengths.clone()
        self._sampled: list[tuple[Tensor, TokenScores | None]] = []
        if spec.proposer and spec.sampling:
            spec.proposer.draft(step, self._draft_rows, spec.sampling, self._drafts)
        if rows_by_position:
            spec.executor.ranks.broadcast(self._drafts)
            own = self._draft_rows.slots[:, None]
            places = tables.lengths[own] + torch.arange(1, 1 + len(rows_by_position), device=device)
            tables.tokens[own, places.clamp(max=tables.tokens.shape[1] - 1)] = self._drafts

    def scored_tokens(self, lasts: Ints, slots: Ints) -> tuple[Ints, Ints]:
        """The batch's tokens that need logits, and their slots: one for each row, then the drafts by position."""
        firsts = lasts.copy()
        firsts[self.rows] -= self._widths - 1
        counts = list(enumerate(self._draft_rows.rows_by_position, 1))
        tokens = np.concatenate([firsts, *(firsts[self.rows[:count]] + position for position, count in counts)])
        return tokens, np.concatenate([slots, *(self._slots[:count] for _, count in counts)])

    def set_logits(self, logits: Tensor) -> None:
        """Keeps the draft tokens' logits, and rolls the rows' lengths back as if each had computed one token."""
        self._scores = torch.empty(logits.shape, device=logits.device).copy_(logits)
        surplus = upload(1 - self._widths, logits.device)
        self._spec.input_batch.tables.lengths.index_add_(0, self._draft_rows.slots, surplus)

    def verify(self, chosen: Tensor) -> None:
        """Accepts draft tokens while they match the sampled ones. After a rejection, a row uses the scratch slot."""
        spec, tables, counts = self._spec, self._spec.input_batch.tables, self._draft_rows.rows_by_position
        kernels, chosen = spec.executor.kernels, chosen.index_select(0, upload(self.rows, chosen.device))
        for position, (count, scores) in enumerate(zip(counts, self._scores.split(counts), strict=True)):
            accepted = chosen[:count, 1] * (chosen[:count, 0] == self._drafts[:count, position])
            tables.lengths.index_add_(0, self._draft_rows.slots[:count], accepted)
            slots = self._draft_rows.slots[:count].masked_fill(accepted == 0, spec.input_batch.scratch_slot)
            chosen, token_scores = chosen.new_empty(count, 2), None
            if spec.sampling:
                token_scores = spec.logprobs.score_tokens(scores, self._slots[:count])
                kernels.select(scores, slots, tables, spec.sampling, chosen)
            spec.executor.ranks.broadcast(chosen)
            kernels.record(tables, slots, chosen)
            if token_scores:
                token_scores.take_chosen(chosen)
            self._sampled.append((download(chosen), token_scores))
        if spec.executor.recurrent:
            spec.executor.recurrent.commit(kernels, self._step, self._lengths_before)
        if spec.proposer:
            spec.proposer.commit(self._draft_rows, self._lengths_before)

    def add_to(self, result: StepResult) -> None:
        """Adds accepted tokens to the finished step's result, and takes rejected ones off the host's length bounds."""
        counts, firsts = codec.unpack(result.counts), iter(codec.unpack(result.tokens))
        tokens = [[next(firsts)] if count else [] for count in counts]
        for chosen, token_scores in self._sampled:
            scores = token_scores.by_row() if token_scores else {}
            for index, (row, (token, count)) in enumerate(zip(self.rows.tolist(), chosen.tolist(), strict=False)):
                tokens[row] += [token] * count
                if count and index in scores:
                    result.scores[row] += scores[index]
        result.counts, result.tokens = codec.pack(map(len, tokens)), codec.pack(one for own in tokens for one in own)
        batch, gained = self._spec.input_batch, np.array([len(tokens[row]) for row in self.rows], np.int32)
        batch.length_bounds[self._slots] -= (self._widths - gained) * (batch.epochs[self._slots] == self._epochs)
