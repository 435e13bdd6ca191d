"""Reads a rank's share of a layer's experts, whether each has its own tensors or all are stacked in two."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from octavo.worker.kernels.interface import Activation, ClampedSwiGLU, Experts
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import scaled
from octavo.worker.loader.stored import StoredLinear

STACKED_NAMES = ("experts.gate_up_proj", "experts.down_proj")

# A layer, and those of its outputs that are wanted.
_Part = tuple[StoredLinear, range]


@dataclass(frozen=True)
class StoredExperts:
    """A layer's experts as the checkpoint stores them."""

    count: int
    size: int
    inner_size: int
    # The gate, up and down layers in each `experts.N`. Experts without a gate have only the last two.
    names: Sequence[str]
    # The tensors that hold all the gate and up layers and all the down layers, in a checkpoint that stacks them.
    stacked_names: Sequence[str] = STACKED_NAMES
    bias: bool = False
    # Stacked floats are [experts, inputs, outputs].
    transposed: bool = False
    # In a stacked tensor, the outputs of the gate and of the up layer alternate.
    interleaved: bool = False

    def load(self, loader: Loader, activation: Activation | ClampedSwiGLU) -> Experts:
        share, gated = loader.shard.features(self.inner_size), len(self.names) == 3
        is_stacked = any(loader.has(self.stacked_names[0] + ending) for ending in ("", "_blocks", "_packed"))
        layers = self._stacked if is_stacked else self._separate
        each = [layers(loader.prefix, index, share) for index in range(self.count)]
        ups, downs = [part for *own, _ in each for part in own], [own[-1] for own in each]
        up = loader.stack_experts([loader.read(stored, rows, range(self.size)) for stored, rows in ups], self.count)
        down = loader.stack_experts([loader.read(stored, rows, share) for stored, rows in downs], self.count)
        up_biases, down_biases = _biases(loader, ups), _biases(loader, downs)
        up_bias = loader.place(up_biases) if up_biases else None
        down_bias = loader.place(down_biases) if down_biases and loader.shard.rank == 0 else None
        return Experts(self.count, up, down, activation, gated, up_bias, down_bias)

    def _separate(self, prefix: str, index: int, share: range) -> list[_Part]:
        *ups, down = (f"{prefix}experts.{index}.{name}" for name in self.names)
        parts = [(StoredLinear(name, self.size, self.inner_size, self.bias), share) for name in ups]
        return [*parts, (StoredLinear(down, self.inner_size, self.size, self.bias), range(self.size))]

    def _stacked(self, prefix: str, index: int, share: range) -> list[_Part]:
        parts, options = len(self.names) - 1, (self.bias, self.transposed, (index, self.count))
        up = StoredLinear(prefix + self.stacked_names[0], self.size, parts * self.inner_size, *options)
        down = StoredLinear(prefix + self.stacked_names[1], self.inner_size, self.size, *options)
        if self.interleaved:
            shares = [scaled(share, parts)[part::parts] for part in range(parts)]
        else:
            shares = [scaled(share, 1, part * self.inner_size) for part in range(parts)]
        return [*((up, rows) for rows in shares), (down, range(self.size))]


def _biases(loader: Loader, parts: list[_Part]) -> list[Tensor]:
    found = ((stored.bias(loader.source), rows) for stored, rows in parts)
    return [bias[rows.start : rows.stop : rows.step] for bias, rows in found if bias is not None]
