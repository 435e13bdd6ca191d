"""Runs slow work on threads, and hands each result back to an actor's loop."""

import os
import queue
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

from octavo.protocol.time_slices import TimeSlice

T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._finished: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.wake_fd, self._wake_writer = os.pipe()
        os.set_blocking(self.wake_fd, False)
        for descriptor in (self.wake_fd, self._wake_writer):
            weakref.finalize(self, os.close, descriptor).atexit = False

    def start(self, threads: Executor, work: Callable[[], T], callback: Callable[[Callable[[], T]], None]) -> None:
        """Runs `work` on a thread. `collect` calls `callback` with a function that returns the result or raises."""
        threads.submit(work).add_done_callback(lambda future: self.call_soon(partial(callback, future.result)))

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Has `collect` call it. This is safe on any thread, and in a signal's handler."""
        self._finished.put(callback)
        os.write(self._wake_writer, b".")

    def collect(self) -> None:
        """Runs finished work's callbacks for one time slice. `wake_fd` stays readable if any are left."""
        time_slice = TimeSlice()
        while not self._finished.empty():
            try:
                os.read(self.wake_fd, 1)
            except BlockingIOError:
                return  # its byte is about to be written, and will wake the loop again
            self._finished.get()()
            if time_slice.spent:
                return
