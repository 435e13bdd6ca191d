"""Writes pages to the folder, looks for them and reads them back, each on a thread of its own.

Whatever goes wrong with the disk, every question is answered within seconds, at worst by saying that all is missing.
"""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from octavo.protocol.messages.offload import KeyedPages
from octavo.worker.device import DeviceEvent
from octavo.worker.offload.copies import DevicePages, FileBuffer
from octavo.worker.offload.files import PageFiles

log = logging.getLogger(__name__)

# A thread that has spent this long on one file is taken to be stuck, as on a network mount whose server has gone.
STALL_S = 5.0
_READ_AHEAD_BYTES = 64 << 20


class CopyThread(ThreadPoolExecutor):
    """One thread that may copy to and from the device. It runs its work in order."""

    def __init__(self, device: torch.device, name: str) -> None:
        super().__init__(1, f"kv-{name}", self._begin, (device,))
        self._busy_since_s = math.inf

    @staticmethod
    def _begin(device: torch.device) -> None:
        torch.set_num_threads(1)  # or it would compete with the steps for all the cores
        if device.type == "cuda":
            torch.cuda.set_device(device)

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._busy_since_s > STALL_S

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        self.note_progress()
        try:
            yield
        finally:
            self.stop_clock()

    def stop_clock(self) -> None:
        """Call it before a wait for the device, whose steps may rightly take long."""
        self._busy_since_s = math.inf

    def note_progress(self) -> None:
        self._busy_since_s = time.monotonic()


class Permit:
    """A load's leave to write to its pages. Once it is withdrawn, the scheduler may give them to others."""

    def __init__(self) -> None:
        self.lock, self.is_valid = threading.Lock(), True

    def withdraw(self) -> None:
        with self.lock:
            self.is_valid = False


class Folder:
    """`find` and `read` block, and are for `finder` and `reader` to run. The rest return at once."""

    def __init__(self, files: PageFiles, pool: DevicePages, batch_pages: int) -> None:
        self.files, self._device, self._batch_pages = files, pool.device, batch_pages
        self.finder, self.reader, self._writer = (CopyThread(pool.device, name) for name in ("find", "read", "write"))
        self._read_buffer, self._write_buffer = FileBuffer(pool, batch_pages), FileBuffer(pool, batch_pages)
        self._files_ahead = max(_READ_AHEAD_BYTES // pool.page_bytes, 1)
        # The entries that are still to be written. A copy counts only if its entry is still here after it was made.
        self._pending: dict[bytes, KeyedPages] = {}
        # Keys whose files are still to be deleted, each with the last list that asked for it.
        self._doomed: dict[bytes, list[bytes]] = {}
        self._queue(self._trim)

    def write(self, entries: Iterable[KeyedPages]) -> None:
        if self._writer.is_stalled:
            return
        fresh = [entry for entry in entries if self._pending.setdefault(entry.key, entry) is entry]
        self._queue(partial(self._write, fresh, DeviceEvent(self._device), time.time_ns()))

    def cancel(self, keys: Iterable[bytes] | None = None) -> None:
        """Gives up these writes, or all."""
        for key in list(self._pending) if keys is None else keys:
            self._pending.pop(key, None)

    def delete(self, keys: list[bytes]) -> None:
        """The files go after the writes that are under way, and cannot be found or read in the meantime."""
        self._doomed |= dict.fromkeys(keys, keys)
        self._queue(partial(self._delete, keys))

    def finish_writes(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            self._writer.submit(int).result(timeout_s)

    def find(self, keys: list[bytes]) -> list[int]:
        """Returns the places of the keys that are missing."""
        missing = set(range(len(keys)))
        with self._reporting("read"), self.finder.watched(), self.files.open() as folder:
            for place, key in enumerate(keys):
                self.finder.note_progress()
                if key not in self._doomed and self.files.has(folder, key):
                    missing.remove(place)
        return sorted(missing)

    def read(self, entries: list[KeyedPages], after: DeviceEvent, permit: Permit) -> list[int]:
        """Fills the entries' pages, and returns the places of those that it could not."""
        buffer, filled, ahead, lead = self._read_buffer, set[bytes](), iter(entries), self._files_ahead
        with self._reporting("read"), self.reader.watched(), self.files.open() as folder:
            for batch in self._batches(entries):
                pages: list[int] = []
                for entry in batch:
                    for later in itertools.islice(ahead, lead):
                        self.reader.note_progress()
                        self.files.read_ahead(folder, later.key)
                    lead = 1
                    self.reader.note_progress()
                    content = buffer.content(len(pages), len(entry.pages))
                    if entry.key not in self._doomed and self.files.read(folder, entry.key, content):
                        pages += entry.pages
                        filled.add(entry.key)
                self.reader.stop_clock()
                with permit.lock:
                    if not permit.is_valid:
                        break
                    if pages:
                        buffer.place(pages, after)
        return [place for place, entry in enumerate(entries) if entry.key not in filled]

    def _queue(self, work: Callable[[], None]) -> None:
        """Nobody waits for the writer's results, so it reports its own faults."""

        def run() -> None:
            try:
                work()
            except Exception:
                log.exception("KV offloading: a write failed")

        self._writer.submit(run)

    def _write(self, entries: list[KeyedPages], after: DeviceEvent, time_ns: int) -> None:
        # The end of a prefix is useless without its beginning, so it counts as older.
        times_ns = {entry.key: time_ns - place for place, entry in enumerate(entries)}
        buffer, files = self._write_buffer, self.files
        with self._reporting("write to"), self._writer.watched(), files.open() as folder:
            # All are marked first, or making room could delete the beginning of this very prefix.
            due = filter(self._is_due, entries)
            absent = [entry for entry in due if not files.touch(folder, entry.key, times_ns[entry.key])]
            for batch in self._batches(filter(self._is_due, absent)):
                self._writer.stop_clock()
                buffer.fetch([page for entry in batch for page in entry.pages], after)
                first = 0
                for entry, is_sound in [(entry, self._is_due(entry)) for entry in batch]:
                    if is_sound:
                        self._writer.note_progress()
                        files.write(folder, entry.key, buffer.content(first, len(entry.pages)), times_ns[entry.key])
                    first += len(entry.pages)
        for entry in filter(self._is_due, entries):
            self._pending.pop(entry.key, None)

    def _is_due(self, entry: KeyedPages) -> bool:
        return self._pending.get(entry.key) is entry

    def _delete(self, keys: list[bytes]) -> None:
        with self._reporting("delete from"), self._writer.watched(), self.files.open() as folder:
            for key in keys:
                self._writer.note_progress()
                self.files.delete(folder, key)
                if self._doomed.get(key) is keys:
                    del self._doomed[key]

    def _trim(self) -> None:
        with self._reporting("write to"), self.files.open() as folder:
            self.files.trim(folder)

    def _batches(self, entries: Iterable[KeyedPages]) -> Iterator[list[KeyedPages]]:
        batch: list[KeyedPages] = []
        pages = 0
        for entry in entries:
            if (pages := pages + len(entry.pages)) > self._batch_pages:
                yield batch
                batch, pages = [], len(entry.pages)
            batch.append(entry)
        if batch:
            yield batch

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cost = "so pages will be computed again"
            self.files.warn_once(action, f"cannot {action} {self.files.path} ({error.strerror or error}), {cost}")
