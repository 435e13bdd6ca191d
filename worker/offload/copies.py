"""Copies pages between the device's pool and host memory.

On the host a page is one row, with its parts from all of the pool's tensors end to end. On a GPU, rows are gathered or
scattered in a staging buffer, and cross the bus between that and pinned memory on a stream of their own. A CPU takes
the same steps, each of which is then finished when its call returns.
"""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.device import DeviceEvent, huge_page_zeros, upload

# The widest type that torch indexes. The bytes of a page's part are always a multiple of it.
_WORD = torch.int64
_BATCH_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}
# A GPU has staging for all that one step can evict, up to this much. Past it, the step waits for the bus.
_MOST_EVICTION_BYTES = 1 << 30


class Staging(NamedTuple):
    """The pages in a batch, and how many batches of evicted pages can be on their way at once."""

    batch_pages: int
    eviction_batches: int

    @classmethod
    def choose(cls, device: torch.device, page_bytes: int, state_pages: int, step_pages: int) -> "Staging":
        on_cpu = device.type == "cpu"
        batch_pages = max(_BATCH_BYTES["cpu" if on_cpu else "cuda"] // page_bytes, state_pages, 1)
        evicted_pages = min(step_pages, _MOST_EVICTION_BYTES // page_bytes)
        return cls(batch_pages, 1 if on_cpu else max(-(-evicted_pages // batch_pages), 2))


def host_rows(count: int, page_bytes: int, device: torch.device) -> Tensor:
    """Resident memory for pages. For a GPU it is pinned in place, since torch would round it up to a power of two."""
    memory = huge_page_zeros(count * page_bytes)
    if device.type == "cuda":
        runtime = torch.cuda.cudart()
        if status := int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            raise StartupError(f"cannot pin {memory.nbytes / 1e9:.2f} GB for KV offloading: CUDA error {status}")
        weakref.finalize(memory.untyped_storage(), runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
    else:  # or the step that first evicts to it would wait for the system to provide it
        memory.zero_()
    return memory.view(_WORD).view(count, -1)


class SideStream:
    """A CUDA stream beside that of the steps."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def after(self, *events: DeviceEvent) -> Iterator[None]:
        """Work in this block goes to the stream, behind these events."""
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            for event in events:
                event.wait()
            yield


class DevicePages:
    """The KV cache's pool, seen as whole pages."""

    def __init__(self, tensors: Sequence[Tensor], pages: int) -> None:
        self.device = tensors[0].device
        self._parts = [tensor.view(torch.uint8).view(_WORD).view(pages + 1, -1) for tensor in tensors]
        self._widths = [part.shape[1] for part in self._parts]
        self.page_bytes = sum(self._widths) * _WORD.itemsize

    def new_rows(self, count: int) -> Tensor:
        return torch.empty((count, sum(self._widths)), dtype=_WORD, device=self.device)

    def make_resident(self, pages: int) -> None:
        """Clears the pages that are handed out first, so that a CPU's memory for them is there before they are used."""
        for part in self._parts:
            part[: pages + 1].zero_()

    def gather(self, pages: Sequence[int], rows: Tensor) -> None:
        indices = upload(np.array(pages, np.int64), self.device)
        for part, columns in zip(self._parts, rows[: len(pages)].split_with_sizes(self._widths, 1), strict=True):
            torch.index_select(part, 0, indices, out=columns)

    def scatter(self, pages: Sequence[int], rows: Tensor) -> None:
        indices = upload(np.array(pages, np.int64), self.device)
        for part, columns in zip(self._parts, rows[: len(pages)].split_with_sizes(self._widths, 1), strict=True):
            part.index_copy_(0, indices, columns)


class HostPages:
    """The pool of pages in host memory, whose numbers start at 1, as the device's do."""

    def __init__(self, pool: DevicePages, pages: int, staging: Staging) -> None:
        self._pool, self._batch_pages, device = pool, staging.batch_pages, pool.device
        self._rows = host_rows(pages, pool.page_bytes, device)
        self._eviction_stream, self._load_stream = SideStream(device), SideStream(device)
        self._load_buffer = pool.new_rows(staging.batch_pages)
        # Buffers for evictions, each with the event after which it is free. The last was used last.
        self._buffers = deque(
            (pool.new_rows(staging.batch_pages), DeviceEvent(device)) for _ in range(staging.eviction_batches)
        )

    @property
    def evicted(self) -> DeviceEvent:
        """After this event, host memory has all that has been evicted so far."""
        return self._buffers[-1][1]

    def evict(self, pages: Sequence[int], host_pages: Sequence[int]) -> None:
        """Queues the copies. Later steps wait only until the pages are gathered, which is a copy within the device."""
        for batch, runs in self._batches(pages, host_pages):
            buffer, freed = self._buffers.popleft()
            freed.wait()
            self._pool.gather(batch, buffer)
            with self._eviction_stream.after(DeviceEvent(self._pool.device)):
                for places, rows in runs:
                    rows.copy_(buffer[places], non_blocking=True)
                self._buffers.append((buffer, DeviceEvent(self._pool.device)))

    def load(self, pages: Sequence[int], host_pages: Sequence[int], *after: DeviceEvent) -> None:
        """Returns once the pages are filled, so call it on a thread."""
        with self._load_stream.after(*after):
            for batch, runs in self._batches(pages, host_pages):
                for places, rows in runs:
                    self._load_buffer[places].copy_(rows, non_blocking=True)
                self._pool.scatter(batch, self._load_buffer)
            DeviceEvent(self._pool.device).synchronize()

    def _batches(
        self, pages: Sequence[int], host_pages: Sequence[int]
    ) -> Iterator[tuple[list[int], list[tuple[slice, Tensor]]]]:
        """Yields a batch of the device's pages, with the places and rows of each run of neighbours on the host."""
        pairs = sorted(zip(host_pages, pages, strict=True))
        for start in range(0, len(pairs), self._batch_pages):
            own, batch = zip(*pairs[start : start + self._batch_pages], strict=True)
            breaks = [at for at in range(1, len(own)) if own[at] != own[at - 1] + 1]
            runs = itertools.pairwise([0, *breaks, len(own)])
            yield list(batch), [(slice(first, end), self._rows[own[first] - 1 : own[end - 1]]) for first, end in runs]


class FileBuffer:
    """One thread's way between the device's pool and a batch of files. Its calls return once their copies are done."""

    def __init__(self, pool: DevicePages, batch_pages: int) -> None:
        self._pool, self._stream = pool, SideStream(pool.device)
        self._rows = host_rows(batch_pages, pool.page_bytes, pool.device)
        self._staging = self._rows if pool.device.type == "cpu" else pool.new_rows(batch_pages)
        self._bytes = self._rows.numpy().data.cast("B")

    def content(self, first: int, pages: int) -> memoryview:
        return self._bytes[first * self._pool.page_bytes : (first + pages) * self._pool.page_bytes]

    def fetch(self, pages: Sequence[int], after: DeviceEvent) -> None:
        with self._stream.after(after):
            self._pool.gather(pages, self._staging)
            self._rows[: len(pages)].copy_(self._staging[: len(pages)], non_blocking=True)
            DeviceEvent(self._pool.device).synchronize()

    def place(self, pages: Sequence[int], after: DeviceEvent) -> None:
        with self._stream.after(after):
            self._staging[: len(pages)].copy_(self._rows[: len(pages)], non_blocking=True)
            self._pool.scatter(pages, self._staging)
            DeviceEvent(self._pool.device).synchronize()
