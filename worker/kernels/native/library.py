"""Finds the best build of the kernels that this processor can run."""

import ctypes
import functools
import importlib.util
import struct
from collections.abc import Callable

from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker import tapes

_AVX2, _AVX512, _VNNI, _BF16 = 1, 2, 4, 8
# The best first, each with the features that it needs.
_BUILDS = {"avx512": _AVX512, "avx2": _AVX2, "portable": 0}

Field = int | float | Tensor | None


def pack(*fields: Field) -> bytes:
    """A kernel's struct. A tensor becomes its address, so it must outlive the struct's use."""
    kinds = "".join(["d" if isinstance(field, float) else "q" for field in fields])
    return struct.pack(kinds, *[field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields])


class Library:
    def __init__(self, name: str, exports: ctypes.CDLL) -> None:
        features = exports.processor_features() if name == "avx512" else 0
        self.name, self._exports = name, exports
        self.has_int8_dots, self.has_bfloat16_dots = bool(features & _VNNI), bool(features & _BF16)
        self.panel_outputs: int = exports.panel_outputs()

    def address(self, kernel: str) -> int:
        return ctypes.cast(getattr(self._exports, kernel), ctypes.c_void_p).value or 0

    def call(self, function: str, *arguments: bytes | int | Tensor) -> None:
        """Other Python threads run meanwhile."""
        words = (one.data_ptr() if isinstance(one, Tensor) else one for one in arguments)
        typed = [ctypes.c_int64(one) if isinstance(one, int) else one for one in words]
        tapes.do(functools.partial(_call, getattr(self._exports, function), typed, arguments))


def _call(function: Callable[..., object], typed: list[ctypes.c_int64 | bytes], kept_alive: object) -> None:
    function(*typed)


@functools.cache
def _open(name: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._{name}")
    return ctypes.CDLL(spec.origin) if spec else None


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
