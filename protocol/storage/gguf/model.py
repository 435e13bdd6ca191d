"""A model in one GGUF file or a set of shards, here or on the hub."""

import contextlib
import functools
import logging
import struct
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from octavo.protocol.errors import StartupError
from octavo.protocol.storage.gguf.header import MAGIC, Array, Header, TensorInfo, read_header
from octavo.protocol.storage.gguf.naming import shards_of

if TYPE_CHECKING:
    from octavo.protocol.storage.hub import Snapshot

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20
_MOST_FACTOR_BYTES = 1 << 16
REQUIRED: Any = object()


def is_gguf_file(path: Path) -> bool:
    """Ollama's files have no ending, so the first bytes count too."""
    if not path.is_file():
        return False
    with contextlib.suppress(OSError):
        if path.suffix.lower() != ".gguf":
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return True  # its reader says what is wrong with it


class GGUFModel:
    """`name` is that of any of its files in `folder`. Only `download` fetches more from the hub than their headers."""

    def __init__(self, folder: Path, name: str, snapshot: "Snapshot | None") -> None:
        self._folder, self._snapshot, self.names = folder, snapshot, shards_of(name)
        self.name = self.names[0]

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """A value from the metadata, checked against the type `kind`."""
        if (value := self._first.metadata.get(key)) is None:
            if default is REQUIRED:
                raise StartupError(f"{self.name} lacks the key {key}")
            return default
        try:
            return msgspec.convert(value.items() if isinstance(value, Array) else value, kind)
        except msgspec.ValidationError as error:
            raise StartupError(f"{self.name}, key {key}: {error}") from None

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture", str))

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        tensors = dict(self._first.tensors)
        for number, name in enumerate(self.names[1:], 1):
            tensors |= self._read_header(name, number).tensors
        if len(tensors) != (count := self.get("split.tensors.count", int, len(tensors))):
            raise StartupError(f"the shards of {self.name} hold {len(tensors)} tensors, and should hold {count}")
        return tensors

    def factors(self, name: str) -> list[float]:
        """A short tensor in float32 that is part of the configuration."""
        if not (info := self.tensors.get(name)) or info.type_name != "F32" or info.size_bytes > _MOST_FACTOR_BYTES:
            raise StartupError(f"{self.name} needs a tensor {name}, as a short list in F32")
        data = b""
        with contextlib.closing(self._chunks(info.file, info.start)) as chunks:
            while len(data) < info.size_bytes:
                if not (chunk := next(chunks, b"")):
                    raise StartupError(f"{info.file} is cut off: it ends before its tensor {name}")
                data += chunk
        return list(struct.unpack_from(f"<{info.size_bytes // 4}f", data))

    def download(self) -> list[Path]:
        """The paths of its files, which are all here and whole once this returns."""
        for number, name in enumerate(self.names, 1):
            if self._snapshot and not (self._folder / name).is_file():
                log.info("downloading weight file %d of %d", number, len(self.names))
                self._snapshot.download(name)
            self._check_size(name, self.tensors)
        return self.paths

    @property
    def paths(self) -> list[Path]:
        return [self._folder / name for name in self.names]

    @functools.cached_property
    def _first(self) -> Header:
        return self._read_header(self.name, 0)

    def _read_header(self, name: str, number: int) -> Header:
        with contextlib.closing(self._chunks(name, 0)) as chunks:
            header = read_header(name, chunks)
        place = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if place != (number, len(self.names)):
            raise StartupError(
                f"{name} is not the shard that its name says: its split.no and split.count are {place!r:.60}. "
                "The shards of a model need their own names, as in NAME-00001-of-00002.gguf"
            )
        if (self._folder / name).is_file():
            self._check_size(name, header.tensors)
        return header

    def _check_size(self, name: str, tensors: dict[str, TensorInfo]) -> None:
        needed = max((info.start + info.size_bytes for info in tensors.values() if info.file == name), default=0)
        if (size_bytes := (self._folder / name).stat().st_size) < needed:
            raise StartupError(f"{name} is cut off: it has {size_bytes:,} bytes, and its tensors need {needed:,}")

    def _chunks(self, name: str, start: int) -> Generator[bytes, None, None]:
        if not (path := self._folder / name).is_file():
            if not (self._snapshot and name in (self._snapshot.listing or ())):
                raise StartupError(f"the shard {name} is missing, and the model needs all {len(self.names)}")
            yield from self._snapshot.stream(name, start)
            return
        try:
            with path.open("rb") as file:
                file.seek(start)
                yield from iter(functools.partial(file.read, _CHUNK_BYTES), b"")
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
