"""Counts what each client call holds and waits for on one replica, which is what fairness is judged by.

A call is what a client sent at once: one request with all its choices or beams, or many prompts.
"""

from typing import Literal

from octavo.protocol.messages.capacity import Capacity
from octavo.scheduler.kv_cache.page_pool import References
from octavo.scheduler.sequence.sequence import SequenceGroup

Resource = Literal["slots", "pages"]
Amounts = dict[Resource, int]
RESOURCES: tuple[Resource, ...] = ("slots", "pages")

# A call is large if it wants this share of a replica's slots or pages.
SHARE = 1 / 4


class ClientCall:
    def __init__(self, group: SequenceGroup) -> None:
        self.id, self.priority = group.call_id, group.priority
        self.running: set[SequenceGroup] = set()
        # What the running groups hold.
        self.slots = 0
        self.pages = References()
        # The waiting groups in the queue's order, and what they would take.
        self.waiting: list[SequenceGroup] = []
        self.waiting_seqs = self.waiting_pages = 0
        self.is_large = False

    def held(self, resource: Resource) -> int:
        return self.slots if resource == "slots" else self.pages.total

    def demand(self, resource: Resource) -> int:
        """What it holds, and about what it waits for."""
        return self.slots + self.waiting_seqs if resource == "slots" else self.pages.total + self.waiting_pages


class ClientCalls:
    """Only the calls that have changed are sized again, so a step's cost does not grow with their number."""

    def __init__(self, capacity: Capacity) -> None:
        self.totals: Amounts = {"slots": capacity.slots, "pages": capacity.pages}
        # One sequence is never large by its slot.
        self.large_from: Amounts = {name: max(round(total * SHARE), 2) for name, total in self.totals.items()}
        # As of the last `refresh`. Dicts keep the order, and so the scheduler's choices, repeatable.
        self.large: dict[int, ClientCall] = {}
        self.large_running: dict[int, ClientCall] = {}
        self._by_id: dict[int, ClientCall] = {}
        self._changed: dict[int, ClientCall] = {}

    def of(self, group: SequenceGroup) -> ClientCall:
        return self._by_id[group.call_id]

    def changing(self, group: SequenceGroup) -> ClientCall:
        """The group's call, for a caller that is about to change it."""
        if (call := self._by_id.get(group.call_id)) is None:
            call = self._by_id[group.call_id] = ClientCall(group)
        self._changed[group.call_id] = call
        return call

    def pages_of(self, group: SequenceGroup) -> References:
        """The pages of a running group's call, for a caller that is about to change them."""
        call = self._changed[group.call_id] = self._by_id[group.call_id]
        return call.pages

    def refresh(self) -> None:
        large_slots, large_pages = self.large_from["slots"], self.large_from["pages"]
        for call in self._changed.values():
            if call.is_large:
                del self.large[call.id]
                self.large_running.pop(call.id, None)
            slots, pages = call.slots + call.waiting_seqs, call.pages.total + call.waiting_pages
            call.is_large = slots >= large_slots or pages >= large_pages
            if call.is_large:
                self.large[call.id] = call
                if call.running:
                    self.large_running[call.id] = call
            elif not (call.running or call.waiting):
                del self._by_id[call.id]
        self._changed.clear()
