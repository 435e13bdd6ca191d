"""Runs a stage's part of each step.

Hidden states go forward. Only the last stage samples, and it sends each sequence's new length and token back to every
earlier stage. Such a stage asks for them as soon as it has sent the step on, and waits for them only when a later step
needs them. So all that a stage waits for belongs to a step that the others have been sent, and none can deadlock.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.steps import Step, StepResult
from octavo.worker.device import DeviceEvent, download, upload
from octavo.worker.distributed import StageRanks, Transfer
from octavo.worker.graphs.base import DecodeWork, Graphs
from octavo.worker.input_batch import InputBatch, ints
from octavo.worker.kernels.interface import Ints
from octavo.worker.kv_cache import KVCache
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.model_runner import ModelRunner, PendingStep, StepRows
from octavo.worker.pipeline.images import pass_faults, read_faults
from octavo.worker.pipeline.speculation import StageSpeculation
from octavo.worker.sampling.logprobs import PromptScores
from octavo.worker.sampling.sampler import Sampler
from octavo.worker.spec_decode.proposers import Proposer
from octavo.worker.spec_decode.verifier import DraftTokens

# What goes back for each row: its slot's length and newest token, and in a step with beams its two picks.
_COLUMNS, _PICK_COLUMNS = 2, 6


@dataclass
class PassedStep:
    """A step that an earlier stage has launched. Its reply is empty, and goes to nobody."""

    step_id: int
    event: DeviceEvent

    def done(self) -> bool:
        return self.event.query()

    def reply(self) -> StepResult:
        self.event.synchronize()
        return StepResult(self.step_id, b"", b"", b"")


@dataclass
class _StepWithImages:
    """The last stage's step, which also reports the images that the first stage could not encode."""

    launched: PendingStep
    keys: list[bytes]
    faults: Tensor

    def done(self) -> bool:
        return self.launched.done()

    def reply(self) -> StepResult:
        result = self.launched.reply()
        result.image_faults = read_faults(self.keys, self.faults)
        return result


@dataclass
class _AwaitedTokens:
    """What the last stage will send back for one step."""

    step_number: int
    slots: Ints
    # Those of the slots that have not been freed since.
    live: set[int]
    transfer: Transfer
    drafts: DraftTokens | None


class StageRunner(ModelRunner):
    """What all stages do alike. `width` is that of the hidden states between them."""

    def __init__(
        self, executor: ModelExecutor, input_batch: InputBatch, kv_cache: KVCache, graphs: Graphs, width: int
    ) -> None:
        super().__init__(executor, input_batch, kv_cache, graphs)
        assert isinstance(executor.ranks, StageRanks)
        self._ranks, self._width = executor.ranks, width
        self._prefill_ends = np.zeros(input_batch.size, np.int32)
        self._faults = torch.empty(0)

    def speculate(self, proposer: Proposer | None) -> None:
        """Only the first rank of the first stage has a proposer."""
        sampling = self._sampler.tables if self._sampler else None
        parts = (self.executor, self.input_batch, self._logprobs, proposer, sampling, self.masks)
        self.speculation = StageSpeculation(*parts, self._ranks)

    def forget_sequences(self) -> None:
        self._ranks.begin_step(0)
        super().forget_sequences()

    def _apply(self, step: Step) -> dict[bytes, str]:
        self._ranks.begin_step(step.unanswered_steps)
        faults = super()._apply(step)
        for new in step.admissions:
            self._prefill_ends[new.slots] = [new.length(seq) for seq in new.seqs]
        if step.image_work:
            self._faults = pass_faults(self._ranks, [work.key for work in step.image_work], faults)
        return faults

    def _forward(self, rows: StepRows) -> PromptScores | None:
        if (received := self.executor.received) is not None:
            self._ranks.receive_into(received[: (tokens := int(rows.counts.sum()))])
            received[tokens : len(rows.padded)].zero_()
        return super()._forward(rows)

    def _sampling_rows(self, rows: StepRows) -> Ints:
        """The rows that gain a token. Every stage finds the same, since lengths are exact in prefill."""
        return np.flatnonzero(rows.starts + rows.counts >= self._prefill_ends[rows.slots]).astype(np.int32)


class LastStageRunner(StageRunner):
    def launch(self, step: Step) -> PendingStep | _StepWithImages:  # type: ignore[override]
        launched: PendingStep = super().launch(step)
        if not step.image_work:
            return launched
        return _StepWithImages(launched, [work.key for work in step.image_work], self._faults)

    def _sample(self, rows: StepRows, prompt_scores: PromptScores | None) -> PendingStep:
        launched, tables = super()._sample(rows, prompt_scores), self.input_batch.tables
        if len(sampling := self._sampling_rows(rows)):
            places, slots = upload(np.stack([sampling, rows.slots[sampling]]), self.device)
            lengths = tables.lengths[slots]
            columns = [lengths[:, None], tables.tokens[slots, lengths, None]]
            if self._beams.any_beam(rows.slots[sampling]):
                columns.append(self._picks[places].flatten(1))
            self._ranks.send_back(torch.cat(columns, dim=1))
        return launched


class EarlierStageRunner(StageRunner):
    """Any stage but the last."""

    samples = False

    def __init__(
        self, executor: ModelExecutor, input_batch: InputBatch, kv_cache: KVCache, graphs: Graphs, width: int
    ) -> None:
        super().__init__(executor, input_batch, kv_cache, graphs, width)
        # A decode graph leaves its hidden states in this fixed buffer.
        self._decoded = torch.empty((input_batch.size, width), dtype=executor.dtype, device=self.device)
        self._mixed: Tensor | None = None
        self._steps = 0
        self._awaited: deque[_AwaitedTokens] = deque()
        # Steps with draft tokens whose rows' gains are on their way to the host.
        self._verified: deque[tuple[DraftTokens, Tensor, DeviceEvent]] = deque()

    def speculate(self, proposer: Proposer | None) -> None:
        if proposer:  # a draft model samples with each sequence's own parameters
            self._sampler = Sampler(self.input_batch.tables, self.executor.vocab_size)
        super().speculate(proposer)

    def prepare_capture(self) -> list[tuple[DecodeWork, bool]]:
        return super().prepare_capture()[:1]

    def forget_sequences(self) -> None:
        self.catch_up(0)
        self._verified.clear()
        super().forget_sequences()

    @torch.inference_mode()
    def catch_up(self, unanswered_steps: int) -> None:
        """Takes the tokens of all steps but the latest few."""
        while self._awaited and self._awaited[0].step_number <= self._steps - unanswered_steps:
            self._take_tokens(self._awaited.popleft())

    def finish_states(self) -> None:
        """Brings every accepted draft token into the recurrent states, so that no page changes between steps."""
        if self._has_states and (drafted := [one.step_number for one in self._awaited if one.drafts]):
            self.catch_up(self._steps - drafted[-1])

    def _apply(self, step: Step) -> dict[bytes, str]:
        freed, used = set(ints(step.freed_slots).tolist()), set(ints(step.slots).tolist())
        may_lag = step.unanswered_steps
        for awaited in self._awaited:
            # Accepted draft tokens must reach a recurrent state before its pages have another owner.
            must_commit = awaited.drafts and self._has_states and not awaited.live.isdisjoint(freed)
            if must_commit or not (awaited.live - freed).isdisjoint(used):
                may_lag = min(may_lag, self._steps - awaited.step_number)
        self.catch_up(may_lag)
        for awaited in self._awaited:
            awaited.live -= freed
        while self._verified and self._verified[0][2].query():
            drafts, gains, _ = self._verified.popleft()
            drafts.shorten_bounds(gains.numpy())
        self._steps += 1
        return super()._apply(step)

    @property
    def _has_states(self) -> bool:
        return self.input_batch.states.pages.shape[1] > 0

    def _forward_decode(self, rows: int, with_adapters: bool) -> None:
        batch, hidden_states = self._run_decode(rows, with_adapters)
        batch.kernels.run_in_torch(Tensor.copy_, self._decoded[:rows], hidden_states)

    def _forward_mixed(self, rows: StepRows) -> None:  # type: ignore[override]
        _, self._mixed, _ = self._run_mixed(rows)

    def _sample(self, rows: StepRows, prompt_scores: PromptScores | None) -> PassedStep:  # type: ignore[override]
        """Leaves the sampling to the last stage."""
        hidden_states, self._mixed = self._decoded[: len(rows.slots)] if self._mixed is None else self._mixed, None
        self._ranks.send_on(self._decoded.new_empty(len(hidden_states), self._width).copy_(hidden_states))
        if len(slots := rows.slots[self._sampling_rows(rows)]):
            shape = (len(slots), _COLUMNS + _PICK_COLUMNS * self._beams.any_beam(slots))
            transfer = self._ranks.await_tokens(self._chosen.new_empty(shape))
            if rows.drafts:
                rows.drafts.keep_inputs()
            self._awaited.append(_AwaitedTokens(self._steps, slots, set(slots.tolist()), transfer, rows.drafts))
        return PassedStep(rows.step.id, DeviceEvent(self.device))

    def _take_tokens(self, awaited: _AwaitedTokens) -> None:
        values, slots, tables = awaited.transfer.wait(), awaited.slots, self.input_batch.tables
        if not awaited.live:
            return
        if len(awaited.live) < len(slots):
            kept = np.flatnonzero(np.isin(slots, list(awaited.live)))
            values, slots = values.index_select(0, upload(kept, self.device)), slots[kept]
        own = upload(slots, self.device)
        tables.lengths.index_put_((own,), values[:, 0])
        tables.tokens.index_put_((own, values[:, 0]), values[:, 1])
        if values.shape[1] > _COLUMNS:
            picks = values[:, _COLUMNS:].clone(memory_format=torch.contiguous_format).view(-1, 2, 3)
            self.executor.kernels.reorder_beams(own, tables, self._beams.tables, picks)
        if drafts := awaited.drafts:
            drafts.commit()
            self._verified.append((drafts, download(drafts.gains()), DeviceEvent(self.device)))
