"""A linear layer's weights, in the layout that suits the device. Models hold these and never look inside."""

import functools
import logging
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

log = logging.getLogger(__name__)


class Matrix(Protocol):
    def multiply(self, x: Tensor) -> Tensor:
        """x @ weight.T + bias."""

    def accumulate(self, x: Tensor, into: Tensor) -> Tensor:
        """Adds `multiply(x)` to `into`, in place."""


class Dense:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._transposed, self._bias = weight, weight.t(), bias

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight, self._bias)

    def accumulate(self, x: Tensor, into: Tensor) -> Tensor:
        if self._bias is not None:
            return into.add_(self.multiply(x))
        return into.addmm_(x, self._transposed)  # the residual rides in the matmul's epilogue


class Blocked:
    """oneDNN's blocked layout. Arranging it once, and not in every call, is most of a small batch's time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias
        self._linear = torch.ops.mkldnn._linear_pointwise.default

    def multiply(self, x: Tensor) -> Tensor:
        product: Tensor = self._linear(x, self._weight, self._bias, "none", [], "")
        return product

    def accumulate(self, x: Tensor, into: Tensor) -> Tensor:
        return into.add_(self.multiply(x))


@functools.cache
def matrix_class(device: torch.device, dtype: torch.dtype) -> type[Dense] | type[Blocked]:
    if device.type != "cpu":
        return Dense
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 24, 40, generator=random).to(dtype)
    try:
        fault = None
        if not torch.allclose(Blocked(weight, None).multiply(x), Dense(weight, None).multiply(x), 0.02, 0.02):
            fault = "its result differs from torch's"
    except (AttributeError, RuntimeError) as error:
        fault = str(error).partition("\n")[0]
    if fault:
        log.info("matmuls use plain torch, which is slower, since oneDNN cannot run %s here: %s", dtype, fault)
    return Dense if fault else Blocked
