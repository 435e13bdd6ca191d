"""A tensor of a GGUF file, which can be cut, joined and reordered without unpacking it."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from octavo.protocol.storage.gguf.config import FLOAT_TYPES
from octavo.protocol.storage.gguf.header import TensorInfo
from octavo.worker.quantization.codes import Codes
from octavo.worker.quantization.ggml import decode


class _Part(NamedTuple):
    # Floats, or the bytes of each row's blocks.
    data: Tensor
    # None for floats.
    block_type: str | None


@dataclass(frozen=True)
class GGUFTensor:
    """The rows of its `parts`, one after another. Row i is their `row_order[i]`-th, and likewise for columns."""

    parts: tuple[_Part, ...]
    shape: tuple[int, ...]
    row_order: Tensor | None = None
    column_order: Tensor | None = None

    @classmethod
    def mapped(cls, file: Tensor, info: TensorInfo) -> Self:
        data = file[info.start : info.start + info.size_bytes].view(*info.shape[:-1], -1)
        if info.type_name in FLOAT_TYPES:
            return cls.of(data.view(getattr(torch, FLOAT_TYPES[info.type_name])))
        return cls((_Part(data, info.type_name),), info.shape)

    @classmethod
    def of(cls, floats: Tensor) -> Self:
        return cls((_Part(floats, None),), tuple(floats.shape))

    def split(self, *sizes: int, dim: int = 0) -> list[Self]:
        """Runs of rows. Like `unstack`, it is for a tensor as the file has it."""
        [(data, block_type)] = self.parts
        shapes = [(*self.shape[:dim], size, *self.shape[dim + 1 :]) for size in sizes]
        pieces = zip(data.split(list(sizes), dim), shapes, strict=True)
        return [type(self)((_Part(one, block_type),), shape) for one, shape in pieces]

    def unstack(self) -> list[Self]:
        [(data, block_type)] = self.parts
        return [type(self)((_Part(one, block_type),), self.shape[1:]) for one in data.unbind()]

    def join(self, *others: Self) -> Self:
        if any(one.shape[1:] != self.shape[1:] for one in others):
            raise ValueError("tensors that belong together differ in width")
        rows = sum(one.shape[0] for one in (self, *others))
        return type(self)(tuple(part for one in (self, *others) for part in one.parts), (rows, *self.shape[1:]))

    def reordered(self, order: Tensor, dim: int = 0) -> Self:
        if len(order) != self.shape[dim]:
            raise ValueError(f"a tensor of shape {list(self.shape)} should have {len(order)} in dimension {dim}")
        return replace(self, column_order=order) if dim else replace(self, row_order=order)

    def floats(self) -> Tensor:
        """All of it, with any blocks unpacked."""
        if len(self.shape) == 2:
            weights = self.read(range(self.shape[0]), range(self.shape[1]), torch.device("cpu"))
            return weights if isinstance(weights, Tensor) else weights.weights()
        whole = torch.cat([part.data for part in self.parts])
        return whole if self.row_order is None else whole[self.row_order]

    def read(self, rows: range, columns: range, device: torch.device) -> Tensor | Codes:
        """Some of a matrix. Floats are on the host, and codes on `device`.

        A layer reads from one part at a time. Rows of several, which only an adapter's checks want, come as floats.
        """
        own = slice(rows.start, rows.stop, rows.step)
        if len(self.parts) == 1:
            stored = own if self.row_order is None else self.row_order[own]
            return self._read_part(self.parts[0], stored, columns, device)
        order = (torch.arange(self.shape[0]) if self.row_order is None else self.row_order)[own]
        bounds = torch.tensor([0, *itertools.accumulate(len(part.data) for part in self.parts)])
        owners, counts = torch.bucketize(order, bounds[1:], right=True).unique_consecutive(return_counts=True)
        pieces = [
            self._read_part(self.parts[owner], run - bounds[owner], columns, device)
            for owner, run in zip(owners.tolist(), order.split(counts.tolist()), strict=True)
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat([unpacked(piece).cpu() for piece in pieces])

    def _read_part(self, part: _Part, rows: slice | Tensor, columns: range, device: torch.device) -> Tensor | Codes:
        data, own = part.data[rows], slice(columns.start, columns.stop)
        if self.column_order is None:
            return decode(data, part.block_type, columns, device) if part.block_type else data[:, own]
        order = self.column_order[own]
        if not part.block_type:
            return data[:, order]
        return _take_columns(decode(data, part.block_type, range(self.shape[1]), device), order)


def unpacked(weights: Tensor | Codes) -> Tensor:
    return weights.float() if isinstance(weights, Tensor) else weights.weights()


def _take_columns(codes: Codes, order: Tensor) -> Codes:
    """Groups are numbered again, in their new order, so that the matrix need not permute its inputs when it runs."""
    old, groups = codes.groups[order].unique_consecutive(return_inverse=True)
    tables = {"scales": old, "mins": old}
    if codes.super_scales is not None:
        owners = old // (codes.scales.shape[1] // codes.super_scales.shape[1])
        counts = owners.unique_consecutive(return_counts=True)[1].tolist()
        tables |= dict.fromkeys(("super_scales", "super_mins"), owners[:: math.gcd(*counts)])
    taken = {name: table[:, own] for name, own in tables.items() if (table := getattr(codes, name)) is not None}
    return replace(codes, values=codes.values[:, order], groups=groups, **taken)
