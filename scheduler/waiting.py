"""The queue: first come, first served, with a bounded amount of overtaking."""

import bisect
from collections.abc import Iterator

from octavo.scheduler.groups import Group

# How far past a request that does not fit the scheduler looks, which keeps a step's cost flat in a long queue.
LOOKAHEAD = 16
# How many later requests may start before one that does not fit yet. After that, all wait for it.
OVERTAKES = 32


class WaitingQueue:
    def __init__(self) -> None:
        self._groups: list[Group] = []

    def __len__(self) -> int:
        return len(self._groups)

    def add(self, group: Group) -> None:
        """A preempted group gets back the place that its arrival gave it."""
        bisect.insort(self._groups, group)

    def remove(self, group: Group) -> None:
        del self._groups[bisect.bisect_left(self._groups, group)]

    def candidates(self) -> Iterator[Group]:
        """Offers groups in order. The caller passes one over, or takes it with `remove`."""
        passed: list[Group] = []
        while len(passed) < min(LOOKAHEAD, len(self._groups)):
            if any(earlier.overtaken >= OVERTAKES for earlier in passed):
                return
            group = self._groups[len(passed)]
            yield group
            if group.replica is None:
                passed.append(group)
            else:
                for earlier in passed:
                    earlier.overtaken += 1
