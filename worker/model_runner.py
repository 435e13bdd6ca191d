"""Runs steps. `launch` only queues work on the device, so the next step can be launched before this one ends."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.steps import Step, StepResult
from octavo.worker.device import DeviceEvent, download, upload
from octavo.worker.graphs.base import DecodeWork, Graphs
from octavo.worker.input_batch import InputBatch, ints
from octavo.worker.kernels.interface import Ints, Rows
from octavo.worker.kv_cache import KVCache
from octavo.worker.layers import Batch
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.offload.store import PageStore
from octavo.worker.sampling.beams import Beams
from octavo.worker.sampling.grammar_masks import GrammarMasks, MaskReport
from octavo.worker.sampling.logprobs import Logprobs, PromptScores, TokenScores
from octavo.worker.sampling.sampler import Sampler
from octavo.worker.spec_decode.proposers import Proposer
from octavo.worker.spec_decode.verifier import DraftTokens, Speculation
from octavo.worker.vision.encoder import StepImages


class StepRows(NamedTuple):
    """A step's rows on the host. The counts include draft tokens."""

    step: Step
    slots: Ints
    starts: Ints
    counts: Ints
    # The slots, and then the scratch slot for each row that a graph adds.
    padded: Ints
    drafts: DraftTokens | None
    images: StepImages | None


@dataclass
class PendingStep:
    """A step that has been launched, with the host copies that will hold its results."""

    step_id: int
    epochs: Ints
    chosen: Tensor
    picks: Tensor | None
    token_scores: TokenScores | None
    prompt_scores: PromptScores | None
    masks: MaskReport | None
    drafts: DraftTokens | None
    event: DeviceEvent
    image_faults: dict[bytes, str] = field(default_factory=dict)

    def done(self) -> bool:
        return self.event.query()

    def tokens_by_row(self) -> list[list[int]]:
        self.event.synchronize()
        tokens = [[token] * count for token, count in self.chosen.tolist()]
        return self.drafts.add_tokens(tokens) if self.drafts else tokens

    def reply(self) -> StepResult:
        self.event.synchronize()
        tokens, counts = self.chosen.numpy().T
        result = StepResult(
            self.step_id,
            self.epochs.tobytes(),
            counts.tobytes(),
            tokens[counts > 0].tobytes(),
            self.token_scores.by_row() if self.token_scores else {},
            self.prompt_scores.by_row() if self.prompt_scores else {},
            b"" if self.picks is None else self.picks.numpy().tobytes(),
            self.token_scores.picked_by_row() if self.token_scores else {},
            image_faults=self.image_faults,
        )
        if self.masks:
            result.grammar_faults, result.slow_masks_s = self.masks.faults, self.masks.excess_s
        if self.drafts:
            self.drafts.add_to(result, self.tokens_by_row())
        return result


class ModelRunner:
    """Runs a step from start to end: updates the input batch, runs the model, and samples."""

    page_store: PageStore | None = None
    # False in a pipeline's earlier stages.
    samples = True

    def __init__(self, executor: ModelExecutor, input_batch: InputBatch, kv_cache: KVCache, graphs: Graphs) -> None:
        self.executor, self.input_batch, self.kv_cache, self.graphs = executor, input_batch, kv_cache, graphs
        self.device = input_batch.tables.lengths.device
        has_encoder, is_first_rank = executor.encoder_inputs is not None, executor.ranks.is_first_rank and self.samples
        self._sampler = Sampler(input_batch.tables, executor.vocab_size, has_encoder) if is_first_rank else None
        self.masks = GrammarMasks(executor.vocab_size, self.device) if is_first_rank else None
        self._logprobs = Logprobs(input_batch.tables)
        self._beams = Beams(input_batch.tables)
        self.speculation: Speculation | None = None
        # Fixed buffers, which graphs read and write. They carry a step through the forward pass and sampling.
        most_rows = input_batch.size
        self._row_slots = torch.full((most_rows,), input_batch.scratch_slot, dtype=torch.int32, device=self.device)
        self._single_starts = torch.arange(most_rows + 1, dtype=torch.int32, device=self.device)
        columns = executor.vocab_size if is_first_rank else 0
        self._scores = torch.empty((most_rows, columns), dtype=torch.float32, device=self.device)
        self._chosen = torch.zeros((most_rows, 2), dtype=torch.int32, device=self.device)
        self._picks = torch.zeros((most_rows, 2, 3), dtype=torch.int32, device=self.device)

    def speculate(self, proposer: Proposer | None) -> None:
        """Turns on speculative decoding. Only rank 0 has a proposer."""
        sampling = self._sampler.tables if self._sampler else None
        self.speculation = Speculation(self.executor, self.input_batch, self._logprobs, proposer, sampling, self.masks)

    def prepare_capture(self) -> list[tuple[DecodeWork, bool]]:
        """Pads the fixed buffers. Returns a decode step's halves, each with whether it has an optional feature."""
        self._load_decode(np.full(len(self._row_slots), self.input_batch.scratch_slot, np.int32))
        return [(self._forward_decode, self.executor.adapters.count > 0), (self._select, True)]

    @torch.inference_mode()
    def launch(self, step: Step) -> PendingStep:
        faults = self._apply(step)
        slots, counts = ints(step.slots), ints(step.counts)
        if not len(slots):  # the step only encodes
            nothing = torch.empty((0, 2), dtype=torch.int32)
            return PendingStep(step.id, slots, nothing, None, None, None, None, None, DeviceEvent(self.device), faults)
        starts = self.input_batch.length_bounds[slots]
        drafts = self.speculation.begin(step, slots, starts, counts) if self.speculation else None
        counts = drafts.counts if drafts else counts
        self.input_batch.length_bounds[slots] += counts
        padded = np.full(self.graphs.padded_rows(len(slots)), self.input_batch.scratch_slot, np.int32)
        padded[: len(slots)] = slots
        images = self.executor.images.gather(slots, starts, counts) if self.executor.images else None
        rows = StepRows(step, slots, starts, counts, padded, drafts, images)
        launched = self._sample(rows, self._forward(rows))
        launched.image_faults = faults
        return launched

    def _apply(self, step: Step) -> dict[bytes, str]:
        """Takes the step's changes, and does its encoding. Returns why any images failed."""
        if self.masks:
            self.masks.update(step)
        self.executor.adapters.load(step.adapter_loads)
        self.input_batch.apply(step)
        if step.admissions:
            for part in (self.executor, self._logprobs, self._beams, self._sampler, self.speculation):
                if part:
                    part.admit(step.admissions)
        if self.executor.chunked_encoder:
            self.executor.chunked_encoder.apply(step)
        return self.executor.images.apply(step) if self.executor.images else {}

    def _forward(self, rows: StepRows) -> PromptScores | None:
        can_replay = self.graphs.replays_decode and rows.counts.max() == 1 and not rows.images
        if can_replay and not self._logprobs.prompt_rows(rows.slots, rows.starts):
            self.graphs.replay(self._forward_decode, len(rows.padded), self._load_decode(rows.padded))
            return None
        self._row_slots[: len(rows.padded)] = upload(rows.padded, self.device)
        return self._forward_mixed(rows)

    def _sample(self, step_rows: StepRows, prompt_scores: PromptScores | None) -> PendingStep:
        step, slots, starts, counts, padded, drafts, _ = step_rows
        rows, with_beams = len(slots), self._beams.any_beam(slots)
        token_scores = self._logprobs.score_tokens(self._scores, slots) if self._sampler else None
        masks = self.masks.apply(self._scores, slots, starts + counts) if self.masks else None
        self.graphs.replay(self._select, len(padded), with_beams)
        if token_scores:
            if with_beams:
                token_scores.take_picks(self._picks, self._beams.places(slots))
            token_scores.take_chosen(self._chosen)
        if drafts:
            drafts.verify(self._chosen, self.masks if masks else None)
        chosen, picks = download(self._chosen[:rows]), download(self._picks[:rows]) if with_beams else None
        epochs = self.input_batch.epochs[slots]
        scores = (token_scores, prompt_scores)
        launched = PendingStep(step.id, epochs, chosen, picks, *scores, masks, drafts, DeviceEvent(self.device))
        if self.masks and masks:
            self.masks.set_pending_tokens(launched.tokens_by_row)
        return launched

    def forget_sequences(self) -> None:
        """Drops every sequence. It raises if the device is unusable, as it is after an illegal memory access."""
        if self.page_store:
            self.page_store.note_failed_step()
        self.input_batch.clear()
        if self.masks:
            self.masks.forget_sequences()
        if self.executor.chunked_encoder:
            self.executor.chunked_encoder.forget_sequences()
        if self.executor.images:
            self.executor.images.forget_sequences()
        DeviceEvent(self.device).synchronize()

    @torch.inference_mode()
    def clear_results(self) -> None:
        """Zeroes the output buffers, so that a graph that writes nothing cannot pass a check on stale results."""
        for buffer in (self._scores, self._chosen, self._picks):
            buffer.zero_()

    def _load_decode(self, slots: Ints) -> bool:
        """Fills the buffers that a forward graph reads, and returns whether it must be one with adapters."""
        self._row_slots[: len(slots)] = upload(slots, self.device)
        if self.executor.encoder_inputs:
            self.executor.encoder_inputs.cross_attention_rows(slots, np.ones_like(slots), len(slots))
        if with_adapters := self.executor.adapters.any_adapted(slots):
            self.executor.adapters.fill_graph_buffers(slots)
        return with_adapters

    def _forward_decode(self, rows: int, with_adapters: bool) -> None:
        """The forward pass for one token a row. It uses no lengths from the host, so it can be captured."""
        batch, hidden_states = self._run_decode(rows, with_adapters)
        batch.kernels.run_in_torch(Tensor.copy_, self._scores[:rows], self.executor.logits(batch, hidden_states))

    def _run_decode(self, rows: int, with_adapters: bool) -> tuple[Batch, Tensor]:
        ones, encoder_inputs = np.ones(rows, np.int32), self.executor.encoder_inputs
        bounds = ones * self.input_batch.tables.tokens.shape[1]
        return self.executor.run(
            Rows(self._row_slots[:rows], self._single_starts[: rows + 1], rows, ones, bounds),
            encoder_inputs.rows_for_graph(rows) if encoder_inputs else None,
            self.executor.adapters.plan_for_graph(rows) if with_adapters else None,
        )

    def _run_mixed(self, step_rows: StepRows) -> tuple[Batch, Tensor, Tensor]:
        """Also returns where each row's tokens start."""
        step, slots, starts, counts, _, _, images = step_rows
        rows, decode_rows, encoder_inputs = len(slots), step.decode_rows, self.executor.encoder_inputs
        query_starts = upload(np.cumsum([0, *counts.tolist()], dtype=np.int32), self.device)
        batch, hidden_states = self.executor.run(
            Rows(self._row_slots[:rows], query_starts, decode_rows, counts, starts + counts),
            encoder_inputs.cross_attention_rows(slots, counts, decode_rows) if encoder_inputs else None,
            self.executor.adapters.plan(slots, counts),
            images=images,
        )
        return batch, hidden_states, query_starts

    def _forward_mixed(self, step_rows: StepRows) -> PromptScores:
        _, slots, starts, counts, _, drafts, _ = step_rows
        rows, (batch, hidden_states, query_starts) = len(slots), self._run_mixed(step_rows)
        logits = partial(self.executor.logits_of, batch)
        if drafts:
            tokens, owners = drafts.scored_tokens(counts.cumsum() - 1, slots)
            scores = logits(hidden_states.index_select(0, upload(tokens, self.device)), owners)
            drafts.set_logits(scores[rows:])
        else:
            scores = logits(hidden_states.index_select(0, query_starts[1:] - 1), slots)
        self._scores[:rows] = scores[:rows]
        return self._logprobs.score_prompts(logits, hidden_states, slots, starts, counts)

    def _select(self, rows: int, with_beams: bool) -> None:
        """Samples and records tokens. Beams take the sampler's logits processors, and then replace its tokens."""
        kernels, ranks = self.executor.kernels, self.executor.ranks
        tables, beams = self.input_batch.tables, self._beams.tables
        slots, scores = self._row_slots[:rows], self._scores[:rows]
        chosen, picks = self._chosen[:rows], self._picks[:rows]
        if self._sampler:
            if with_beams:
                kernels.prepare_beams(scores, slots, tables, self._sampler.tables, beams)
            kernels.select(scores, slots, tables, self._sampler.tables, chosen)
        ranks.broadcast(chosen)
        kernels.record(tables, slots, chosen)
        if with_beams:
            if self._sampler:
                kernels.pick_beams(scores, slots, tables, self._sampler.tables, beams, picks)
            ranks.broadcast(picks)
            kernels.reorder_beams(slots, tables, beams, picks)
