"""Gets each request's images processed, off the tokenizer's loop, and bounds the memory that they take."""

import hashlib
import os
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from octavo.protocol import limits
from octavo.protocol.background import Background
from octavo.protocol.errors import RequestError, field_names
from octavo.protocol.messages.requests import ChatImage
from octavo.services.tokenizer.images.messages import Processed
from octavo.services.tokenizer.images.pool import ProcessorPool

# The file's SHA-256, whether the detail is low, and the `cache_salt`.
_Key = tuple[bytes, bool, str | None]
# At least two, so that one slow image holds up no other.
_PROCESSES = min(max((os.cpu_count() or 1) // 4, 2), 8)


class ImageCache:
    """The images that were used last, up to a size. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes, self._max_bytes, self._lock = max_bytes, max_bytes, threading.Lock()
        self._images: OrderedDict[_Key, Processed] = OrderedDict()

    def get(self, key: _Key) -> Processed | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def put(self, key: _Key, image: Processed) -> None:
        with self._lock:
            if key not in self._images and image.size_bytes <= self._max_bytes:
                self._images[key] = image
                self._free_bytes -= image.size_bytes
            while self._free_bytes < 0:
                self._free_bytes += self._images.popitem(last=False)[1].size_bytes


@dataclass(eq=False)
class Job:
    """The images of one request."""

    images: list[ChatImage]
    salt: str | None
    # It is given each image with those before it, and may refuse the request before the rest are processed.
    check: Callable[[list[Processed]], None]
    # It is called exactly once, on the loop, with a function that returns the images or raises.
    callback: Callable[[Callable[[], list[Processed]]], None]
    keys: list[_Key] = field(default_factory=list)
    # The size of each processed image that it holds, by digest.
    held: dict[bytes, int] = field(default_factory=dict)
    is_released: bool = False


class ImageLoader:
    """Jobs wait, with their images still compressed, while the requests before them hold too many processed ones."""

    def __init__(self, pool: ProcessorPool, background: Background) -> None:
        self._pool, self._background, self._cache = pool, background, ImageCache(limits.CACHED_IMAGE_BYTES)
        self._hashing, self._processing = ThreadPoolExecutor(1), ThreadPoolExecutor(_PROCESSES)
        self._waiting: deque[Job] = deque()
        self._running = self._held_bytes = 0
        self._holders: Counter[bytes] = Counter()

    def load(self, job: Job) -> None:
        def hash_files() -> None:
            job.keys = [(hashlib.sha256(one.data).digest(), one.low_detail, job.salt) for one in job.images]

        self._background.start(self._hashing, hash_files, lambda _: self._queue(job))

    def release(self, job: Job) -> None:
        """Says that the job's request has ended, whether or not its images are ready."""
        job.is_released = True
        while job.held:
            digest, size_bytes = job.held.popitem()
            self._holders[digest] -= 1
            if not self._holders[digest]:
                del self._holders[digest]
                self._held_bytes -= size_bytes
        if job in self._waiting:
            self._waiting.remove(job)
            job.callback(list)
        self._start_waiting()

    def _queue(self, job: Job) -> None:
        cached = dict(zip(job.keys, map(self._cache.get, job.keys), strict=True))
        if job.is_released or (all(cached.values()) and self._held_bytes < limits.OPEN_IMAGE_BYTES):
            self._finish(job, partial(self._process, job, cached))  # it needs no process, so it waits for none
        else:
            self._waiting.append(job)
            self._start_waiting()

    def _start_waiting(self) -> None:
        while self._waiting and self._running < _PROCESSES and self._held_bytes < limits.OPEN_IMAGE_BYTES:
            self._running += 1
            job = self._waiting.popleft()
            self._background.start(self._processing, partial(self._process, job, {}), partial(self._ran, job))

    def _ran(self, job: Job, result: Callable[[], list[Processed]]) -> None:
        self._running -= 1
        self._finish(job, result)
        self._start_waiting()

    def _finish(self, job: Job, result: Callable[[], list[Processed]]) -> None:
        def take() -> list[Processed]:
            images = result()
            if not job.is_released:
                job.held = _sizes(images)
                self._held_bytes += sum(size for digest, size in job.held.items() if digest not in self._holders)
                self._holders.update(job.held.keys())
            return images

        job.callback(take)

    def _process(self, job: Job, known: dict[_Key, Processed | None]) -> list[Processed]:
        # The cached ones are taken first, since a new one might evict them.
        known, done = known or {key: self._cache.get(key) for key in job.keys}, list[Processed]()
        for key, given in zip(job.keys, job.images, strict=True):
            if job.is_released:
                break
            with field_names({"": given.field}):
                known[key] = image = known[key] or self._pool.process(given)
                self._cache.put(key, image)
                done.append(image)
                given.data = b""
                if sum(_sizes(done).values()) > (limit := limits.CHAT_IMAGE_BYTES):
                    raise RequestError(f"takes the chat's images past their limit of {limit} bytes, once processed")
                job.check(done)
        return done


def _sizes(images: list[Processed]) -> dict[bytes, int]:
    return {image.digest: image.size_bytes for image in images}
