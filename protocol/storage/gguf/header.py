"""Parses the header of a GGUF file: its metadata, and where each tensor lies.

`gguf.GGUFReader` needs the whole file, makes arrays for every token of a vocabulary, and trusts each count.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.protocol.errors import StartupError

MAGIC = b"GGUF"
MOST_HEADER_BYTES = 128 << 20
# The limit on keys, and on tensors.
MOST_ENTRIES = 1 << 16
MOST_ARRAY_ITEMS = 1 << 22

_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_VERSIONS = (2, 3)
_MOST_DIMENSIONS = 4
# `struct`'s codes for the types of values, by their numbers in a file.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Array:
    """An array in the metadata. It is decoded only when asked for, since most readers need no vocabulary."""

    kind: int
    length: int
    data: bytes

    def items(self) -> list[Any]:
        if self.kind != _STRING:
            return list(struct.unpack(f"<{self.length}{_NUMBERS[self.kind]}", self.data))
        data, read_length, end, texts = self.data, _LENGTH.unpack_from, 0, []
        for _ in range(self.length):
            start = end + 8
            end = start + read_length(data, end)[0]
            texts.append(data[start:end].decode("utf-8", "replace"))
        return texts


class TensorInfo(NamedTuple):
    # As torch gives it, which is the reverse of the file's order.
    shape: tuple[int, ...]
    # A name in `gguf.GGMLQuantizationType`.
    type_name: str
    file: str
    start: int
    size_bytes: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(file: str, chunks: Iterator[bytes]) -> Header:
    """Takes only as many of the file's `chunks` as hold the header."""
    reader = _Reader(file, chunks)
    reader.check_format()
    tensor_count, key_count = (reader.count(what, MOST_ENTRIES) for what in ("tensors", "keys"))
    metadata = {reader.text(): reader.value() for _ in range(key_count)}
    entries = [reader.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 8 or alignment % 8:
        raise reader.damaged(f"general.alignment is {alignment!r:.40}")
    data_start, tensors = reader.at + -reader.at % alignment, {}
    for name, info in entries:
        if name in tensors or info.start % alignment:
            raise reader.damaged(f"the tensor {name!r:.100} is repeated or misplaced")
        tensors[name] = info._replace(start=data_start + info.start)
    return Header(metadata, tensors)


class _Reader:
    def __init__(self, file: str, chunks: Iterator[bytes]) -> None:
        self._file, self._chunks, self._data, self.at = file, chunks, bytearray(), 0

    def damaged(self, fault: str) -> StartupError:
        return StartupError(f"{self._file} has a damaged GGUF header: {fault}")

    def check_format(self) -> None:
        if (magic := self._take(4)) != MAGIC:
            hint = ". It is in GGML's older format, and must be converted again" * (magic in _OLDER_MAGICS)
            hint += ". It is a Git LFS pointer, so run `git lfs pull`" * (magic == b"vers")
            raise StartupError(f"{self._file} is not a GGUF file: it starts with {magic!r}{hint}")
        if int.from_bytes(field := self._take(4), "big") in _VERSIONS:
            raise StartupError(f"{self._file} is a big-endian GGUF file, which is not supported")
        if (version := int.from_bytes(field, "little")) not in _VERSIONS:
            raise StartupError(f"{self._file} is in version {version} of GGUF, and only 2 and 3 are supported")

    def count(self, what: str, most: int, code: str = "Q") -> int:
        count: int = self._number(code)
        if count > most:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def text(self) -> str:
        return self._take(self._number("Q")).decode("utf-8", "replace")

    def value(self) -> Any:
        if (kind := self._number("I")) == _ARRAY:
            return self._array()
        if kind == _STRING:
            return self.text()
        value = self._number(code := self._code(kind))
        return float(f"{value:.7g}") if code == "f" and _is_short(value) else value

    def tensor(self) -> tuple[str, TensorInfo]:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # it loads numpy, which a supervisor is spared

        name, dimensions = self.text(), self.count("dimensions of a tensor", _MOST_DIMENSIONS, "I")
        shape = tuple(self._number("Q") for _ in range(dimensions))[::-1]
        if (number := self._number("I")) not in GGML_QUANT_SIZES:
            raise StartupError(f"the tensor {name:.100} of {self._file} is of ggml type {number}, which is unknown")
        kind = GGMLQuantizationType(number)
        block_weights, block_bytes = GGML_QUANT_SIZES[kind]
        if not shape or 0 in shape or shape[-1] % block_weights:
            raise self.damaged(f"the tensor {name!r:.100} has shape {list(shape)}, which {kind.name} cannot hold")
        size_bytes = math.prod(shape) // block_weights * block_bytes
        return name, TensorInfo(shape, kind.name, self._file, self._number("Q"), size_bytes)

    def _array(self) -> Array:
        kind, length = self._number("I"), self.count("items in an array", MOST_ARRAY_ITEMS)
        if kind != _STRING:
            return Array(kind, length, self._take(length * struct.calcsize(f"<{self._code(kind)}")))
        data, read_length, end, held = self._data, _LENGTH.unpack_from, self.at, 0
        for _ in range(length):
            if end + 8 > held:
                held = self._read_until(end + 8)
            end += 8 + read_length(data, end)[0]
        return Array(kind, length, self._take(end - self.at))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"a value is of type {kind}")
        return _NUMBERS[kind]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, size_bytes: int) -> bytes:
        start, self.at = self.at, self.at + size_bytes
        self._read_until(self.at)
        return bytes(memoryview(self._data)[start : self.at])

    def _read_until(self, end: int) -> int:
        if end > MOST_HEADER_BYTES:
            raise self.damaged(f"it claims to be longer than the limit of {MOST_HEADER_BYTES >> 20} MiB")
        while len(self._data) < end:
            if not (chunk := next(self._chunks, b"")):
                raise StartupError(f"{self._file} is cut off: it ends at {len(self._data):,} bytes, in its GGUF header")
            self._data += chunk
        return len(self._data)


def _is_short(value: float) -> bool:
    """Whether seven digits give this float32, as 0.6 gives 0.60000002. They are then what its author wrote."""
    return math.isfinite(value) and struct.pack("<f", float(f"{value:.7g}")) == struct.pack("<f", value)
