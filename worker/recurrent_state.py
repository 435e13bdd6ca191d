"""Plans how a step's rows use their recurrent states, and updates the states once draft tokens are verified."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo.worker.kernels.interface import Kernels, Rows, SlotTables, StatePlan, StateTables
from octavo.worker.layers.recurrent import RecurrentLayer


class RecurrentLayers:
    """One model's recurrent layers.

    A state cannot be rolled back, so a row with draft tokens leaves its state as it was, and each layer keeps that
    row's inputs. After verification, `commit` runs the accepted tokens through these layers alone.
    """

    def __init__(self, layers: Sequence[RecurrentLayer], slots: SlotTables, tables: StateTables) -> None:
        self._layers, self._slots, self._tables = layers, slots, tables

    def plan(self, kernels: Kernels, rows: Rows, kept: Tensor | None = None) -> StatePlan:
        """Call it before the rows' slots advance. `kept` overrides how many of each row's tokens change its state."""
        decoding = int(rows.counts[: rows.decode_rows].sum())
        plan = kernels.plan_states(self._slots, self._tables, rows, kept)
        return replace(plan, draft_tokens=decoding) if kept is None and decoding > rows.decode_rows else plan

    def allow_drafts(self, most_tokens: int, dtype: torch.dtype) -> None:
        """`most_tokens` bounds the decoding rows of a step that has draft tokens."""
        for layer in self._layers:
            layer.allocate_draft_inputs(most_tokens, dtype, self._slots.lengths.device)

    @property
    def draft_inputs(self) -> list[Tensor]:
        """The buffers in which the layers have kept the last such step's inputs."""
        return [buffer for layer in self._layers for buffer in layer.draft_inputs]

    def commit(self, kernels: Kernels, step: Rows, lengths_before: Tensor) -> None:
        """Brings the states of the step's rows with draft tokens up to their slots' present lengths."""
        count = step.decode_rows
        rows = Rows(
            step.slots[:count], step.query_starts[: count + 1], count, step.counts[:count], step.length_bounds[:count]
        )
        kept = (self._slots.lengths - lengths_before)[rows.slots] * (rows.query_starts.diff() > 1)
        plan = kernels.plan_states(replace(self._slots, lengths=lengths_before), self._tables, rows, kept)
        for layer in self._layers:
            layer.replay(kernels, plan, int(rows.counts.sum()))
