"""The gated delta net of Qwen3-Next and its successors."""

from collections.abc import Sequence

from torch import Tensor

from octavo.worker.kernels.interface import GateActivation, ScanParams
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.gates import GatedRMSNorm
from octavo.worker.layers.linear import Linear, RowParallelLinear, merge
from octavo.worker.layers.norm import NormLayer
from octavo.worker.layers.recurrent import CausalConv, Scan, by_head
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads, scaled
from octavo.worker.loader.stored import StoredLinear


class GatedDeltaNet(Layer):
    """x + the layer's output. `heads` are the value heads, whose key heads take the place of KV heads."""

    def __init__(
        self,
        loader: Loader,
        size: int,
        heads: Heads,
        key_dim: int,
        kernel_size: int,
        eps: float,
        norm: NormLayer | None,
        gate_activation: GateActivation = "silu",
    ) -> None:
        keys, channels = heads.kv_count * key_dim, 2 * heads.kv_count * key_dim + heads.size
        shares = [scaled(heads.kv, key_dim), scaled(heads.kv, key_dim, keys), scaled(heads.share, 1, 2 * keys)]
        self.input_norm = norm
        self.norm = GatedRMSNorm(
            loader, "norm", heads.size, heads.dim, heads.share, eps, norm_before_gate=True, activation=gate_activation
        )
        self.in_proj = Linear(*merge(loader, self.input_parts(loader.prefix, size, heads, key_dim, shares)))
        self.conv = CausalConv(loader, "conv1d", channels, kernel_size, *shares, activation="silu")
        sizes = (len(heads.queries), len(heads.kv), key_dim, heads.dim)
        log_rates, step_bias = (by_head(loader, name, heads) for name in ("A_log", "dt_bias"))
        self.scan = Scan(ScanParams(*sizes, True, -log_rates.exp(), step_bias))
        self.out_proj = RowParallelLinear(loader, "out_proj", heads.size, size, heads.share)
        self._widths = [sum(map(len, shares)), len(heads.share), 2 * len(heads.queries)]

    def input_parts(
        self, prefix: str, size: int, heads: Heads, key_dim: int, qkv_shares: Sequence[range]
    ) -> list[tuple[StoredLinear, range]]:
        """Where the checkpoint has this rank's queries, keys, values, output gates, and two gates for each head."""
        qkv = StoredLinear(f"{prefix}in_proj_qkv", size, 2 * heads.kv_count * key_dim + heads.size)
        return [
            *((qkv, share) for share in qkv_shares),
            (StoredLinear(f"{prefix}in_proj_z", size, heads.size), heads.share),
            *((StoredLinear(f"{prefix}in_proj_{name}", size, heads.count), heads.queries) for name in "ba"),
        ]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(x, batch, residual=x)

    def output(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        qkv, output_gate, gates = self.in_proj(x, batch, norm=self.input_norm).split(self._widths, dim=1)
        mixed = self.scan(self.conv(qkv, batch=batch), gates, batch=batch)
        return self.out_proj(self.norm(mixed, output_gate, batch), batch, residual=residual)
