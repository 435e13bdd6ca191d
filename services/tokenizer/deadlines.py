"""When each request that has a time limit runs out."""

import heapq
import math
from collections.abc import Iterator


class Deadlines:
    def __init__(self) -> None:
        self._timeouts_s: dict[int, float] = {}
        # The heap may also hold requests that have ended.
        self._heap: list[tuple[float, int]] = []

    @property
    def next_s(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def add(self, request_id: int, timeout_s: float, now_s: float) -> None:
        self._timeouts_s[request_id] = timeout_s
        heapq.heappush(self._heap, (now_s + timeout_s, request_id))

    def remove(self, request_id: int) -> None:
        if self._timeouts_s.pop(request_id, None) and len(self._heap) > 2 * len(self._timeouts_s) + 64:
            self._heap = sorted(entry for entry in self._heap if entry[1] in self._timeouts_s)

    def passed(self, now_s: float) -> Iterator[tuple[int, float]]:
        """Yields the id and the time limit of each request that has expired."""
        while self.next_s <= now_s:
            if timeout_s := self._timeouts_s.pop(request_id := heapq.heappop(self._heap)[1], None):
                yield request_id, timeout_s
