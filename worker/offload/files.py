"""The folder's files: one for each page or recurrent state, private, checksummed, and bounded in total.

A file gets its name only once it is whole. It is not synced, since the checksum finds whatever a power cut loses. Any
number of processes may share the folder: they write in turns under a lock, whose file holds the total size.
"""

import contextlib
import fcntl
import hashlib
import heapq
import logging
import os
import re
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

import xxhash

log = logging.getLogger(__name__)

VERSION = 1
# The magic, the version, the digest of the model's identity and the page's key, and the length of the content.
_HEADER, _MAGIC, _CHECKSUM_BYTES = struct.Struct("<8sQ32sQ"), b"OCTAVOKV", 16
_TOTAL = struct.Struct("<Q")
# The folder that a user names may hold other things, and others may be able to list it.
SUBFOLDER = "octavo-kv"
_LOCK, _PARTIAL, _OWN_NAME = "lock", "partial", re.compile(r"[0-9a-f]{32}\.kv")
_BLOCK_BYTES = 4096
# This much of a disk is left free for other programs, or a twentieth of a small one.
_SPARED_BYTES, _SPARED_SHARE = 2 * 10**9, 0.05
# A scan lists this share of the files for eviction, so the total is corrected long before they have all been replaced.
_LISTED_SHARE = 1 / 8
# A link, or a pipe that would block, may have been put in a file's place.
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK


@contextlib.contextmanager
def open_folder(path: Path) -> Iterator[int]:
    """Yields a descriptor of the subfolder, which it makes if need be. It refuses one that others could have filled."""
    for folder in (path, path / SUBFOLDER):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        _check_private(folder, folder.stat())
    descriptor = os.open(path / SUBFOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _check_private(path / SUBFOLDER, status := os.fstat(descriptor))
        if stat.S_IMODE(status.st_mode) != 0o700:
            os.fchmod(descriptor, 0o700)
        yield descriptor
    finally:
        os.close(descriptor)


def _check_private(folder: Path, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user (uid {status.st_uid})")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder} (mode {stat.S_IMODE(status.st_mode):o})")


def _is_own(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _on_disk(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _BLOCK_BYTES


def file_bytes(content_bytes: int) -> int:
    """What a file counts for against the limit."""
    return _on_disk(_HEADER.size + content_bytes + _CHECKSUM_BYTES)


class PageFiles:
    """One rank's files. `folder` is always a descriptor from `open`. Only one thread may write."""

    def __init__(self, path: Path, identity: bytes, limit_bytes: int) -> None:
        self.path, self._identity, self._limit_bytes = path, identity, limit_bytes
        # The modification times, names and sizes of the oldest files at the last scan. The oldest is last.
        self._oldest: list[tuple[int, str, int]] = []
        self._has_scanned = False
        self._logged: set[str] = set()

    def open(self) -> contextlib.AbstractContextManager[int]:
        if not (self.path / SUBFOLDER).exists():
            self.warn_once("deleted", f"{self.path / SUBFOLDER} was deleted, so its pages will be computed again")
        return open_folder(self.path)

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            log.warning("KV offloading: %s. This is logged only once", message)

    def has(self, folder: int, key: bytes) -> bool:
        return os.access(self._locate(key)[1], os.F_OK, dir_fd=folder)

    def touch(self, folder: int, key: bytes, time_ns: int) -> bool:
        """Marks a file as used. Returns whether there is one."""
        try:
            os.utime(self._locate(key)[1], ns=(time_ns, time_ns), dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return False
        return True

    def delete(self, folder: int, key: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._locate(key)[1], dir_fd=folder)

    def read_ahead(self, folder: int, key: bytes) -> None:
        """Has the system start to read a file, so that the disk has many to work on at once."""
        with contextlib.suppress(AttributeError, OSError):  # macOS has no such call, and `read` reports any fault
            descriptor = os.open(self._locate(key)[1], os.O_RDONLY | _SAFELY, dir_fd=folder)
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

    def read(self, folder: int, key: bytes, content: memoryview) -> bool:
        """Fills `content`, and returns whether it is right. A bad file is deleted, so that it is written again."""
        (digest, name), header, checksum = self._locate(key), bytearray(_HEADER.size), bytearray(_CHECKSUM_BYTES + 1)
        try:
            with open(os.open(name, os.O_RDONLY | _SAFELY, dir_fd=folder), "rb", buffering=0) as file:
                if _is_own(os.fstat(file.fileno())):
                    read_bytes = os.readv(file.fileno(), [header, content, checksum])
                    is_whole = read_bytes == _HEADER.size + len(content) + _CHECKSUM_BYTES
                    if is_whole and (bytes(header), bytes(checksum[:-1])) == _wrapping(digest, content):
                        return True
            fault = "is truncated or damaged"
        except FileNotFoundError:
            return False
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        self.warn_once("damaged", f"{self.path / SUBFOLDER / name} {fault}, so its page will be computed again")
        with contextlib.suppress(OSError):
            self.delete(folder, key)
        return False

    def write(self, folder: int, key: bytes, content: memoryview, time_ns: int) -> None:
        """Makes room by deleting the least recently used files. Raises `OSError` if it cannot write."""
        digest, name = self._locate(key)
        header, checksum = _wrapping(digest, content)
        with self._room_for(folder, file_bytes(len(content))):
            try:
                descriptor = os.open(_PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _SAFELY, 0o600, dir_fd=folder)
                with open(descriptor, "wb") as file:
                    file.writelines([header, content, checksum])
                os.utime(_PARTIAL, ns=(time_ns, time_ns), dir_fd=folder)
                os.rename(_PARTIAL, name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                with contextlib.suppress(OSError):
                    os.unlink(_PARTIAL, dir_fd=folder)
                raise

    def trim(self, folder: int) -> None:
        """Applies the limit, which may be lower than it was, and removes what a kill left half written."""
        with self._room_for(folder, 0), contextlib.suppress(FileNotFoundError):
            os.unlink(_PARTIAL, dir_fd=folder)

    @contextlib.contextmanager
    def _room_for(self, folder: int, size_bytes: int) -> Iterator[None]:
        """Holds the lock. A file is counted before it is written, so a kill can only leave the total too high."""
        lock = os.open(_LOCK, os.O_RDWR | os.O_CREAT | _SAFELY, 0o600, dir_fd=folder)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored = os.pread(lock, _TOTAL.size, 0)
            is_known = self._has_scanned and len(stored) == _TOTAL.size
            total_bytes = self._evict(folder, _TOTAL.unpack(stored)[0] if is_known else self._scan(folder), size_bytes)
            os.pwrite(lock, _TOTAL.pack(total_bytes + size_bytes), 0)
            try:
                yield
            except OSError:
                os.pwrite(lock, _TOTAL.pack(total_bytes), 0)
                raise
        finally:
            os.close(lock)

    def _evict(self, folder: int, total_bytes: int, size_bytes: int) -> int:
        """Returns the total, once there is room for that much more."""
        disk = os.fstatvfs(folder)
        spared_bytes = min(_SPARED_BYTES, int(disk.f_blocks * disk.f_frsize * _SPARED_SHARE))
        # A file system that does not know its size says 0.
        lacking_bytes = spared_bytes + size_bytes - disk.f_bavail * disk.f_frsize if disk.f_blocks and size_bytes else 0
        if lacking_bytes > total_bytes:
            raise OSError(f"its disk has under {spared_bytes / 1e9:.2g} GB free")
        while lacking_bytes > 0 or total_bytes + size_bytes > self._limit_bytes:
            if not self._oldest:
                if not (total_bytes := self._scan(folder)):
                    break
                continue
            time_ns, name, own_bytes = self._oldest.pop()
            with contextlib.suppress(FileNotFoundError):
                if os.stat(name, dir_fd=folder, follow_symlinks=False).st_mtime_ns == time_ns:  # or it was used since
                    os.unlink(name, dir_fd=folder)
                    total_bytes, lacking_bytes = total_bytes - own_bytes, lacking_bytes - own_bytes
        return max(total_bytes, 0)

    def _scan(self, folder: int) -> int:
        """Lists the oldest files, of any model or version, and returns the size of all."""
        found = []
        with os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if _OWN_NAME.fullmatch(entry.name) and _is_own(status := entry.stat(follow_symlinks=False)):
                        found.append((status.st_mtime_ns, entry.name, _on_disk(status.st_size)))
        self._oldest, self._has_scanned = heapq.nsmallest(int(len(found) * _LISTED_SHARE) + 1, found)[::-1], True
        return sum(size_bytes for _, _, size_bytes in found)

    def _locate(self, key: bytes) -> tuple[bytes, str]:
        digest = hashlib.sha256(self._identity + key).digest()
        return digest, f"{digest[:16].hex()}.kv"


def _wrapping(digest: bytes, content: memoryview) -> tuple[bytes, bytes]:
    """The header and the checksum that a file with this content has."""
    checksum = xxhash.xxh3_128(header := _HEADER.pack(_MAGIC, VERSION, digest, len(content)))
    checksum.update(content)
    return header, checksum.digest()
