"""A model with its cache: runs rows of tokens through it, and gives back hidden states and logits."""

import torch
from torch import Tensor

from octavo.worker.kernels.interface import Kernels, Keys, Rows, SlotTables
from octavo.worker.layers.ops import Ops
from octavo.worker.layers.ranks import Ranks
from octavo.worker.models.decoder import Decoder


class Network:
    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        ranks: Ranks,
        tables: SlotTables,
        rope_table: Tensor | None,
        dtype: torch.dtype,
        vocab_size: int,
    ) -> None:
        self.kernels, self.ranks, self.vocab_size = kernels, ranks, vocab_size
        self._model, self._tables, self._rope_table, self._dtype = model, tables, rope_table, dtype
        self._caches: list[Tensor] = []
        rule = model.blocks[0].attention.rule
        self._cell_shape = (2, rule.kv_heads, rule.head_dim)
        self.layer_token_bytes = 2 * rule.kv_heads * rule.head_dim * dtype.itemsize
        self.token_bytes = len(model.blocks) * self.layer_token_bytes

    def allocate_cache(self, pages: int) -> None:
        """Adds the scratch page. The memory is left as found: no kernel reads a cell before writing it."""
        self._caches = []
        shape = (len(self._model.blocks), (pages + 1) * self._tables.page_tokens, *self._cell_shape)
        self._caches = list(torch.empty(shape, dtype=self._dtype, device=self._tables.lengths.device))

    def run(self, rows: Rows) -> tuple[Ops, Tensor]:
        """Advances the rows' slots, and returns a hidden state for every token."""
        tables = self._tables
        inputs = self.kernels.advance(tables, rows)
        turns = None if self._rope_table is None else self._rope_table.index_select(0, inputs.positions)
        attend = self.kernels.plan_attention(rows, Keys(tables.lengths, tables.pages, tables.page_tokens))
        ops = Ops(self.kernels, self.ranks, self._dtype, inputs, turns, self._caches, attend)
        return ops, self._model.hidden_states(ops)

    def logits(self, ops: Ops, hidden_states: Tensor) -> Tensor:
        return self.ranks.join_columns(self._model.logits(ops, hidden_states))[:, : self.vocab_size]
