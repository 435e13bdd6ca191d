"""A CPU's counterpart of CUDA graphs: a decoding step's few calls are noted once, and repeated with no Python between.

Streaming the weights empties the processor's caches, after which even a little Python takes a millisecond.
"""

from collections.abc import Callable
from functools import partial

from octavo.worker.graphs import Pass, Replay

# A larger step is long enough to hide its Python.
_MOST_ROWS = 16

_tape: list[Callable[[], object]] | None = None


def do(work: Callable[[], object]) -> None:
    """All that a taped pass computes must come through here, and write to memory that `work` keeps alive."""
    global _tape
    tape, _tape = _tape, None
    try:
        work()
    finally:
        _tape = tape
    if tape is not None:
        tape.append(work)


class _Shelf(dict[tuple[int, bool], Replay]):
    def __init__(self, model_pass: Pass) -> None:
        self._pass = model_pass

    def __missing__(self, key: tuple[int, bool]) -> Replay:
        return partial(self._pass, *key) if key[0] > _MOST_ROWS else partial(self._note, key)

    def _note(self, key: tuple[int, bool]) -> None:
        global _tape
        tape = _tape = []
        try:
            self._pass(*key)
        finally:
            _tape = None
        self[key] = partial(_repeat, tape)


def _repeat(tape: list[Callable[[], object]]) -> None:
    for work in tape:
        work()


class Tapes:
    """Used as `Graphs` is. Each is made by the first step of its size, so no batch is padded."""

    def __init__(self, forward: Pass, select: Pass) -> None:
        self.forward, self.select = _Shelf(forward), _Shelf(select)

    def size_for(self, rows: int) -> int:
        return rows
