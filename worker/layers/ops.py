"""The operations that a model may use, bound to one step's batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import Activation, Attend, Inputs, Kernels, Norm
from octavo.worker.layers.handles import Attention, Embedding, Linear
from octavo.worker.layers.ranks import Ranks


@dataclass(frozen=True)
class Ops:
    kernels: Kernels
    ranks: Ranks
    dtype: torch.dtype
    inputs: Inputs
    # Each token's row of the RoPE table, or None for a model without RoPE.
    turns: Tensor | None
    caches: Sequence[Tensor]
    attend: Attend

    def embed(self, embedding: Embedding) -> Tensor:
        if self.ranks.alone:
            x = functional.embedding(self.inputs.token_ids, embedding.table).to(self.dtype)
        else:
            ids = self.inputs.token_ids - embedding.first_id
            own = ids.clamp(0, len(embedding.table) - 1)
            x = functional.embedding(own, embedding.table).to(self.dtype)
            x = self.ranks.sum(x.masked_fill_((own != ids)[:, None], 0))
        if embedding.positions is not None:
            x += functional.embedding(self.inputs.positions, embedding.positions)
        return x

    def linear(
        self,
        x: Tensor,
        linear: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """activation(norm(x) @ weight.T + bias), or that product plus `residual`, which it consumes."""
        if norm:
            x = self.kernels.normalize(x, norm)
        if residual is not None and (self.ranks.leads or not linear.partial):
            x = linear.matrix.accumulate(x, residual)
        else:
            x = linear.matrix.multiply(x)
        if linear.partial:
            x = self.ranks.sum(x)
        return self.kernels.activate(x, activation, gated) if activation else x

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        cache, rule = self.caches[attention.layer], attention.rule
        queries = self.kernels.rotate_and_store(qkv, rule, self.turns, attention.qk_norms, cache, self.inputs.cells)
        return self.attend(queries, cache, rule).flatten(1)
