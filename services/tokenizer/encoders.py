"""Runs encoding off the tokenizer's loop, so that a huge prompt stalls no stream."""

import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from octavo.services.tokenizer.prompts import Encoded

# Below this size, handing the work to a thread takes longer than doing it.
_INLINE_SIZE = 1024
# From this size on, a prompt waits in a lane of its own, so that huge ones never queue ahead of ordinary ones.
_HUGE_SIZE = 100_000

Work = Callable[[], Encoded]
Then = Callable[[Work], None]


class Encoders:
    def __init__(self) -> None:
        self._ordinary, self._huge = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._finished: queue.SimpleQueue[tuple[Then, Future[Encoded]]] = queue.SimpleQueue()
        self.wake_fd, self._wake_writer = os.pipe()
        os.set_blocking(self.wake_fd, False)

    def start(self, work: Work, size: int, then: Then) -> None:
        """`then` is called on the loop's thread, with a function that returns the ids or raises."""
        if size <= _INLINE_SIZE:
            then(work)
            return

        def hand_back(future: Future[Encoded]) -> None:
            self._finished.put((then, future))
            os.write(self._wake_writer, b".")

        (self._huge if size >= _HUGE_SIZE else self._ordinary).submit(work).add_done_callback(hand_back)

    def collect(self) -> None:
        while not self._finished.empty():
            try:
                os.read(self.wake_fd, 1)
            except BlockingIOError:
                return  # its byte is about to be written, and will wake the loop again
            then, future = self._finished.get()
            then(future.result)
