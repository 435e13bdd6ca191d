"""Copies weights into the layout that the kernels take, so that the checkpoint's files can be unmapped."""

from functools import reduce

import torch
from torch import Tensor

from octavo.worker.kernels.cpu.library import Library
from octavo.worker.kernels.cpu.panels import Packer
from octavo.worker.kernels.interface import FP8, Packed, Panels, Stacked, Weights
from octavo.worker.kernels.reference import nibbles
from octavo.worker.loader.matrices import (
    Float32Matrix,
    Fp8Matrix,
    Int4Matrix,
    Matrix,
    PackedMatrix,
    PanelMatrix,
    matrix_class,
)


class Layout:
    """The layout for the torch and Triton kernels. `dtype` is that of the activations."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # All the weights, and those of them that are mapped from the weight cache.
        self.placed_bytes = self.mapped_bytes = 0

    def place(self, parts: list[Tensor], padded_rows: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """Concatenates the parts on the device, and pads them with rows of zeros to `padded_rows`."""
        rows = sum(map(len, parts))
        shape = (max(rows, padded_rows), *parts[0].shape[1:])
        placed = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        for target, part in zip(placed[:rows].split([len(part) for part in parts]), parts, strict=True):
            target.copy_(part)
        placed[rows:].zero_()
        self.placed_bytes += placed.nbytes
        return placed

    def floats(self, parts: list[Tensor], padded_rows: int, bias: Tensor | None) -> Matrix:
        return matrix_class(self.device, self.dtype)(self.place(parts, padded_rows), bias)

    def float32(self, parts: list[Tensor], bias: Tensor | None) -> Matrix:
        """A matrix that is not rounded to `dtype`, and whose products are not either."""
        return Float32Matrix(self.place(parts, dtype=torch.float32), None if bias is None else bias.float())

    def codes(self, packed: Packed, order: Tensor | None, bias: Tensor | None) -> Matrix:
        return PackedMatrix(self._count(packed), order, bias)

    def rounded(self, packed: Packed, order: Tensor | None, bias: Tensor | None) -> Matrix:
        """Like `codes`, for weights that `--quantize` has quantised as they loaded."""
        return self.codes(packed, order, bias)

    def table(self, packed: Packed, order: Tensor | None, bias: Tensor | None) -> Matrix:
        """Like `codes`, for an embedding or a head that is tied to one."""
        return self.codes(packed, order, bias)

    def experts(self, weights: list[Tensor] | Packed, count: int) -> Stacked:
        return self._count(weights) if isinstance(weights, Packed) else self.place(weights)

    def by_head(self, weights: Tensor) -> Tensor | list[Panels]:
        """A matrix of floats for each attention head, from [heads, outputs, inputs]."""
        return self.place([weights])

    def _count(self, packed: Packed) -> Packed:
        self.placed_bytes += packed.size_bytes
        return packed


class Fp8Layout(Layout):
    """The layout for `--quantize fp8` on a card that has FP8 matmuls. All the groups of a row have the same scale."""

    def rounded(self, packed: Packed, order: Tensor | None, bias: Tensor | None) -> Matrix:
        if order is not None or len(packed.codes) % 16:  # the matmul takes sizes in sixteens only
            return self.codes(packed, order, bias)
        self.placed_bytes += packed.codes.nbytes
        return Fp8Matrix(Weights(packed.codes.view(FP8), self.place([packed.scales[0]], dtype=torch.float32), bias))


class Int4Layout(Layout):
    """The layout for our own GPU matmuls, which repack the usual 4-bit layers as nibbles."""

    def codes(self, packed: Packed, order: Tensor | None, bias: Tensor | None) -> Matrix:
        if order is not None or not nibbles.suits(packed, self.dtype):
            return super().codes(packed, order, bias)
        weights = nibbles.repack(packed, bias, self.dtype)
        self.placed_bytes += sum(one.nbytes for one in (weights.values, weights.groups) if one is not None)
        return Int4Matrix(weights)

    def table(self, packed: Packed, order: Tensor | None, bias: Tensor | None) -> Matrix:
        return super().codes(packed, order, bias)  # no kernel looks up a row of nibbles


class PanelLayout(Layout):
    """The layout for the CPU's C++ kernels, whose activations are float32.

    Weights are rounded to a 16-bit `dtype`. Otherwise they stay as narrow as they were stored, which loses nothing.
    With `int8_inputs`, integer weights are multiplied by inputs that are rounded to 8 bits.
    """

    def __init__(self, library: Library, dtype: torch.dtype, int8_inputs: bool) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._library, self._packer, self._int8_inputs = library, Packer(library), int8_inputs
        self._rounded_to = dtype if dtype.itemsize == 2 else None

    def floats(self, parts: list[Tensor], padded_rows: int, bias: Tensor | None) -> Matrix:
        return PanelMatrix(self._floats([parts], padded_rows, self._rounded_to), None, bias)

    def float32(self, parts: list[Tensor], bias: Tensor | None) -> Matrix:
        return PanelMatrix(self._floats([parts], 0, None), None, bias)

    def codes(self, packed: Packed, order: Tensor | None, bias: Tensor | None) -> Matrix:
        return PanelMatrix(self._codes(packed, 1), order, bias)

    def experts(self, weights: list[Tensor] | Packed, count: int) -> Stacked:
        if isinstance(weights, Packed):
            return self._codes(weights, count)
        size = len(weights) // count
        return self._floats(
            [weights[first : first + size] for first in range(0, len(weights), size)], 0, self._rounded_to
        )

    def by_head(self, weights: Tensor) -> Tensor | list[Panels]:
        return [self._floats([[weight]], 0, self._rounded_to) for weight in weights]

    def _floats(self, stack: list[list[Tensor]], padded_rows: int, rounded_to: torch.dtype | None) -> Panels:
        stored = reduce(torch.promote_types, (part.dtype for parts in stack for part in parts))
        dtype = rounded_to or (stored if stored.itemsize == 2 else torch.float32)
        outputs = max(sum(map(len, stack[0])), padded_rows)
        panels = self._packer.stacked_floats(stack, outputs, dtype, rounded_to is not None)
        self.placed_bytes += panels.words.nbytes
        return panels

    def _codes(self, packed: Packed, experts: int) -> Panels:
        panels = self._packer.codes(packed, self._int8_inputs, experts)
        self.placed_bytes += panels.words.nbytes
        return panels
