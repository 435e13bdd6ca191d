"""Which replica gets which request: by load and by cached prefix, with idle replicas taking over others' backlogs."""

import itertools
from collections.abc import Iterator
from operator import itemgetter

from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.sequence.sequence import SequenceGroup
from octavo.scheduler.waiting import LOOKAHEAD, pages_to_start

# Costs are in prompt tokens to compute. These put a price on each sequence of a replica, and on copying in an adapter.
_SEQUENCE_TOKENS = 64
_ADAPTER_TOKENS = 128


class Router:
    def __init__(self) -> None:
        self.schedulers: dict[int, Scheduler] = {}
        # Groups that no replica can take, with the time since when. The first has waited longest.
        self.unrouted: dict[SequenceGroup, float] = {}
        # Only those that something has happened to are scheduled, so a turn's cost does not grow with the replicas.
        self._awake: dict[int, Scheduler] = {}
        # Those that left requests waiting when they last scheduled a step.
        self._backlogged: dict[int, Scheduler] = {}
        # Those that had nothing running then.
        self._idle: dict[int, Scheduler] = {}
        # Each one's load, as a cost.
        self._loads: dict[int, int] = {}

    def add(self, scheduler: Scheduler) -> None:
        self.schedulers[scheduler.replica.index] = scheduler
        self._note_load(self.wake(scheduler))
        unrouted, self.unrouted = self.unrouted, {}
        for group, since_s in unrouted.items():
            self.route(group, since_s)

    def remove(self, scheduler: Scheduler, now_s: float) -> None:
        groups = scheduler.abandon()
        for by_index in (self.schedulers, self._awake, self._backlogged, self._idle, self._loads):
            by_index.pop(scheduler.replica.index, None)
        for group in groups:
            self.route(group, now_s)

    def route(self, group: SequenceGroup, now_s: float) -> None:
        if scheduler := self._cheapest(group):
            self._assign(group, scheduler)
        else:
            group.replica, self.unrouted[group] = None, now_s

    def _cheapest(self, group: SequenceGroup) -> Scheduler | None:
        """Tries replicas by rising load. One with more load can win only by its cache, which is quick to rule out."""
        best, least_cost = None, 0
        for index, load in sorted(self._loads.items(), key=itemgetter(1)):
            replica = (scheduler := self.schedulers[index]).replica
            cost = load + _ADAPTER_TOKENS if group.adapter and not replica.adapters.has_slot(group.adapter) else load
            if best and not replica.kv_cache.may_have_over(group, cost - least_cost):
                continue
            if replica.could_ever_hold(group):
                cost -= replica.kv_cache.cached_tokens(group) if len(self._loads) > 1 else 0
                if not best or cost < least_cost:
                    best, least_cost = scheduler, cost
        return best

    def withdraw(self, group: SequenceGroup) -> None:
        if group.replica is None:
            del self.unrouted[group]
        else:
            self.wake(scheduler := self.schedulers[group.replica]).remove(group)
            self._note_load(scheduler)

    def wake(self, scheduler: Scheduler) -> Scheduler:
        """Has the scheduler run in the next `send_steps`. Returns it, for the caller that is about to change it."""
        self._awake[scheduler.replica.index] = scheduler
        return scheduler

    def send_steps(self) -> None:
        awake, self._awake = self._awake, {}
        for scheduler in awake.values():
            self._run(scheduler)
        if self._backlogged and len(self._backlogged) < len(self.schedulers):
            # A busy replica looks for work whenever a step returns. An idle one has nothing to wake it.
            for scheduler in (self._idle | awake).values():
                self._steal_work(scheduler)

    def _assign(self, group: SequenceGroup, scheduler: Scheduler) -> None:
        group.replica = scheduler.replica.index
        self.wake(scheduler).waiting.add(group)
        self._note_load(scheduler)

    def _note_load(self, scheduler: Scheduler) -> None:
        replica, waiting = scheduler.replica, scheduler.waiting
        self._loads[replica.index] = _SEQUENCE_TOKENS * (replica.running_seqs + waiting.seqs) + waiting.tokens

    def _run(self, scheduler: Scheduler) -> None:
        scheduler.send_steps()
        self._note_load(scheduler)
        if scheduler.replica.running:
            self._idle.pop(scheduler.replica.index, None)
        else:
            self._idle[scheduler.replica.index] = scheduler
        if scheduler.waiting and scheduler.left_some_waiting:
            self._backlogged[scheduler.replica.index] = scheduler
        else:
            self._backlogged.pop(scheduler.replica.index, None)

    def _steal_work(self, scheduler: Scheduler) -> None:
        if scheduler.waiting or not (self._backlogged and scheduler.replica.free_slots):
            return
        other = max(self._backlogged.values(), key=lambda one: len(one.waiting))
        for group in list(_movable(other, scheduler)):
            other.remove(group)
            self._assign(group, scheduler)
        if scheduler.waiting:
            self._note_load(other)
            self._run(scheduler)
        if not other.waiting:
            self._backlogged.pop(other.replica.index, None)


def _movable(source: Scheduler, target: Scheduler) -> Iterator[SequenceGroup]:
    """Groups from the front of the source's queue: up to half of it, and no more than the target could start now."""
    replica = target.replica
    seqs, pages = replica.free_slots, replica.admissible_pages
    for group in itertools.islice(source.waiting, min((len(source.waiting) + 1) // 2, max(seqs, LOOKAHEAD))):
        if source.replica.is_preparing(group):
            continue  # it would have to start over, and could be passed back and forth for ever
        needed = pages_to_start(group, replica.capacity)
        if len(group.seqs) <= seqs and needed <= pages and replica.could_ever_hold(group):
            seqs, pages = seqs - len(group.seqs), pages - needed
            yield group
