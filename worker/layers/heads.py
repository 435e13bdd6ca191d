"""The small layers that follow pooling. They see one row for each input, so they run whole, in float32, in torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.loader.loader import Loader
from octavo.worker.loader.stored import StoredLinear

HeadLayer = Callable[[Tensor], Tensor]


def read_rows(loader: Loader, stored: StoredLinear, rows: range) -> Tensor:
    """Those rows of a layer's weights, in float32 however they are stored."""
    weight = loader.read(stored, rows, range(stored.inputs))
    return loader.place([weight if isinstance(weight, Tensor) else weight.weights()], dtype=torch.float32)


def head_linear(loader: Loader, name: str, inputs: int, outputs: int, bias: bool = True) -> HeadLayer:
    weight = read_rows(loader, StoredLinear(loader.prefix + name, inputs, outputs, sensitive=True), range(outputs))
    own_bias = loader.tensor(f"{name}.bias", outputs, dtype=torch.float32) if bias else None
    return partial(functional.linear, weight=weight, bias=own_bias)


def head_norm(loader: Loader, name: str, size: int, eps: float = 1e-5, bias: bool = True) -> HeadLayer:
    weight = loader.tensor(f"{name}.weight", size, dtype=torch.float32)
    own_bias = loader.tensor(f"{name}.bias", size, dtype=torch.float32) if bias else None
    return partial(functional.layer_norm, normalized_shape=(size,), weight=weight, bias=own_bias, eps=eps)
