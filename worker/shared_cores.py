"""Divides a CPU's cores, step by step, among the models of a deployment that are busy."""

import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

from octavo.protocol import limits
from octavo.protocol.messages.steps import Step
from octavo.worker.step_loop import LaunchedStep, StepRunner

# A model counts as busy for this long after a step, which covers the wait for its next one.
_AFTER_STEP_S = 0.01
# And for at most this long during one, so that a worker which dies there does not keep its cores.
_DURING_STEP_S = 10.0


class SharedCores:
    """A runner that takes all its threads while no other model is busy, and otherwise an equal part of the cores.

    Each model has a slot in a mapped file, where it writes until when it is busy.
    """

    def __init__(
        self, runner: StepRunner, path: Path, slot: int, threads: int, cores: int, use_threads: Callable[[int], None]
    ) -> None:
        """`threads` is what the rank uses alone, and `cores` is its part of the host's cores."""
        self._runner, self._slot, self._cores, self._use_threads = runner, slot, cores, use_threads
        self._most_threads = self._threads = threads
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.truncate(8 * limits.MODELS)
            self._busy_until_s = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._busy_until_s[slot] = 0

    def launch(self, step: Step) -> LaunchedStep:
        now_s = time.monotonic()
        self._busy_until_s[self._slot] = now_s + _DURING_STEP_S
        busy = sum(map(now_s.__lt__, self._busy_until_s))
        threads = self._most_threads if busy <= 1 else min(self._most_threads, max(self._cores // busy, 1))
        if threads != self._threads:
            self._use_threads(threads)
            self._threads = threads
        try:
            return self._runner.launch(step)
        finally:
            self._busy_until_s[self._slot] = time.monotonic() + _AFTER_STEP_S

    def forget_sequences(self) -> None:
        self._runner.forget_sequences()
