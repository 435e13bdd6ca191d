"""A replica's waiting queue: by priority and then by arrival, with a bounded amount of overtaking."""

import bisect
from collections.abc import Iterator

from octavo.protocol.messages.capacity import Capacity
from octavo.scheduler.kv_cache.offload.offloader import Offloader
from octavo.scheduler.replica.client_calls import ClientCalls
from octavo.scheduler.sequence.sequence import BY_ARRIVAL, SequenceGroup

# How far past a request that does not fit the scheduler looks, which keeps a step's cost flat in a long queue.
LOOKAHEAD = 16
# How many later requests may start before one that does not fit yet. After that, all wait for it.
OVERTAKES = 32
# How many requests in a row may start ahead of the oldest by their priority. Then it is first in line.
JUMPS = 3


class WaitingQueue:
    def __init__(self, capacity: Capacity, calls: ClientCalls, offloader: Offloader | None) -> None:
        self.seqs = self.tokens = 0
        self.first_of_each_call: list[SequenceGroup] = []
        self._capacity, self._calls, self._offloader = capacity, calls, offloader
        self._in_order: list[SequenceGroup] = []
        self._oldest_first: list[SequenceGroup] = []
        # For each group, its sort key, and the sequences, tokens and pages that were counted for it.
        self._keys: dict[SequenceGroup, tuple[bool, int, tuple[int, int]]] = {}
        self._sizes: dict[SequenceGroup, tuple[int, int, int]] = {}
        self._key = self._keys.__getitem__
        self._jumps = 0

    def __len__(self) -> int:
        return len(self._in_order)

    def __iter__(self) -> Iterator[SequenceGroup]:
        return iter(self._in_order)

    def add(self, group: SequenceGroup) -> None:
        """Queues a group. One that has run before has a client in mid-stream, so it goes ahead of any priority."""
        self._keys[group] = not group.has_started, 0 if group.has_started else group.priority, group.arrival
        tokens = len(group.seqs[0].tokens) + group.encoder_tokens
        self._sizes[group] = len(group.seqs), tokens, pages_to_start(group, self._capacity)
        bisect.insort(self._in_order, group, key=self._key)
        bisect.insort(self._oldest_first, group, key=BY_ARRIVAL)
        waiting = self._count(group, 1)
        bisect.insort(waiting, group, key=self._key)
        if group is waiting[0]:
            if len(waiting) > 1:
                self._remove_from(self.first_of_each_call, waiting[1])
            bisect.insort(self.first_of_each_call, group, key=self._key)
        if self._offloader:
            self._offloader.expect(group)

    def remove(self, group: SequenceGroup) -> None:
        if group is self._oldest_first[0]:
            self._jumps = 0
        self._remove_from(self._in_order, group)
        del self._oldest_first[bisect.bisect_left(self._oldest_first, group.arrival, key=BY_ARRIVAL)]
        waiting = self._count(group, -1)
        if group is waiting[0]:
            self._remove_from(self.first_of_each_call, group)
            if len(waiting) > 1:
                bisect.insort(self.first_of_each_call, waiting[1], key=self._key)
        self._remove_from(waiting, group)
        del self._keys[group], self._sizes[group]
        if self._offloader:
            self._offloader.forget(group)

    def _remove_from(self, groups: list[SequenceGroup], group: SequenceGroup) -> None:
        del groups[0 if groups[0] is group else bisect.bisect_left(groups, self._keys[group], key=self._key)]

    def _count(self, group: SequenceGroup, sign: int) -> list[SequenceGroup]:
        """Adds the group to the totals, or takes it off them. Returns its call's waiting groups."""
        call, (seqs, tokens, pages) = self._calls.changing(group), self._sizes[group]
        self.seqs, self.tokens = self.seqs + sign * seqs, self.tokens + sign * tokens
        call.waiting_seqs, call.waiting_pages = call.waiting_seqs + sign * seqs, call.waiting_pages + sign * pages
        return call.waiting

    def first(self) -> SequenceGroup:
        """The group that is next in line."""
        return (self._oldest_first if self._jumps >= JUMPS else self._in_order)[0]

    def candidates(self) -> Iterator[SequenceGroup]:
        """Offers groups in order. The caller passes one over, or takes it with `remove` and starts it."""
        passed: list[SequenceGroup] = []
        while len(passed) < LOOKAHEAD and len(passed) < len(self._in_order):
            if passed and any(earlier.overtaken >= OVERTAKES for earlier in passed):
                return
            oldest, group = self._oldest_first[0], self.first()
            if group in passed:
                group = next(one for one in self._in_order if one not in passed)
            yield group
            if not group.is_running:
                passed.append(group)
                continue
            self._jumps += group is not oldest
            for earlier in passed:
                earlier.overtaken += 1


def pages_to_start(group: SequenceGroup, capacity: Capacity) -> int:
    """About how many pages a waiting group takes when nothing of it is cached."""
    return capacity.most_pages(group.prompt_tokens, len(group.seqs[0].tokens), len(group.seqs), group.encoder_tokens)
