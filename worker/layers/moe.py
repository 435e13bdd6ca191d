"""Mixture-of-experts blocks. Every rank holds a share of every expert."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from octavo.worker.kernels.interface import Activation, ClampedSwiGLU, Routing
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.linear import Linear, RowParallelLinear, merge
from octavo.worker.layers.mlp import GATED_NAMES, MLP
from octavo.worker.layers.norm import NormLayer
from octavo.worker.loader.experts import STACKED_NAMES, StoredExperts
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.stored import StoredLinear


class Router(Layer):
    """Chooses each token's `top_k` of `count` experts, and weighs them. `Routing` explains most of the keywords.

    `correction_bias` and `expert_scales` are names of tensors. With `float32`, the logits are computed in that type
    whatever the model's. With a `norm`, it reads the block's input through that norm instead of the block's.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        size: int,
        count: int,
        top_k: int,
        *,
        scoring: Literal["softmax", "sigmoid"] = "softmax",
        renormalize: bool = True,
        eps: float = 1e-20,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int = 1,
        groups_by_best: bool = False,
        correction_bias: str | None = None,
        expert_scales: str | None = None,
        bias: bool = False,
        float32: bool = False,
        norm: NormLayer | None = None,
    ) -> None:
        stored = StoredLinear(loader.prefix + name, size, count, bias, sensitive=True)
        added, factors = (
            loader.tensor(one, count, dtype=torch.float32) if one else None for one in (correction_bias, expert_scales)
        )
        self.count, self.norm = count, norm
        self.gate = Linear(*merge(loader, [(stored, range(count))], float32=float32))
        self.routing = Routing(
            top_k, scoring == "sigmoid", renormalize, eps, scale, groups, top_groups, added, factors, groups_by_best
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """[tokens, 2 * top_k] in float32: the ids of each token's experts, and then their weights."""
        return batch.kernels.route(self.gate(x, batch, norm=self.norm), self.routing)


class FusedMoE(Layer):
    """x + the weighted outputs of the experts that `router` chooses for norm(x), + that of the `shared` experts.

    `StoredExperts` explains `names`, `stacked_names`, `bias`, `transposed` and `interleaved`. `shared` has no norm of
    its own, and `shared_gate` names a layer of one output whose sigmoid scales it. `latent` is the routed experts' own
    width, with the names of the layers that lead to it and back.
    """

    def __init__(
        self,
        loader: Loader,
        size: int,
        inner_size: int,
        activation: Activation | ClampedSwiGLU,
        norm: NormLayer | None,
        router: Router,
        *,
        names: Sequence[str] = GATED_NAMES,
        stacked_names: Sequence[str] = STACKED_NAMES,
        bias: bool = False,
        transposed: bool = False,
        interleaved: bool = False,
        shared: MLP | None = None,
        shared_gate: str | None = None,
        latent: tuple[int, str, str] | None = None,
        latent_bias: bool = False,
    ) -> None:
        def whole(name: str, outputs: int, **options: bool) -> Linear:
            stored = StoredLinear(loader.prefix + name, size, outputs, **options)  # type: ignore[arg-type]
            return Linear(*merge(loader, [(stored, range(outputs))]))

        assert not (latent and shared_gate)
        self.size, self.norm, self.router, self.shared = size, norm, router, shared
        self.shared_gate = whole(shared_gate, 1, sensitive=True) if shared_gate else None
        width, self.latent = size, None
        if latent:
            width, there, back = latent
            # The way back is linear, so each rank takes its own part of the sum through all of it.
            to_hidden = RowParallelLinear(loader, back, width, size, range(width), bias=latent_bias)
            self.latent = (whole(there, width, has_bias=latent_bias), to_hidden)
        stored = StoredExperts(router.count, width, inner_size, names, stacked_names, bias, transposed, interleaved)
        self.experts = stored.load(loader, activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(x, batch, residual=x)

    def output(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        """The experts' output, for a model that has its own way to add it to `x`. It may overwrite `residual`."""
        self.check_width(x, self.size)
        if residual is not None:
            self.check_width(residual, self.size, "residual")
        normed, mix = self.norm(x, batch) if self.norm else x, batch.kernels.mix_experts
        routes = self.router(x if self.router.norm else normed, batch)
        residual = residual if batch.ranks.is_first_rank else None
        if self.latent:
            to_latent, to_hidden = self.latent
            mixed = mix(to_latent(normed, batch), routes, self.experts, None, None, None)
            into = self.shared.partial(normed, batch, residual) if self.shared else residual
            return batch.all_reduce(to_hidden.partial(mixed, batch, into))
        shared = self.shared.partial(normed, batch) if self.shared else None
        gate = self.shared_gate(normed, batch) if self.shared_gate else None
        return batch.all_reduce(mix(normed, routes, self.experts, residual, shared, gate))
