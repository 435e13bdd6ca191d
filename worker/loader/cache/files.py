"""The cache's files: writing one, checking and mapping it, and evicting the least recently used.

A file holds a key, the tensors' bytes, an index, the index's length, and a checksum of all those. It gets its name only
once it is whole, and is never written again, so evicting or replacing it cannot harm a process that has it mapped.
"""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
import re
import shutil
import stat
import struct
import tempfile
from pathlib import Path

import xxhash

log = logging.getLogger(__name__)

_LENGTH, _CHECKSUM_BYTES = struct.Struct("<Q"), 16
_LINE_BYTES = 64
# Linux can map a file with huge pages only if it was written or read in such pieces.
_HUGE_PAGE_BYTES = 2 << 20
# The cache leaves this much of its disk free, for downloads, logs and other programs.
_SPARED_BYTES = 2 * 10**9
# Python's `mmap` has no name for it.
_MADV_POPULATE_READ = 22
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.(weights|\w+\.partial)")


class UnusableError(Exception):
    """Says why a file of the cache cannot be used or written."""


def map_entry(path: Path, key: bytes) -> tuple[mmap.mmap, bytes]:
    """Checks and maps a file, and returns it with its index. Writing to the map changes only this process's copy."""
    # A link, or a pipe that would block, may have been put in its place.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        # The index gives the kernels their sizes, so it must be as trusted as the code.
        if not _is_own(status) or status.st_mode & stat.S_IWOTH:
            raise UnusableError("another user may have written it")
        if status.st_size < len(key) + _LENGTH.size + _CHECKSUM_BYTES:
            raise UnusableError("it is truncated")
        mapped = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
        with contextlib.suppress(OSError):  # the disk may be read-only
            os.utime(descriptor)
    finally:
        os.close(descriptor)
    # A plain read, even of the key alone, would start a read-ahead of the whole file in small pages.
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
        mapped.madvise(mmap.MADV_HUGEPAGE)
    _prefault(mapped, len(key))
    if mapped[: len(key)] != key:
        raise UnusableError("the checkpoint or the software has changed since it was written")
    _prefault(mapped, len(mapped))
    content = memoryview(mapped)[:-_CHECKSUM_BYTES]
    if xxhash.xxh3_128_digest(content) != mapped[-_CHECKSUM_BYTES:]:
        raise UnusableError("it is truncated or damaged")
    [index_bytes] = _LENGTH.unpack(content[-_LENGTH.size :])
    return mapped, bytes(content[-_LENGTH.size - index_bytes : -_LENGTH.size])


def _prefault(mapped: mmap.mmap, size_bytes: int) -> None:
    """Brings in the first bytes. A bad sector then raises an error, where a plain access would raise SIGBUS."""
    try:
        mapped.madvise(_MADV_POPULATE_READ, 0, size_bytes)
    except OSError as error:
        if error.errno != errno.EINVAL:  # before Linux 5.14, computing the checksum brings the pages in
            raise


def _is_own(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


class EntryWriter:
    """Writes a file under a temporary name. Its lock, which a kill releases, tells others that it is not abandoned."""

    def __init__(self, path: Path, key: bytes, limit_bytes: int) -> None:
        self._path, self._limit_bytes = path, limit_bytes
        self._pending, self._checksum, self.size_bytes = bytearray(), xxhash.xxh3_128(), 0
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        evict(path.parent, limit_bytes)
        descriptor, name = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
        self._file, self._temporary = os.fdopen(descriptor, "wb"), Path(name)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self._write(key)

    def append(self, content: memoryview) -> int:
        """Adds a tensor's bytes, and returns their offset."""
        self._write(bytes(-self.size_bytes % _LINE_BYTES))
        offset = self.size_bytes
        self._write(content)
        return offset

    def commit(self, index: bytes) -> None:
        """Gives the file its name. It is not synced, since the checksum finds whatever a power cut loses."""
        self._write(index + _LENGTH.pack(len(index)))
        self._write(self._checksum.digest())
        self._flush()
        self._temporary.replace(self._path)
        evict(self._path.parent, self._limit_bytes, kept=self._path)

    def close(self) -> None:
        """Removes the file, unless it was committed."""
        with contextlib.suppress(OSError):
            self._temporary.unlink()
        with contextlib.suppress(OSError):
            self._file.close()

    def _write(self, content: bytes | memoryview) -> None:
        self.size_bytes += len(content)
        if self.size_bytes > self._limit_bytes:
            raise UnusableError(f"they take more than --weight-cache-gb, which is {self._limit_bytes / 1e9:g}")
        self._checksum.update(content)
        while content:
            room_bytes = _HUGE_PAGE_BYTES - len(self._pending)
            self._pending += content[:room_bytes]
            content = content[room_bytes:]
            if len(self._pending) == _HUGE_PAGE_BYTES:
                self._flush()

    def _flush(self) -> None:
        while shutil.disk_usage(self._path.parent).free < _SPARED_BYTES:
            if not (entries := _entries(self._path.parent)):
                raise UnusableError(f"its disk has under {_SPARED_BYTES / 1e9:g} GB free")
            _remove(next(iter(entries)))
        self._file.write(self._pending)
        self._file.flush()
        self._pending.clear()


def evict(folder: Path, limit_bytes: int, kept: Path | None = None) -> None:
    """Removes the least recently used files until the rest fit."""
    entries = _entries(folder)
    excess_bytes = sum(entries.values()) - limit_bytes
    for path, size_bytes in entries.items():
        if excess_bytes > 0 and path != kept:
            _remove(path)
            excess_bytes -= size_bytes


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    log.info("evicted %s from the weight cache", path)


def _entries(folder: Path) -> dict[Path, int]:
    """The sizes of this user's whole files, the least recently used first. It removes those that a kill cut short."""
    found = []
    for path in folder.iterdir():
        # Another process may remove it meanwhile, or hold its lock.
        with contextlib.suppress(FileNotFoundError, BlockingIOError):
            if not (_OWN_NAME.fullmatch(path.name) and _is_own(status := path.lstat())):
                continue
            if path.suffix == ".weights":
                found.append((status.st_mtime_ns, path, status.st_size))
                continue
            with path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
    return {path: size_bytes for _, path, size_bytes in sorted(found)}
