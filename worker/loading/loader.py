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


class Loader:
    def __init__(self, source: Source, shard: Shard, device: torch.device, dtype: torch.dtype) -> None:
        self.shard = shard
        self._source, self._device, self._dtype = source, device, dtype
        self._matrix = matrix_class(device, dtype)

    def norm(self, name: str, width: int, eps: float, *, has_bias: bool = False) -> Norm:
        bias = self._whole(f"{name}.bias", width) if has_bias else None
        return Norm(self._whole(f"{name}.weight", width), bias, eps)

    def split_outputs(self, parts: Sequence[tuple[Stored, range]]) -> Linear:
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

    def vocabulary(
        self, embedding: str, head: str, size: int, width: int, *, tied: bool, positions: tuple[str, int] | None = None
    ) -> tuple[Embedding, Linear]:
        """The token embedding and the output head, each split by token id."""
        span = self.shard.vocabulary(size)
        embedding, head = f"{embedding}.weight", f"{head}.weight"
        if tied and not self._source.has(head):
            head = embedding
        elif tied and not self._source.has(embedding):
            embedding = head
        table = self._source.view(embedding, (size, width))[span.start : span.stop]
        head_rows = table if head == embedding else self._source.view(head, (size, width))[span.start : span.stop]
        head_weight = self._place([head_rows], len(span))
        if self._device.type == "cpu":
            # The head is about to be rearranged, so the table is a second copy. Keep it as narrow as it was stored.
            table = self._place([table], len(span), min(table.dtype, self._dtype, key=lambda dtype: dtype.itemsize))
        else:
            shared = head == embedding or (tied and torch.equal(head_rows, table))
            table = head_weight if shared else self._place([table], len(span))
        learned = self._whole(f"{positions[0]}.weight", positions[1], width) if positions else None
        return Embedding(table, span.start, learned), Linear(self._matrix(head_weight, None))

    def _weight(self, stored: Stored) -> Tensor:
        if stored.transposed:
            return self._source.view(f"{stored.name}.weight", (stored.inputs, stored.outputs)).t()
        return self._source.view(f"{stored.name}.weight", (stored.outputs, stored.inputs))

    def _bias(self, stored: Stored) -> Tensor:
        return self._source.view(f"{stored.name}.bias", (stored.outputs,))

    def _whole(self, name: str, *shape: int) -> Tensor:
        return self._place([self._source.view(name, shape)])

    def _place(self, parts: list[Tensor], padded_rows: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """Copies the parts, end to end, into memory of our own, so that the files can be unmapped."""
        rows = sum(map(len, parts))
        shape = (max(rows, padded_rows), *parts[0].shape[1:])
        placed = torch.empty(shape, device=self._device, dtype=dtype or self._dtype)
        for target, part in zip(placed[:rows].split([len(part) for part in parts]), parts, strict=True):
            target.copy_(part)
        placed[rows:].zero_()
        return placed
