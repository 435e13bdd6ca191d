"""Runs steps. `launch` only queues work on the device, so the next step can be launched before this one ends."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.steps import Step, StepResult
from octavo.worker.device import Fence, download, upload
from octavo.worker.graphs import Capture, Graphs
from octavo.worker.kernels.interface import Ints, Rows
from octavo.worker.network import Network
from octavo.worker.sampler import Sampler
from octavo.worker.scoring import PromptScores, Scoring, TokenScores
from octavo.worker.slots import Slots, ints


@dataclass
class Launched:
    """A step on its way through the device."""

    step_id: int
    epochs: Ints
    chosen: Tensor
    token_scores: TokenScores | None
    prompt_scores: PromptScores | None
    fence: Fence

    def done(self) -> bool:
        return self.fence.passed()

    def reply(self) -> StepResult:
        self.fence.wait()
        tokens, counts = self.chosen.numpy().T
        return StepResult(
            self.step_id,
            self.epochs.tobytes(),
            counts.tobytes(),
            tokens[counts > 0].tobytes(),
            self.token_scores.by_row() if self.token_scores else {},
            self.prompt_scores.by_row() if self.prompt_scores else {},
        )


class Runner:
    def __init__(self, network: Network, slots: Slots) -> None:
        self.network, self.slots = network, slots
        self.device = slots.tables.lengths.device
        self._sampler = Sampler(slots.tables, network.vocab_size) if network.ranks.leads else None
        self._scoring = Scoring(slots.tables)
        self._graphs: Graphs | None = None
        # The fixed buffers through which the host, the forward pass and selection hand over a step.
        most_rows = slots.scratch
        self._row_slots = torch.full((most_rows,), slots.scratch, dtype=torch.int32, device=self.device)
        self._single_starts = torch.arange(most_rows + 1, dtype=torch.int32, device=self.device)
        self._scores = torch.empty((most_rows, network.vocab_size), dtype=torch.float32, device=self.device)
        self._chosen = torch.zeros((most_rows, 2), dtype=torch.int32, device=self.device)

    @torch.inference_mode()
    def capture(self, capture: Capture) -> None:
        """Call it after the cache is allocated: graphs hold its address."""
        self._row_slots.fill_(self.slots.scratch)
        self._graphs = Graphs(capture, len(self._row_slots), self._forward_singles, self._select)

    @torch.inference_mode()
    def launch(self, step: Step) -> Launched:
        self.slots.apply(step)
        if step.admissions:
            self._scoring.admit(step.admissions)
            if self._sampler:
                self._sampler.admit(step.admissions)
        slots, counts = ints(step.slots), ints(step.counts)
        starts = self.slots.length_bounds[slots]
        self.slots.length_bounds[slots] += counts
        rows = len(slots)
        padded = np.full(self._graphs.size_for(rows) if self._graphs else rows, self.slots.scratch, np.int32)
        padded[:rows] = slots
        self._row_slots[: len(padded)] = upload(padded, self.device)

        prompt_scores = None
        if self._graphs and counts.max() == 1 and not self._scoring.prompt_rows(slots, starts):
            self._graphs.forward[len(padded)]()
        else:
            prompt_scores = self._forward_mixed(slots, starts, counts, step.decode_rows)
        token_scores = self._scoring.score_tokens(self._scores, slots) if self._sampler else None
        if self._graphs:
            self._graphs.select[len(padded)]()
        else:
            self._select(rows)
        if token_scores:
            token_scores.take_chosen(self._chosen)
        chosen = download(self._chosen[:rows])
        return Launched(step.id, self.slots.epochs[slots], chosen, token_scores, prompt_scores, Fence(self.device))

    def forget_sequences(self) -> None:
        """Raises if the device is past saving, as it is after an illegal memory access."""
        self.slots.vacate()
        Fence(self.device).wait()

    def _forward_singles(self, rows: int) -> None:
        """One token a row. Nothing in it depends on the host's idea of lengths, so it can be captured."""
        ones = np.ones(rows, np.int32)
        bounds = ones * self.slots.tables.tokens.shape[1]
        ops, hidden_states = self.network.run(
            Rows(self._row_slots[:rows], self._single_starts[: rows + 1], rows, ones, bounds)
        )
        self._scores[:rows] = self.network.logits(ops, hidden_states)

    def _forward_mixed(self, slots: Ints, starts: Ints, counts: Ints, decode_rows: int) -> PromptScores:
        rows = len(slots)
        query_starts = upload(np.cumsum([0, *counts.tolist()], dtype=np.int32), self.device)
        ops, hidden_states = self.network.run(
            Rows(self._row_slots[:rows], query_starts, decode_rows, counts, starts + counts)
        )
        logits = partial(self.network.logits, ops)
        self._scores[:rows] = logits(hidden_states.index_select(0, query_starts[1:] - 1))
        return self._scoring.score_prompts(logits, hidden_states, slots, starts, counts)

    def _select(self, rows: int) -> None:
        kernels, tables = self.network.kernels, self.slots.tables
        slots, chosen = self._row_slots[:rows], self._chosen[:rows]
        if self._sampler:
            kernels.select(self._scores[:rows], slots, tables, self._sampler.tables, chosen)
        self.network.ranks.broadcast(chosen)
        kernels.record(tables, slots, chosen)
