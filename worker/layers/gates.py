"""Multiplying by an activated gate, alone or with the RMSNorm that ends a recurrent layer."""

from functools import partial

import torch
from torch import Tensor

from octavo.worker.distributed import TensorParallel
from octavo.worker.kernels.interface import GateActivation, GatedNorm
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.loader.loader import Loader


class Gate(Layer):
    """x * activation(gates). Either may be some of the columns of a wider tensor."""

    def __init__(self, activation: GateActivation = "identity") -> None:
        self.activation = activation

    def forward(self, x: Tensor, gates: Tensor, batch: Batch) -> Tensor:
        for one in (x, gates):
            self.check_width(one, x.shape[-1])
        return batch.kernels.gate(x, gates, self.activation, None)


class GatedRMSNorm(Layer):
    """An RMSNorm of each `group` of the `size` channels, and a gate. This rank has that `share` of the channels.

    With `norm_before_gate` it is a delta net's, whose groups share one weight. Without, it is Mamba2's, which has a
    weight for each channel. Ranks take whole groups, unless there are fewer groups than ranks.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        size: int,
        group: int,
        share: range,
        eps: float,
        *,
        norm_before_gate: bool,
        activation: GateActivation = "silu",
    ) -> None:
        weight = loader.tensor(f"{name}.weight", group if norm_before_gate else size, dtype=torch.float32)
        own = weight.repeat(size // len(weight))[share.start : share.stop].clone()
        self.params, self.activation = GatedNorm(own, group, eps, norm_before_gate), activation
        self._groups, self._first_group = size // group, share.start // group
        self._spans_ranks = self._groups < loader.shard.ranks

    def forward(self, x: Tensor, gates: Tensor, batch: Batch) -> Tensor:
        for one in (x, gates):
            self.check_width(one, len(self.params.weight))
        if not self._spans_ranks:
            return batch.kernels.gate(x, gates, self.activation, self.params)
        gated = batch.kernels.gate(x, gates, self.activation, None)
        return batch.kernels.run_in_torch(partial(self._normalize_across, batch.ranks), gated)

    def _normalize_across(self, ranks: TensorParallel, x: Tensor) -> Tensor:
        """This rank has part of one group, whose squares it sums with the other ranks'."""
        squares, own = x.new_zeros(len(x), self._groups, dtype=torch.float32), self._first_group
        squares[:, own] = x.float().square().sum(dim=1)
        mean = ranks.all_reduce(squares)[:, own, None] / self.params.group
        return (x * (mean + self.params.eps).rsqrt() * self.params.weight).to(x.dtype)
