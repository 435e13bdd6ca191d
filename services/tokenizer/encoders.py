"""Runs encoding off the tokenizer's loop, so that a huge prompt stalls no stream."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from octavo.protocol.background import Background
from octavo.services.tokenizer.prompts import Encoded

# Below this size, handing the work to a thread takes longer than doing it.
_INLINE_SIZE = 1024
# From this size on, a prompt waits in a lane of its own, so that huge ones never queue ahead of ordinary ones.
_HUGE_SIZE = 100_000

Work = Callable[[], Encoded]
Then = Callable[[Work], None]


class Encoders(Background):
    def __init__(self) -> None:
        super().__init__()
        self._ordinary, self._huge = ThreadPoolExecutor(2), ThreadPoolExecutor(1)

    def encode(self, work: Work, size: int, then: Then) -> None:
        """`then` is called on the loop's thread, with a function that returns the ids or raises."""
        if size <= _INLINE_SIZE:
            then(work)
        else:
            self.start(self._huge if size >= _HUGE_SIZE else self._ordinary, work, then)
