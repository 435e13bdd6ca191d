"""The residual branches that every family is built from. Each takes the stream `x`, and returns it changed."""

from dataclasses import dataclass

from torch import Tensor

from octavo.worker.kernels.interface import Activation, Norm
from octavo.worker.layers.handles import Attention, Linear, Mixture
from octavo.worker.layers.ops import Ops


@dataclass(frozen=True)
class Norms:
    """Where a branch normalises: its input, its own output, or the stream after that is added."""

    input: Norm | None = None
    branch: Norm | None = None
    sum: Norm | None = None


@dataclass(frozen=True)
class _Branch:
    norms: Norms
    into: Linear
    out: Linear

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.join(ops, self.inner(ops, x), x)

    def inner(self, ops: Ops, x: Tensor) -> Tensor:
        raise NotImplementedError

    def join(self, ops: Ops, inner: Tensor, x: Tensor) -> Tensor:
        return ops.linear(inner, self.out, branch_norm=self.norms.branch, residual=x, sum_norm=self.norms.sum)


@dataclass(frozen=True)
class Mlp(_Branch):
    activation: Activation
    gated: bool

    def inner(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(x, self.into, norm=self.norms.input, activation=self.activation, gated=self.gated)


@dataclass(frozen=True)
class SelfAttention(_Branch):
    attention: Attention
    # An MLP that reads the same stream, and not attention's result.
    beside: Mlp | None = None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        mixed = self.inner(ops, x)
        return self.join(ops, mixed, self.beside(ops, x) if self.beside else x)

    def inner(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.attention(ops.linear(x, self.into, norm=self.norms.input), self.attention)


@dataclass(frozen=True)
class CrossAttention(_Branch):
    attention: Attention
    source_kv: Linear

    def remember(self, ops: Ops, encoded: Tensor) -> None:
        ops.store_source(ops.linear(encoded, self.source_kv), self.attention)

    def inner(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.cross_attention(ops.linear(x, self.into, norm=self.norms.input), self.attention)


@dataclass(frozen=True)
class Sparse:
    norm: Norm
    mixture: Mixture

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.experts(x, self.mixture, norm=self.norm)


Branch = SelfAttention | CrossAttention | Mlp | Sparse
