"""The dense feed-forward block. It includes its norm and the residual, and may overwrite its input."""

from collections.abc import Sequence

from torch import Tensor

from octavo.worker.kernels.interface import Activation
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from octavo.worker.layers.norm import NormLayer
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import scaled

GATED_NAMES = ("gate_proj", "up_proj", "down_proj")


class MLP(Layer):
    """x + post_norm(down(activation(up(norm(x))))), where either norm may be absent.

    Three `names` are those of the gate, up and down layers. Two are those of the up and down layers, and with
    `fused_gate` the first of them holds the gate and then the up layer.
    """

    def __init__(
        self,
        loader: Loader,
        size: int,
        inner_size: int,
        activation: Activation,
        norm: NormLayer | None,
        *,
        names: Sequence[str] = GATED_NAMES,
        fused_gate: bool = False,
        post_norm: NormLayer | None = None,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        *ups, down = names
        share, options = loader.shard.features(inner_size), {"bias": bias, "transposed": transposed}
        shares = [share, scaled(share, 1, inner_size)] if fused_gate else [share]
        self.norm, self.post_norm = norm, post_norm
        self.activation, self.gated = activation, fused_gate or len(ups) == 2
        self.up_proj = ColumnParallelLinear(loader, ups, size, inner_size * len(shares), *shares, **options)
        # Without a gate, AWQ has no layer to fold its scaling into, and leaves it on the activation.
        self.down_proj = RowParallelLinear(loader, down, inner_size, size, share, divisors="act.scales", **options)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.post_norm:
            return self.post_norm.add_to(x, self.output(x, batch), batch)
        return self.output(x, batch, residual=x)

    def output(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        """down(activation(up(norm(x)))), for a model that has its own way to add it to `x`."""
        return self.down_proj(self._inner(x, batch), batch, residual=residual)

    def partial(self, x: Tensor, batch: Batch, into: Tensor | None = None) -> Tensor:
        """This rank's part of `output`, plus `into`, for a block that has more to add before the ranks are summed."""
        return self.down_proj.partial(self._inner(x, batch), batch, into)

    def _inner(self, x: Tensor, batch: Batch) -> Tensor:
        return self.up_proj(x, batch, norm=self.norm, activation=self.activation, gated=self.gated)
