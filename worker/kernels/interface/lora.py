"""LoRA adapters on the device, and the tokens that use them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from octavo.worker.kernels.interface.tensors import Float32s, Int32s, Ints

# The most tokens in one tile of a `LoraMapping`.
TILE_TOKENS = 16


@dataclass(frozen=True)
class LoraTables:
    """The adapters on the device. A slot holds one's tensors: A as [rank, inputs], and scaled B as [rank, outputs]."""

    weights: Float32s  # [slots, most values]
    places: Int32s  # [slots, targets, PLACE_COLUMNS], with a rank of 0 where the adapter leaves the target alone
    most_rank: int


@dataclass(frozen=True)
class LoraTargets:
    """The LoRA targets that one matrix merges. They are numbered from `first`, and `bounds` splits its outputs."""

    first: int
    bounds: tuple[int, ...]


@dataclass(frozen=True)
class LoraMapping:
    """Which LoRA slot each token uses."""

    # On the host, with -1 for none. A graph's kernels do not read it.
    slots: Ints
    # The tokens that have an adapter, sorted by it, and [tiles, 3]: slot, first place in that order, and count.
    order: Tensor
    tiles: Tensor


# (a layer's inputs, its outputs, its targets) adapts the outputs in place. An embedding's inputs are token ids.
ApplyLora = Callable[[Tensor, Tensor, LoraTargets], None]
