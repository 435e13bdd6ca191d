"""Verifies draft tokens one position at a time with the ordinary sampler, so speculation changes no output."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.steps import NO_TOKEN, Admission, Step, StepResult
from octavo.protocol.transport import codec
from octavo.worker.device import download, download_now, upload
from octavo.worker.input_batch import InputBatch
from octavo.worker.kernels.interface import Ints, Rows, SamplingTables
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.sampling.grammar_masks import GrammarMasks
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
    masks: GrammarMasks | None

    def admit(self, admissions: list[Admission]) -> None:
        if self.proposer:
            self.proposer.admit(admissions)

    def begin(self, step: Step, slots: Ints, starts: Ints, counts: Ints) -> "DraftTokens | None":
        """Proposes the step's draft tokens, or returns None if it has none. Call it before the model runs."""
        known, widths = self._use_spare_tokens(step, slots, starts, counts) if step.spare_tokens else ({}, counts)
        has_drafts = step.decode_rows < sum(widths.tolist()[: step.decode_rows])
        if not (has_drafts or isinstance(self.proposer, DraftModelProposer)):
            return None
        device = self.input_batch.tables.lengths.device
        query_starts = upload(np.cumsum([0, *widths], dtype=np.int32), device)
        rows = Rows(upload(slots, device), query_starts, step.decode_rows, widths, starts + widths)
        drafts = DraftTokens(self, rows, slots, known, widths - counts)
        return drafts if has_drafts else None

    def share(self, values: Tensor) -> None:
        """Gives every rank the values of the one that proposes."""
        self.executor.ranks.broadcast(values)

    def _use_spare_tokens(
        self, step: Step, slots: Ints, starts: Ints, counts: Ints
    ) -> tuple[dict[int, list[int]], Ints]:
        """Returns the draft tokens that rank 0's host knows, by row, and the rows' counts with room for them."""
        known, widths = self._extend(step, slots, starts, counts)
        if not self.executor.ranks.is_single:
            widths = self.executor.ranks.broadcast_ints(widths, self.input_batch.tables.lengths.device)
        return known, widths

    def _extend(self, step: Step, slots: Ints, starts: Ints, counts: Ints) -> tuple[dict[int, list[int]], Ints]:
        known, widths = {}, counts
        if self.proposer:
            own_slots, own_counts = slots.tolist(), counts.tolist()
            rooms = {row: own_counts[row] - 1 + spare for row, spare in step.spare_tokens.items()}
            forced = self.masks.forced_tokens(slots, starts, counts, rooms) if self.masks else {}
            for row, room in rooms.items():
                if tokens := self.proposer.extend(own_slots[row], forced.get(row, []), room, step.decode_rows):
                    known[row], own_counts[row] = tokens, max(own_counts[row], 1 + len(tokens))
            if known:
                widths = np.array(own_counts, np.int32)
        return known, widths


class DraftTokens:
    """One step's draft tokens. Creating it writes them after each row's newest token, where the model reads them.

    `known` has some rows' first draft tokens, and `used_spare` says by how much each row has been widened for them.
    """

    def __init__(
        self, spec: Speculation, step: Rows, slots: Ints, known: dict[int, list[int]], used_spare: Ints
    ) -> None:
        self._spec, tables, device = spec, spec.input_batch.tables, step.slots.device
        self.counts, self._used_spare = step.counts, used_spare
        wide = np.flatnonzero(step.counts[: step.decode_rows] > 1)
        self.rows = rows = wide[np.argsort(-step.counts[wide], kind="stable")].astype(np.int32)
        self._slots, self._widths, self._epochs = slots[rows], step.counts[rows], spec.input_batch.epochs[slots[rows]]
        rows_by_position = (self._widths[:, None] > np.arange(1, self._widths.max(initial=1))).sum(axis=0).tolist()
        self._draft_rows = DraftRows(rows, upload(self._slots, device), rows_by_position, step.length_bounds[rows])
        drafts = np.full((len(rows), len(rows_by_position)), NO_TOKEN, np.int32)
        for own, tokens in zip(drafts, (known.get(row, ()) for row in rows.tolist()), strict=True):
            own[: len(tokens)] = tokens
        self._drafts = upload(drafts, device)
        self._step, self._lengths_before = step, tables.lengths.clone()
        self._sampled: list[tuple[Tensor, TokenScores | None]] = []
        self._kept_inputs: list[Tensor] = []
        if spec.proposer and spec.sampling:
            spec.proposer.draft(step, self._draft_rows, spec.sampling, self._drafts)
        if rows_by_position:
            spec.share(self._drafts.clamp_(min=0))
            own_slots = self._draft_rows.slots[:, None]
            places = tables.lengths[own_slots] + torch.arange(1, 1 + len(rows_by_position), device=device)
            tables.tokens[own_slots, places.clamp(max=tables.tokens.shape[1] - 1)] = self._drafts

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

    def verify(self, chosen: Tensor, masks: GrammarMasks | None) -> None:
        """Accepts draft tokens while they match the sampled ones. `masks` is for a step with constrained rows."""
        spec, tables, counts = self._spec, self._spec.input_batch.tables, self._draft_rows.rows_by_position
        kernels, chosen = spec.executor.kernels, chosen.index_select(0, upload(self.rows, chosen.device))
        constrained = [place for place, row in enumerate(self.rows.tolist()) if masks and masks.is_constrained(row)]
        for position, (count, scores) in enumerate(zip(counts, self._scores.split(counts), strict=True)):
            slots, before, chosen = self._draft_rows.slots[:count], chosen[:count], chosen.new_empty(count, 2)
            token_scores = None
            if spec.sampling:
                accepted = before[:, 1] * (before[:, 0] == self._drafts[:count, position])
                token_scores = spec.logprobs.score_tokens(scores, self._slots[:count])
                if masks and (constrained := [place for place in constrained if place < count]):
                    constrained = self._mask(masks, scores, before[:, 0], accepted, constrained)
                tables.lengths.index_add_(0, slots, accepted)
                # After a rejection, a row uses the scratch slot, which yields no token.
                live = slots.masked_fill(accepted == 0, spec.input_batch.scratch_slot)
                kernels.select(scores, live, tables, spec.sampling, chosen)
            spec.executor.ranks.broadcast(chosen)
            if not spec.sampling:
                tables.lengths.index_add_(0, slots, chosen[:, 1])
            if chosen.is_cpu and not chosen[:, 1].any():  # a GPU goes on, since asking it would mean waiting
                break
            kernels.record(tables, slots, chosen)
            if token_scores:
                token_scores.take_chosen(chosen)
            self._sampled.append((download(chosen), token_scores))
        self.commit()

    def keep_inputs(self) -> None:
        """Call it after the forward pass if other steps will run before `commit`, as they do in a pipeline."""
        if recurrent := self._spec.executor.recurrent:
            self._kept_inputs = [buffer.clone() for buffer in recurrent.draft_inputs]

    def commit(self) -> None:
        """Call it once the slots' lengths include the accepted tokens."""
        spec = self._spec
        if recurrent := spec.executor.recurrent:
            for buffer, kept in zip(
                recurrent.draft_inputs if self._kept_inputs else (), self._kept_inputs, strict=True
            ):
                buffer.copy_(kept)
            recurrent.commit(spec.executor.kernels, self._step, self._lengths_before)
        if spec.proposer:
            spec.proposer.commit(self._draft_rows, self._lengths_before)

    def gains(self) -> Tensor:
        """How many tokens each row with drafts has gained, once its slot's length includes them."""
        return (self._spec.input_batch.tables.lengths - self._lengths_before)[self._draft_rows.slots]

    def shorten_bounds(self, gains: Ints) -> None:
        """Takes the rejected tokens off the host's length bounds."""
        batch = self._spec.input_batch
        batch.length_bounds[self._slots] -= (self._widths - gains) * (batch.epochs[self._slots] == self._epochs)

    def _mask(
        self, masks: GrammarMasks, scores: Tensor, tokens: Tensor, accepted: Tensor, constrained: list[int]
    ) -> list[int]:
        """Masks one position's scores. Returns the constrained places that go on, and rejects the others' drafts."""
        sampled = download_now(torch.stack([tokens, accepted], dim=1)).tolist()
        right = {place: sampled[place][0] for place in constrained if sampled[place][1]}
        going_on = masks.apply_to_drafts(scores, self.rows[: len(scores)].tolist(), right)
        for place in right.keys() - going_on:
            accepted[place : place + 1].zero_()
        return going_on

    def add_tokens(self, tokens: list[list[int]]) -> list[list[int]]:
        """Takes each row's first token, once the step has finished, and adds those that followed accepted drafts."""
        for chosen, _ in self._sampled:
            for row, (token, count) in zip(self.rows.tolist(), chosen.tolist(), strict=False):
                tokens[row] += [token] * count
        return tokens

    def add_to(self, result: StepResult, tokens: list[list[int]]) -> None:
        """Puts all the rows' tokens in the step's result, and takes rejected ones off the host's length bounds."""
        for position, (_, token_scores) in enumerate(self._sampled, 1):
            for place, scores in token_scores.by_row().items() if token_scores else ():
                if position < len(tokens[row := int(self.rows[place])]):
                    result.scores[row] += scores
        result.counts, result.tokens = codec.pack(map(len, tokens)), codec.pack(one for own in tokens for one in own)
        result.used_spare_tokens = {row: used for row, used in enumerate(self._used_spare.tolist()) if used}
        self.shorten_bounds(np.array([len(tokens[row]) for row in self.rows], np.int32))
