"""A loader that saves each matrix and tensor that it makes, or maps those that an earlier start saved.

A model is built by the same calls on every start, so the results are stored in the order of the calls.
"""

import contextlib
import functools
import logging
import mmap
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
import torch
from torch import Tensor

from octavo.protocol import host
from octavo.protocol.config.settings import Settings
from octavo.worker.device import huge_page_zeros
from octavo.worker.kernels.cpu.library import Library
from octavo.worker.loader.cache import encoding, keys
from octavo.worker.loader.cache.files import EntryWriter, UnusableError, map_entry
from octavo.worker.loader.loader import Loader
from octavo.worker.quantization.codes import Codes

log = logging.getLogger(__name__)

Made = TypeVar("Made")
# A mapped file's pages are dropped each time that this much more has been made of them, to keep the peak memory low.
_PIECE_BYTES = 32 << 20


class _Call(NamedTuple):
    # A running checksum of the descriptions of this call and all earlier ones.
    trail: int
    result: Any
    placed_bytes: int


class _Index(NamedTuple):
    calls: list[_Call]
    # The checkpoint's tensors that were read to make the results.
    read_names: list[str]


def load_cached(
    load: Callable[[Loader], Made], loader: Loader, config: dict[str, Any], library: Library, settings: Settings
) -> Made:
    """Calls `load`, through the cache if the weights are quantised. A fault of the cache only makes it slower."""
    if not (settings.weight_cache_gb and loader.source.files and (loader.quantize or loader.quant_config)):
        return load(loader)
    path = keys.cache_folder(settings) / keys.file_name(loader, config, library, settings)
    key = keys.file_key(path.name, loader)
    try:
        replayer = _Replayer(loader, path, key)
    except FileNotFoundError:
        pass
    except (OSError, UnusableError) as error:
        log.info("the cached weights in %s are not used: %s", path, error)
    else:
        return load(_CachingLoader(loader, replayer))
    recorder = _Recorder(loader, path, key, int(settings.weight_cache_gb * 1e9))
    try:
        model = load(_CachingLoader(loader, recorder))
        recorder.commit()
    finally:
        recorder.close()
    return model


class _Calls:
    """The calls of one load, which all scopes of its loader share."""

    def __init__(self, loader: Loader, path: Path) -> None:
        self._loader, self._path, self._trail, self._is_nested = loader, path, 0, False

    def note(self, description: str) -> None:
        if not self._is_nested:
            self._trail = zlib.crc32(description.encode(errors="replace"), self._trail)

    def call(self, description: str, compute: Callable[[], Made], is_final: bool = True) -> Made:
        """A result that is not final only serves to make another, and so is not stored."""
        if self._is_nested:
            return compute()
        self.note(description)
        return cast(Made, self._call(functools.partial(self._compute, compute), is_final))

    def _call(self, compute: Callable[[], Any], is_final: bool) -> Any:
        raise NotImplementedError

    def _compute(self, compute: Callable[[], Made]) -> Made:
        """The loader's methods call each other, and only the outermost call counts."""
        was_nested, self._is_nested = self._is_nested, True
        try:
            return compute()
        finally:
            self._is_nested = was_nested


class _Recorder(_Calls):
    def __init__(self, loader: Loader, path: Path, key: bytes, limit_bytes: int) -> None:
        super().__init__(loader, path)
        self._calls: list[_Call] = []
        self._writer: EntryWriter | None = None
        self._undropped_bytes = 0
        try:
            self._writer = EntryWriter(path, key, limit_bytes)
        except (OSError, UnusableError) as error:
            self._give_up(error)

    def commit(self) -> None:
        if writer := self._writer:
            try:
                writer.commit(msgspec.msgpack.encode(_Index(self._calls, sorted(self._loader.source.read_names))))
                log.info("saved %.2f GB of weights in %s, for the next start", writer.size_bytes / 1e9, self._path)
            except (OSError, UnusableError) as error:
                self._give_up(error)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def _call(self, compute: Callable[[], Any], is_final: bool) -> Any:
        layout = self._loader.layout
        before_bytes, result = layout.placed_bytes, compute()
        placed_bytes = layout.placed_bytes - before_bytes
        if self._writer:
            try:
                # It is saved at once, since the caller may change it in place, as it will on a later start.
                saved = encoding.encode(result, self._writer.append) if is_final else isinstance(result, Codes)
                self._calls.append(_Call(self._trail, saved, placed_bytes))
            except (OSError, UnusableError) as error:
                self._give_up(error)
        self._undropped_bytes += placed_bytes
        if self._undropped_bytes > _PIECE_BYTES:
            self._undropped_bytes = 0
            host.drop_mapped_pages(self._loader.source.files)
        return result

    def _give_up(self, error: Exception) -> None:
        log.warning("the weights are not saved in %s, so the next start is slow too: %s", self._path.parent, error)
        self.close()


class _Replayer(_Calls):
    def __init__(self, loader: Loader, path: Path, key: bytes) -> None:
        super().__init__(loader, path)
        huge_bytes = host.huge_mapped_bytes()
        mapped, encoded = map_entry(path, key)
        index = msgspec.msgpack.decode(encoded, type=_Index)
        self._file, self._calls = torch.frombuffer(mapped, dtype=torch.uint8), iter(index.calls)
        self._has_diverged = False
        loader.source.mark_read(index.read_names)
        log.info("mapped %.2f GB of cached weights from %s", len(mapped) / 1e9, path)
        if huge_bytes is not None and (host.huge_mapped_bytes() or 0) - huge_bytes < len(mapped) // 2 - _PIECE_BYTES:
            log.info("they are copied to memory, since the file got few huge pages, without which decoding is slower")
            self._file = _copy_to_huge_pages(mapped)
        else:
            loader.layout.mapped_bytes += len(mapped)

    def _call(self, compute: Callable[[], Any], is_final: bool) -> Any:
        call = next(self._calls, None)
        if self._has_diverged or call is None or call.trail != self._trail:
            self._diverge()
            return compute()
        if not is_final:
            return _DeferredCodes(compute) if call.result else compute()
        self._loader.layout.placed_bytes += call.placed_bytes
        return encoding.decode(call.result, self._file)

    def _diverge(self) -> None:
        if not self._has_diverged:
            log.warning("%s holds other layers than this model loads, so the rest come from its checkpoint", self._path)
            with contextlib.suppress(OSError):
                self._path.unlink()
        self._has_diverged = True


def _copy_to_huge_pages(mapped: mmap.mmap) -> Tensor:
    copy, source = huge_page_zeros(len(mapped)), torch.frombuffer(mapped, dtype=torch.uint8)
    for start in range(0, len(mapped), _PIECE_BYTES):
        copy[start : start + _PIECE_BYTES] = source[start : start + _PIECE_BYTES]
        mapped.madvise(mmap.MADV_DONTNEED, start, _PIECE_BYTES)
    return copy


class _DeferredCodes(Codes):
    """Codes that are read or rounded only if something looks at them, which a call that is replayed does not."""

    def __init__(self, compute: Callable[[], Codes]) -> None:
        vars(self)["compute"] = functools.cache(compute)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return Codes if name == "__class__" else super().__getattribute__(name)
        return getattr(vars(self)["compute"](), name)


def _stored(method: Callable[..., Made]) -> Callable[..., Made]:
    """Makes the cache hold the results of this method of `Loader`."""

    def through_cache(self: "_CachingLoader", *arguments: Any, **keywords: Any) -> Made:
        return self.calls.call(method.__name__, lambda: method(self, *arguments, **keywords))

    return through_cache


class _CachingLoader(Loader):
    def __init__(self, loader: Loader, calls: _Calls) -> None:
        vars(self).update(vars(loader))
        self.calls = calls

    are_equal = _stored(Loader.are_equal)
    place = _stored(Loader.place)
    matrix = _stored(Loader.matrix)
    float32_matrix = _stored(Loader.float32_matrix)
    stack_experts = _stored(Loader.stack_experts)
    by_head = _stored(Loader.by_head)

    def view(self, name: str, *shape: int) -> Tensor:
        self.calls.note(self.prefix + name)
        return super().view(name, *shape)

    def read(self, *arguments: Any, **keywords: Any) -> Tensor | Codes:
        compute = functools.partial(super().read, *arguments, **keywords)
        return self.calls.call(repr((arguments, keywords)), compute, is_final=False)
