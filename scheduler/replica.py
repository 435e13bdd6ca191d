"""One replica's resources, and the groups that hold them: placing, growing and removing lanes."""

import bisect
import itertools
from dataclasses import dataclass

from octavo.protocol.sequences import Capacity
from octavo.protocol.steps import Admission
from octavo.scheduler.draft import Draft
from octavo.scheduler.groups import NO_EPOCH, Group, Lane
from octavo.scheduler.pages import PagePool


@dataclass
class Placement:
    """How a waiting group would fit."""

    # For each lane, the cached pages that it would start from. Later lanes list only those past the shared ones.
    hits: list[list[int]]
    uncached_tokens: int


class Replica:
    def __init__(self, index: int, capacity: Capacity) -> None:
        self.index, self.capacity = index, capacity
        self.pool = PagePool(capacity.pages)
        self.running: list[Group] = []  # oldest first
        self.releases: list[int] = []
        self._free_slots = list(reversed(range(capacity.slots)))
        self._epochs = itertools.count()

    @property
    def running_lanes(self) -> int:
        return self.capacity.slots - len(self._free_slots)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.capacity.page_tokens)

    def find_room(self, group: Group) -> Placement | None:
        if len(group.lanes) > len(self._free_slots):
            return None
        page_tokens = self.capacity.page_tokens
        shared = self.capacity.shared_pages(group.prompt_tokens)
        placement, new_pages = Placement([], 0), 0
        for lane in group.lanes:
            first = shared if placement.hits else 0
            # The last token is always computed, for its logits. So is a whole prompt that is to be scored.
            end = 0 if group.owes_prompt_scores else (len(lane.tokens) - 1) // page_tokens
            hits = self.pool.find(lane.page_keys(first, end, page_tokens)) if first < end else []
            placement.hits.append(hits)
            placement.uncached_tokens += len(lane.tokens) - (first + len(hits)) * page_tokens
            new_pages += self.pages_for(len(lane.tokens)) - first - len(hits)
        # A page of room for each running lane, or the newcomer would be preempted a few steps later.
        needed = new_pages + self.pool.count_idle(itertools.chain(*placement.hits)) + self.running_lanes
        return placement if needed <= self.pool.available else None

    def place(self, group: Group, placement: Placement, draft: Draft) -> None:
        """Gives every lane a slot and pages for all the tokens that it has."""
        for hits in placement.hits:  # before any allocation, which could evict them
            self.pool.hold(hits)
        leader = group.lanes[0]
        for lane, hits in zip(group.lanes, placement.hits, strict=True):
            shared = [] if lane is leader else leader.pages[: self.capacity.shared_pages(group.prompt_tokens)]
            self.pool.hold(shared)
            lane.slot, lane.epoch = self._free_slots.pop(), next(self._epochs) % 2**31
            for page in shared + hits:
                draft.add_page(lane, page)
            lane.published = len(lane.pages)
            lane.scheduled = len(lane.pages) * self.capacity.page_tokens
            lane.prefill_end = len(lane.tokens)
            self.grow(lane, len(lane.tokens), draft)
            draft.admitted_tokens += len(lane.tokens)
            draft.admissions.append(
                Admission(
                    slot=lane.slot,
                    epoch=lane.epoch,
                    tokens=lane.tokens[0 if lane is leader else group.prompt_tokens :].tobytes(),
                    prompt_tokens=group.prompt_tokens,
                    cached_tokens=lane.scheduled,
                    choice=lane.choice,
                    sampling=group.sampling,
                    score_prompt=group.owes_prompt_scores and lane is leader,
                    prompt_slot=None if lane is leader else leader.slot,
                )
            )
        group.replica = self.index
        bisect.insort(self.running, group)

    def grow(self, lane: Lane, tokens: int, draft: Draft) -> None:
        for _ in range(self.pages_for(tokens) - len(lane.pages)):
            draft.add_page(lane, self.pool.allocate())

    def publish(self, lane: Lane, tokens: int) -> None:
        """Makes the full pages of the first `tokens` findable. Steps run in order, so planned KV counts as there."""
        end = tokens // self.capacity.page_tokens
        if end > lane.published:
            keys = lane.page_keys(lane.published, end, self.capacity.page_tokens)
            for page, key in zip(lane.pages[lane.published : end], keys, strict=True):
                self.pool.publish(page, key)
            lane.published = end

    def release(self, lane: Lane) -> None:
        """A step in flight may still write to these pages, but it runs before any step of their next owner."""
        self.pool.release(lane.pages)
        self._free_slots.append(lane.slot)
        self.releases.append(lane.slot)
        lane.pages, lane.epoch = [], NO_EPOCH

    def remove(self, group: Group) -> None:
        for lane in group.lanes:
            self.release(lane)
        del self.running[bisect.bisect_left(self.running, group)]
        group.replica = None
