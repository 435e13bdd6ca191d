"""The ways in which checkpoints store attention and MLP layers, and each rank's part of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from octavo.worker.kernels.interface import Activation, AttentionRule
from octavo.worker.layers.handles import Linear
from octavo.worker.layers.sharding import Heads, scaled
from octavo.worker.loading.loader import Loader
from octavo.worker.loading.stored import Stored
from octavo.worker.models.branches import Mlp, Norms


@dataclass(frozen=True)
class AttentionLayers:
    """Loads the layers under one `prefix`."""

    loader: Loader
    prefix: str
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    has_bias: bool = False
    transposed: bool = False

    @property
    def own(self) -> Heads:
        return self.loader.shard.heads(self.heads, self.kv_heads)

    def rule(self, scale: float | None = None) -> AttentionRule:
        return AttentionRule(len(self.own.queries), len(self.own.kv), self.head_dim, scale or self.head_dim**-0.5)

    def separate(self, query: str | None, *kv: str) -> Linear:
        """Joins layers that are stored apart: the query's, the key's and value's, or all three."""
        parts = [(query, self.heads, self.own.queries)] if query else []
        parts += [(name, self.kv_heads, self.own.kv) for name in kv]
        return self._join([(name, heads, [span]) for name, heads, span in parts])

    def fused(self, name: str) -> Linear:
        """One layer holds all the queries, then all the keys, then all the values."""
        spans = [self.own.queries, *(scaled(self.own.kv, 1, self.heads + skip) for skip in (0, self.kv_heads))]
        return self._join([(name, self.heads + 2 * self.kv_heads, spans)])

    def interleaved(self, name: str) -> Linear:
        """One layer holds each head's query, key and value together."""
        spans = [range(3 * head + part, 3 * head + part + 1) for part in range(3) for head in self.own.queries]
        return self._join([(name, 3 * self.heads, spans)])

    def out(self, name: str) -> Linear:
        stored = Stored(f"{self.prefix}.{name}", self.heads * self.head_dim, self.width, self.has_bias, self.transposed)
        return self.loader.split_inputs(stored, scaled(self.own.queries, self.head_dim))

    def _join(self, layers: list[tuple[str, int, list[range]]]) -> Linear:
        """Each layer is its name, its number of heads, and the ranges of them to take."""
        parts = []
        for name, heads, spans in layers:
            stored = Stored(f"{self.prefix}.{name}", self.width, heads * self.head_dim, self.has_bias, self.transposed)
            parts += [(stored, scaled(span, self.head_dim)) for span in spans]
        return self.loader.split_outputs(parts)


@dataclass(frozen=True)
class MlpLayers:
    """Loads the layers under one `prefix`."""

    loader: Loader
    prefix: str
    width: int
    inner: int
    activation: Activation
    has_bias: bool = False
    transposed: bool = False

    def separate(self, norms: Norms, ups: Sequence[str], down: str) -> Mlp:
        """With two `ups`, the first is a gate."""
        own = self.loader.shard.features(self.inner)
        return self._mlp(norms, [(self._stored(name, self.width, self.inner), own) for name in ups], down)

    def fused(self, norms: Norms, gate_and_up: str, down: str) -> Mlp:
        own, stored = self.loader.shard.features(self.inner), self._stored(gate_and_up, self.width, 2 * self.inner)
        return self._mlp(norms, [(stored, own), (stored, scaled(own, 1, self.inner))], down)

    def _mlp(self, norms: Norms, ups: list[tuple[Stored, range]], down: str) -> Mlp:
        # Without a gate, AWQ has no layer to fold its scaling into, and leaves it on the activation.
        out = self.loader.split_inputs(
            self._stored(down, self.inner, self.width), ups[0][1], f"{self.prefix}.act.scales"
        )
        return Mlp(norms, self.loader.split_outputs(ups), out, self.activation, gated=len(ups) == 2)

    def _stored(self, name: str, inputs: int, outputs: int) -> Stored:
        return Stored(f"{self.prefix}.{name}", inputs, outputs, self.has_bias, self.transposed)
