"""Loads the best build of the C++ kernels that this processor can run, and calls its functions."""

import ctypes
import functools
import importlib.util
import re
import struct
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Ints

# As `processor_features` gives them, in `source/library.h`.
_AVX2, _AVX512, _NEON, _DOTPROD = 1, 2, 4, 8
# The best first, each with the features that it needs.
_BUILDS = {"avx512": _AVX512, "avx2": _AVX2, "dotprod": _DOTPROD, "neon": _NEON, "portable": 0}
# As in `source/array.h`.
_ARRAY = struct.Struct("4q")

# An instance of one of the classes in `structs.py`.
Struct = tuple[Any, ...]


def pack(arguments: Any) -> bytes:
    """A struct as C++ sees it. It holds the addresses of the tensors, so they must outlive its use."""
    return _encoder(arguments.__class__)(arguments)


@functools.cache
def _encoder(kind: Any) -> Callable[[Any], bytes]:
    """What turns a value of this type, or None, into bytes."""
    if get_origin(kind) in (Union, UnionType):
        return _encoder(get_args(kind)[0])
    if kind in (int, bool, float):
        return lambda value: struct.pack("d" if kind is float else "q", value or 0)
    if kind is Tensor or get_origin(kind) is Annotated:
        return functools.partial(_array, *get_args(kind)[1:] or [None])
    fields = [(name, _encoder(one)) for name, one in kind.__annotations__.items() if one != Ints]
    return lambda value: b"".join([encode(getattr(value, name, None)) for name, encode in fields])


def _array(dtype: torch.dtype | None, tensor: Tensor | None) -> bytes:
    if tensor is None:
        return bytes(_ARRAY.size)
    if dtype not in (None, tensor.dtype):
        raise TypeError(f"a CPU kernel takes {dtype}, and was given {tensor.dtype}")
    shape, stride = tensor.shape, tensor.stride(0) * (1 if dtype else tensor.element_size())
    return _ARRAY.pack(tensor.data_ptr(), shape[0], shape[-1], stride)


def kernel_name(arguments: Struct) -> str:
    """A forward pass's kernel is named after its struct: `rotate_and_store` takes a `RotateAndStore`."""
    return re.sub(r"\B(?=[A-Z])", "_", type(arguments).__name__).lower()


class Library:
    def __init__(self, name: str, exports: ctypes.CDLL) -> None:
        self.name, self._exports = name, exports
        self.has_int8_dots, self.has_bfloat16_dots = bool(exports.has_int8_dots()), bool(exports.has_bfloat16_dots())
        self.panel_outputs: int = exports.panel_outputs()

    def use_threads(self, count: int) -> None:
        self._exports.use_threads(count)

    def address(self, function: str) -> int:
        return ctypes.cast(getattr(self._exports, function), ctypes.c_void_p).value or 0

    def bind(self, function: str, *arguments: Any, kept_alive: object = None) -> Callable[[], None]:
        """A call that can be made any number of times. It keeps its structs' tensors alive, and releases the GIL."""
        packed = [one if isinstance(one, bytes) else pack(one) for one in arguments]
        return functools.partial(_call, getattr(self._exports, function), packed, (arguments, kept_alive))


def _call(function: Callable[..., object], packed: list[bytes], kept_alive: object) -> None:
    function(*packed)


@functools.cache
def _open(name: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._{name}")
    try:
        return ctypes.CDLL(spec.origin) if spec else None
    except OSError as error:
        advice = "A wheel must be built on a system that is no newer than this one"
        raise StartupError(f"cannot load the CPU's kernels: {error}. {advice}") from None


def runnable_builds() -> list[str]:
    """Empty if Octavo was installed without a compiler."""
    if (portable := _open("portable")) is None:
        return []
    features = portable.processor_features()
    return [name for name, needs in _BUILDS.items() if features & needs == needs and _open(name)]


@functools.cache
def open_library(name: str) -> Library:
    if name not in (builds := runnable_builds()):
        raise StartupError(f"--cpu-kernels is {name}, and these can run here: {', '.join([*builds, 'torch'])}")
    exports = _open(name)
    assert exports
    return Library(name, exports)
