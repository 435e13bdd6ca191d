"""Runs a pooling model's steps. As in generation, `launch` only queues work on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo.protocol.messages.steps import NO_TOKEN, Step, StepResult
from octavo.protocol.transport import codec
from octavo.worker.device import DeviceEvent, download, upload
from octavo.worker.graphs.base import Graphs
from octavo.worker.input_batch import InputBatch, ints
from octavo.worker.kernels.interface import Inputs, Ints, PageTables, Rows
from octavo.worker.kv_cache import KVCache
from octavo.worker.layers import Batch
from octavo.worker.layers.heads import HeadLayer
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.model_runner import ModelRunner
from octavo.worker.models.encoder import Encoder
from octavo.worker.pooling.pooler import Pooler


@dataclass
class PendingRows:
    """A step that has been launched. `values` will hold a row for each input that it finishes."""

    step_id: int
    epochs: Ints
    finishes: NDArray[np.bool_]
    values: Tensor
    event: DeviceEvent

    def done(self) -> bool:
        return self.event.query()

    def reply(self) -> StepResult:
        """A finished input counts as having gained one token, which says only whether its row is finite."""
        self.event.synchronize()
        values = self.values.numpy()
        tokens = np.where(np.isfinite(values).all(axis=1), 0, NO_TOKEN).astype(np.int32)
        result = StepResult(self.step_id, self.epochs.tobytes(), codec.pack(self.finishes.tolist()), tokens.tobytes())
        result.pooled = dict(zip(np.flatnonzero(self.finishes).tolist(), map(np.ndarray.tobytes, values), strict=True))
        return result


class PoolingRunner(ModelRunner):
    """For a decoder, whose inputs are prefilled as prompts are. It has no sampler, and no graphs of decode steps."""

    def __init__(
        self,
        executor: ModelExecutor,
        input_batch: InputBatch,
        kv_cache: KVCache,
        graphs: Graphs,
        pooler: Pooler,
        head: Sequence[HeadLayer],
    ) -> None:
        self.executor, self.input_batch, self.kv_cache, self.graphs = executor, input_batch, kv_cache, graphs
        self.device, self.masks, self.speculation = input_batch.tables.lengths.device, None, None
        self._pooler, self._head, self._finish = pooler, head, graphs.compile(executor.model.final_states)

    @torch.inference_mode()
    def launch(self, step: Step) -> PendingRows:  # type: ignore[override]
        self._admit(step)
        slots, epochs, starts, counts, batch, hidden_states = self._run(step)
        self._pooler.add(slots, starts, counts, partial(self._final_states, batch, hidden_states, slots.repeat(counts)))
        finishes = starts + counts == self._pooler.lengths[slots]
        values = self._pooler.vectors(slots[finishes])
        for layer in self._head:
            values = layer(values)
        return PendingRows(step.id, epochs, finishes, download(values), DeviceEvent(self.device))

    def _admit(self, step: Step) -> None:
        self.executor.adapters.load(step.adapter_loads)
        if step.admissions:
            self.executor.admit(step.admissions)
            self._pooler.admit(step.admissions)

    def _run(self, step: Step) -> tuple[Ints, Ints, Ints, Ints, Batch, Tensor]:
        """Returns each row's slot, epoch, first position and number of tokens, and then the pass's results."""
        self.input_batch.apply(step)
        slots, counts = ints(step.slots), ints(step.counts)
        starts = self.input_batch.length_bounds[slots]
        self.input_batch.length_bounds[slots] += counts
        rows = Rows(upload(slots, self.device), self._query_starts(counts), 0, counts, starts + counts)
        results = self.executor.run(rows, None, self.executor.adapters.plan(slots, counts))
        return slots, self.input_batch.epochs[slots], starts, counts, *results

    def _query_starts(self, counts: Ints) -> Tensor:
        return upload(np.cumsum([0, *counts.tolist()], dtype=np.int32), self.device)

    def _final_states(self, batch: Batch, hidden_states: Tensor, owners: Ints, places: NDArray[np.int64]) -> Tensor:
        if len(places) < len(owners):
            hidden_states = hidden_states.index_select(0, upload(places, self.device))
            batch = replace(
                batch, apply_lora=self.executor.adapters.plan(owners[places], np.ones(len(places), np.int32))
            )
        states: Tensor = self._finish(batch, hidden_states)
        return states


class EncoderRunner(PoolingRunner):
    """For an encoder. Each input runs whole in the step that admits it, so the scheduler gives it no pages.

    All layers write their KV to the same few pages, in which a step's inputs lie one after another.
    """

    def _run(self, step: Step) -> tuple[Ints, Ints, Ints, Ints, Batch, Tensor]:
        model, tables, news = self.executor.model, self.input_batch.tables, step.admissions
        assert isinstance(model, Encoder)
        columns = [(new.seqs[0].slot, new.seqs[0].epoch, new.prompt_tokens) for new in news]
        slots, epochs, counts = np.array(columns, np.int32).T
        page_counts = -(-counts // tables.page_tokens)
        first_pages = page_counts.cumsum() - page_counts
        pages = (first_pages[None, :, None] + np.arange(tables.pages.shape[2])).astype(np.int32)
        gaps = first_pages * tables.page_tokens - (counts.cumsum() - counts)
        by_token = (
            ints(b"".join(new.prompt for new in news)),
            np.concatenate([model.positions(ints(new.prompt), new.pooling.second_segment) for new in news]),
            (np.arange(counts.sum()) + gaps.repeat(counts))[None],
        )
        in_order = upload(np.arange(len(news), dtype=np.int32), self.device)
        results = self.executor.run_encoder(
            Rows(in_order, self._query_starts(counts), 0, counts, counts),
            PageTables(upload(counts, self.device), upload(pages, self.device), tables.page_tokens),
            Inputs(*(upload(part, self.device) for part in by_token)),
            self.executor.adapters.plan(slots, counts),
        )
        return slots, epochs, np.zeros_like(counts), counts, *results
