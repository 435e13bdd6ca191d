"""Turns tensor names into one rank's handles. Sharding, merging, casting and layout all happen here."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.worker.kernels.interface import Norm
from octavo.worker.layers.handles import Embedding, Linear
from octavo.worker.layers.matrices import matrix_class
from octavo.worker.layers.sharding import Shard
from octavo.worker.loading.checkpoint import Source


@dataclass(frozen=True)
class Stored:
    """A linear layer of the checkpoint."""

    name: str
    inputs: int
    outputs: int
    has_bias: bool = False
    # Stored as [inputs, outputs], as GPT-2's layers are.
    transposed: bool = False
    # Its index in a tensor that holds every expert's layer, and the number of those. `name` is then that tensor's.
    stacked: tuple[int, int] | None = None


Parts = Sequence[tuple[Stored, range]]


class Loader:
    def __init__(self, source: Source, shard: Shard, device: torch.device, dtype: torch.dtype) -> None:
        self.source, self.shard, self.device, self.dtype = source, shard, device, dtype
        self._matrix = matrix_class(device, dtype)

    def norm(self, name: str, width: int, eps: float, *, has_bias: bool = False) -> Norm:
        bias = self._whole(f"{name}.bias", width) if has_bias else None
        return Norm(self._whole(f"{name}.weight", width), bias, eps)

    def adjusted_norm(self, name: str, width: int, eps: float, *, offset: float = 0.0, scale: float = 1.0) -> Norm:
        """An RMSNorm whose gain is (stored + offset) * scale. It is kept in float32, which loses none of it."""
        gain = self._place([self.source.view(f"{name}.weight", (width,))], dtype=torch.float32)
        return Norm(gain.add_(offset).mul_(scale), None, eps)

    def position_bias(self, name: str, shape: tuple[int, int], buckets: Tensor, heads: range) -> Tensor:
        """From a stored [buckets, heads] to this rank's [heads, distances]."""
        table = self.source.view(f"{name}.weight", shape)[:, heads.start : heads.stop]
        return self._place([table[buckets].t()], dtype=torch.float32)

    def positions(self, name: str, count: int, width: int, unused_rows: int = 0) -> Tensor:
        return self._place([self.source.view(f"{name}.weight", (unused_rows + count, width))[unused_rows:]])

    def split_outputs(self, parts: Parts) -> Linear:
        """One layer that computes this rank's range of each part's outputs, side by side."""
        weight = self._place([self._weight(stored)[span.start : span.stop] for stored, span in parts])
        bias = None
        if parts[0][0].has_bias:
            bias = self._place([self._bias(stored)[span.start : span.stop] for stored, span in parts])
        return Linear(self._matrix(weight, bias))

    def split_inputs(self, stored: Stored, span: range) -> Linear:
        """A layer that takes this rank's range of the inputs. Only the first rank adds the bias."""
        bias = self._bias(stored) if stored.has_bias else None
        own_bias = self._place([bias]) if bias is not None and self.shard.rank == 0 else None
        weight = self._place([self._weight(stored)[:, span.start : span.stop]])
        return Linear(self._matrix(weight, own_bias), partial=True)

    def experts(
        self, router: Stored, ups: Sequence[Parts], downs: Sequence[Stored], span: range
    ) -> tuple[Linear, Tensor, Tensor]:
        """The whole router, and each expert's layers with this rank's `span` of its width, stacked."""
        up = self._place([self._weight(stored)[rows.start : rows.stop] for parts in ups for stored, rows in parts])
        down = self._place([self._weight(stored)[:, span.start : span.stop] for stored in downs])
        stacks = (matrix.unflatten(0, (router.outputs, -1)) for matrix in (up, down))
        return self.split_outputs([(router, range(router.outputs))]), next(stacks), next(stacks)

    def embedding(self, name: str, size: int, width: int) -> Embedding:
        span = self.shard.vocabulary(size)
        rows = self.source.view(f"{name}.weight", (size, width))[span.start : span.stop]
        # A CPU's head is rearranged, so the table is always a second copy. It is kept as narrow as it was stored.
        narrower = min(rows.dtype, self.dtype, key=lambda dtype: dtype.itemsize)
        return Embedding(self._place([rows], len(span), narrower if self.device.type == "cpu" else None), span.start)

    def vocabulary(
        self, names: Sequence[str], head: str, size: int, width: int, *, tied: bool, head_bias: str | None = None
    ) -> tuple[Embedding, Linear]:
        """The token embedding and the output head, each split by token id.

        `names` are those of the one embedding. Of several names for a tensor, a checkpoint may keep any.
        """
        span, candidates = self.shard.vocabulary(size), [*names, head] if tied else names
        name = next((one for one in candidates if self.source.has(f"{one}.weight")), names[0])
        self.source.skip(*(f"{one}.weight" for one in names))
        if tied and not self.source.has(f"{head}.weight"):
            head = name
        embedding = self.embedding(name, size, width)
        weight, bias = embedding.table, None
        if head != name or weight.dtype != self.dtype:
            weight = self._place([self.source.view(f"{head}.weight", (size, width))[span.start : span.stop]], len(span))
            if tied and self.device.type == "cuda" and torch.equal(weight, embedding.table):
                weight = embedding.table
        if head_bias and self.source.has(head_bias):
            bias = self._place([self.source.view(head_bias, (1, size))[0, span.start : span.stop]], len(span))
        return embedding, Linear(self._matrix(weight, bias))

    def _weight(self, stored: Stored) -> Tensor:
        if stored.stacked:
            index, count = stored.stacked
            return self.source.view(stored.name, (count, stored.outputs, stored.inputs))[index]
        if stored.transposed:
            return self.source.view(f"{stored.name}.weight", (stored.inputs, stored.outputs)).t()
        return self.source.view(f"{stored.name}.weight", (stored.outputs, stored.inputs))

    def _bias(self, stored: Stored) -> Tensor:
        return self.source.view(f"{stored.name}.bias", (stored.outputs,))

    def _whole(self, name: str, *shape: int) -> Tensor:
        return self._place([self.source.view(name, shape)])

    def _place(self, parts: list[Tensor], padded_rows: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """Copies the parts, end to end, into memory of our own, so that the files can be unmapped."""
        rows = sum(map(len, parts))
        shape = (max(rows, padded_rows), *parts[0].shape[1:])
        placed = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        for target, part in zip(placed[:rows].split([len(part) for part in parts]), parts, strict=True):
            target.copy_(part)
        placed[rows:].zero_()
        return placed
