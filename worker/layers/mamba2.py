"""The Mamba2 block of Nemotron-H and Granite 4."""

import math

from torch import Tensor

from octavo.worker.kernels.interface import ScanParams
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.gates import GatedRMSNorm
from octavo.worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from octavo.worker.layers.norm import NormLayer
from octavo.worker.layers.recurrent import CausalConv, Scan, by_head
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads, scaled

# As config.json has it. `transformers` writes infinity as {"__float__": "Infinity"}.
StepLimits = tuple[float, float | dict[str, str]]


class Mamba2(Layer):
    """x + the layer's output. The groups of `heads` take the place of KV heads.

    Seen as linear attention, C is the query, B the key and x the value, and the rank's outputs are put in that order.
    """

    def __init__(
        self,
        loader: Loader,
        size: int,
        heads: Heads,
        state_size: int,
        kernel_size: int,
        eps: float,
        norm: NormLayer,
        *,
        bias: bool,
        conv_bias: bool,
        step_limits: StepLimits | None,
    ) -> None:
        inner, keys = heads.size, heads.kv_count * state_size
        channels, (least, most) = inner + 2 * keys, step_limits or (0.0, math.inf)
        shares = [scaled(heads.kv, state_size, inner + keys), scaled(heads.kv, state_size, inner), heads.share]
        projected = [
            *(scaled(one, 1, inner) for one in shares),
            heads.share,
            scaled(heads.queries, 1, inner + channels),
        ]
        self.input_norm = norm
        self.in_proj = ColumnParallelLinear(
            loader, "in_proj", size, inner + channels + heads.count, *projected, bias=bias
        )
        self.conv = CausalConv(loader, "conv1d", channels, kernel_size, *shares, bias=conv_bias, activation="silu")
        sizes = (len(heads.queries), len(heads.kv), state_size, heads.dim)
        log_rates, step_bias, skip = (by_head(loader, name, heads) for name in ("A_log", "dt_bias", "D"))
        limits = (least, float(most["__float__"]) if isinstance(most, dict) else most)
        self.scan = Scan(ScanParams(*sizes, False, -log_rates.exp(), step_bias, skip, *limits))
        self.norm = GatedRMSNorm(
            loader, "norm", inner, inner // heads.kv_count, heads.share, eps, norm_before_gate=False
        )
        self.out_proj = RowParallelLinear(loader, "out_proj", inner, size, heads.share, bias=bias)
        self._widths = [sum(map(len, shares)), len(heads.share), len(heads.queries)]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, output_gate, steps = self.in_proj(x, batch, norm=self.input_norm).split(self._widths, dim=1)
        mixed = self.scan(self.conv(qkv, batch=batch), steps, batch=batch)
        return self.out_proj(self.norm(mixed, output_gate, batch), batch, residual=x)
