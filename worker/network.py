"""A model with its cache: runs rows of tokens through it, and gives back hidden states and logits."""

from dataclasses import replace

import torch
from torch import Tensor

from octavo.protocol.steps import Admission
from octavo.worker.kernels.interface import Attend, Inputs, Kernels, Keys, Rows, SlotTables
from octavo.worker.layers.ops import Ops
from octavo.worker.layers.ranks import Ranks
from octavo.worker.models.stacks import EncoderDecoder, Model
from octavo.worker.sources import Sources
from octavo.worker.turns import Turns


class Network:
    def __init__(
        self, model: Model, kernels: Kernels, ranks: Ranks, tables: SlotTables, dtype: torch.dtype, vocab_size: int
    ) -> None:
        self.kernels, self.ranks, self.vocab_size = kernels, ranks, vocab_size
        self.turns = Turns(model.attentions, tables)
        self.sources = Sources(tables) if isinstance(model, EncoderDecoder) else None
        self._model, self._tables, self._dtype = model, tables, dtype
        self._keys = Keys(tables.lengths, tables.pages, tables.page_tokens, tables.ancestry)
        self._caches: list[Tensor] = []

    def allocate_cache(self, pages: int) -> None:
        """Adds the scratch page. The memory is left as found: no kernel reads a cell before writing it."""
        self._caches = []
        cells, device = (pages + 1) * self._tables.page_tokens, self._tables.lengths.device
        for rule in (attention.rule for attention in self._model.attentions):
            self._caches.append(torch.empty(cells, 2, rule.kv_heads, rule.head_dim, dtype=self._dtype, device=device))

    def admit(self, admissions: list[Admission]) -> None:
        """Runs the encoder, if there is one, on the inputs whose pages are not filled yet."""
        self.turns.admit(admissions)
        if self.sources and (batch := self.sources.admit(admissions)):
            assert isinstance(self._model, EncoderDecoder)
            rows, inputs = batch
            self._model.encode(self._ops(rows, inputs, self.kernels.plan_attention(rows, self.sources.keys)))

    def run(self, rows: Rows, source_rows: Rows | None) -> tuple[Ops, Tensor]:
        """Advances the rows' slots, and returns a hidden state for every token."""
        ops = self._ops(rows, self.kernels.advance(self._tables, rows), self.kernels.plan_attention(rows, self._keys))
        if self.sources and source_rows:
            ops = replace(ops, attend_source=self.kernels.plan_attention(source_rows, self.sources.keys))
        return ops, self._model.hidden_states(ops)

    def logits(self, ops: Ops, hidden_states: Tensor) -> Tensor:
        return self.ranks.join_columns(self._model.logits(ops, hidden_states))[:, : self.vocab_size]

    def _ops(self, rows: Rows, inputs: Inputs, attend: Attend) -> Ops:
        turns = self.turns.of(rows, inputs.positions)
        return Ops(self.kernels, self.ranks, self._dtype, inputs, turns, self._caches, attend)
