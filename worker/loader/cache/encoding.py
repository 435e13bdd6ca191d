"""Turns loaded weights into plain values for a file's index, and back. A dataclass goes by its fields."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo.worker.kernels import interface
from octavo.worker.loader import matrices
from octavo.worker.loader.cache.files import UnusableError

_CLASSES = {
    name: one
    for module in (interface, matrices)
    for name, one in vars(module).items()
    if isinstance(one, type) and dataclasses.is_dataclass(one)
}


def encode(value: Any, append: Callable[[memoryview], int]) -> Any:
    """`append` stores a tensor's bytes, and returns their offset."""
    if isinstance(value, Tensor):
        span = 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
        content = value.as_strided([span if value.numel() else 0], [1]).view(torch.uint8).numpy().data
        dtype = str(value.dtype).removeprefix("torch.")
        return {"Tensor": [append(content), len(content), dtype, list(value.shape), value.stride()]}
    if isinstance(value, list):
        return [encode(one, append) for one in value]
    if (name := type(value).__name__) in _CLASSES:
        return {name: {field.name: encode(getattr(value, field.name), append) for field in dataclasses.fields(value)}}
    if value is None or isinstance(value, int | float | str):
        return value
    raise UnusableError(f"it cannot hold a {name}")


def decode(value: Any, file: Tensor) -> Any:
    """Its tensors are views of `file`, which is the whole file's bytes."""
    if isinstance(value, list):
        return [decode(one, file) for one in value]
    if not isinstance(value, dict):
        return value
    [(name, fields)] = value.items()
    if name == "Tensor":
        offset, size_bytes, dtype, shape, strides = fields
        return file[offset : offset + size_bytes].view(getattr(torch, dtype)).as_strided(shape, strides)
    return _CLASSES[name](**{field: decode(one, file) for field, one in fields.items()})
