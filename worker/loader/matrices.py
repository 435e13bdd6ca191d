"""A linear layer's weights, in the layout that suits the device."""

import functools
import logging
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels import reference
from octavo.worker.kernels.interface import Kernels, Packed, Panels, Weights

log = logging.getLogger(__name__)

# Weights in a layout whose rows can be looked up, as an embedding's are.
Table = Tensor | Packed | Panels


class Matrix:
    """A linear layer's weights and bias. Each subclass multiplies in one layout."""

    # The weights for the fused linear kernel, or None in a layout that it cannot read.
    weights: Weights | None = None

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        """x @ weight.T + bias."""
        raise NotImplementedError

    def accumulate(self, kernels: Kernels, x: Tensor, into: Tensor) -> Tensor:
        """Adds the product to `into`, in place."""
        return into.add_(self.multiply(kernels, x))

    def as_table(self) -> Table | None:
        """The weights, if their rows can be looked up."""
        return None


class DenseMatrix(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._transposed, self._bias = weight, weight.t(), bias
        self.weights = Weights(weight, None, bias)

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight, self._bias)

    def accumulate(self, kernels: Kernels, x: Tensor, into: Tensor) -> Tensor:
        if self._bias is not None:
            return super().accumulate(kernels, x, into)
        return into.addmm_(x, self._transposed)  # the residual is added in the matmul's epilogue

    def as_table(self) -> Table:
        return self._weight


@dataclass(frozen=True)
class Float32Matrix(Matrix):
    """It multiplies in float32 whatever the type of its inputs, as some routers must."""

    weight: Tensor
    bias: Tensor | None

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        return functional.linear(x.float(), self.weight, self.bias)


@dataclass(frozen=True)
class Fp8Matrix(Matrix):
    """FP8 with a scale for each row, on a card that has FP8 matmuls."""

    weights: Weights

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.multiply_scaled(x, self.weights)


@dataclass(frozen=True)
class Int4Matrix(Matrix):
    """4-bit weights for `multiply_few`. They are unpacked here only where tuning found torch's matmul quicker."""

    weights: Weights

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        # A layer tries the kernel only on its whole matrix, and this may be one part of a `ConcatenatedMatrix`.
        product = kernels.multiply_few(x, self.weights, None, None, False, None) if kernels.multiply_few else None
        return self._unpacked(kernels).multiply(kernels, x) if product is None else product

    def accumulate(self, kernels: Kernels, x: Tensor, into: Tensor) -> Tensor:
        return self._unpacked(kernels).accumulate(kernels, x, into)

    def _unpacked(self, kernels: Kernels) -> DenseMatrix:
        return DenseMatrix(kernels.unpack_nibbles(self.weights), self.weights.bias)


class OneDnnMatrix(Matrix):
    """oneDNN's blocked layout, reordered once. Reordering in every call would take most of a small batch's time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias
        self._linear = torch.ops.mkldnn._linear_pointwise.default

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        product: Tensor = self._linear(x, self._weight, self._bias, "none", [], "")
        return product


class PackedMatrix(Matrix):
    """Quantised weights. `order` is the permutation of the inputs that they need, as with GPTQ's act-order."""

    def __init__(self, packed: Packed, order: Tensor | None, bias: Tensor | None) -> None:
        self._packed, self._order, self._bias = packed, order, bias

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        inputs = x if self._order is None else x.index_select(1, self._order)
        return kernels.multiply_packed(inputs, self._packed, self._bias)

    def as_table(self) -> Table | None:
        return self._packed if self._order is None else None


@dataclass(frozen=True)
class PanelMatrix(Matrix):
    """Weights in panels, for the CPU's C++ kernels."""

    panels: Panels
    order: Tensor | None
    bias: Tensor | None

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        return self.accumulate(kernels, x, None)

    def accumulate(self, kernels: Kernels, x: Tensor, into: Tensor | None) -> Tensor:
        assert kernels.multiply_panels
        return kernels.multiply_panels(x, self.panels, self.order, self.bias, into)

    def as_table(self) -> Table | None:
        return self.panels if self.order is None else None


@dataclass(frozen=True)
class PrescaledMatrix(Matrix):
    """A matrix whose inputs are first multiplied by `factors`, in float32."""

    matrix: Matrix
    factors: Tensor

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        return self.matrix.multiply(kernels, (x * self.factors).to(x.dtype))


@dataclass(frozen=True)
class ConcatenatedMatrix(Matrix):
    """Layers that cannot be merged into one matrix, because they are quantised differently."""

    parts: list[Matrix]

    def multiply(self, kernels: Kernels, x: Tensor) -> Tensor:
        if kernels.multiply_side_by_side:
            parts = cast(list[PanelMatrix], self.parts)
            return kernels.multiply_side_by_side(x, [(part.panels, part.order, part.bias) for part in parts])
        return torch.cat([part.multiply(kernels, x) for part in self.parts], dim=1)


@functools.cache
def matrix_class(device: torch.device, dtype: torch.dtype) -> type[DenseMatrix] | type[OneDnnMatrix]:
    if device.type != "cpu":
        return DenseMatrix
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 24, 40, generator=random).to(dtype)
    try:
        fault = None
        if not torch.allclose(OneDnnMatrix(weight, None).multiply(reference.KERNELS, x), x @ weight.T, 0.02, 0.02):
            fault = "its result differs from torch's"
    except (AttributeError, RuntimeError) as error:
        fault = str(error).partition("\n")[0]
    if fault:
        log.info("matmuls use plain torch, which is slower, since oneDNN cannot run %s here: %s", dtype, fault)
    return DenseMatrix if fault else OneDnnMatrix
