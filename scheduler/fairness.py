"""Keeps a large call from making small ones wait until it has finished.

A large call yields to a call of at most half its size: that one starts first, and if there is no room, the large
call's newest sequences are preempted. Calls of like size keep the queue's order, since preempting one for another
would gain nothing. Two rules keep large calls from starving. Together they keep a share of the replica. And one that
can only run whole, such as a beam search, gets a turn once it has been overtaken often enough.
"""

import math
from collections.abc import Callable, Iterable

from octavo.scheduler.kv_cache.manager import Prefix
from octavo.scheduler.recovery import runs_alone
from octavo.scheduler.replica.client_calls import RESOURCES, SHARE, Amounts, ClientCall, Resource
from octavo.scheduler.replica.replica import Replica
from octavo.scheduler.sequence.sequence import SequenceGroup
from octavo.scheduler.waiting import LOOKAHEAD, OVERTAKES, WaitingQueue

# How many waiting calls are examined in a step, which keeps its cost flat in a long queue.
_MOST_CALLS = 4 * LOOKAHEAD
# A group that the queue has waited for is not preempted for a small call until it has gained this many tokens.
TURN_TOKENS = 32
# While the queue waits for a large call, only requests with at most this many tokens to generate may still start.
_BACKFILL_TOKENS = 256


class FairShare:
    """`preempt` takes a group, and how many of its last sequences to send back to the waiting queue."""

    def __init__(self, replica: Replica, waiting: WaitingQueue, preempt: Callable[[SequenceGroup, int], None]) -> None:
        self._replica, self._calls, self._waiting, self._preempt = replica, replica.calls, waiting, preempt
        self._fewest_seqs = max(round(replica.capacity.slots * SHARE), 1)
        # The room that has been made in this step for groups that have yet to take it.
        self._reserved: Amounts = {"slots": 0, "pages": 0}

    def seqs_to_start(self, group: SequenceGroup) -> int:
        """How many sequences to admit. A request with many choices starts once a quarter of the slots are free."""
        seqs, free = len(group.seqs), self._replica.free_slots
        return free if self._fewest_seqs <= free < seqs and group.can_split else seqs

    def _free_pages_for_decoding(self) -> None:
        """If this step's tokens need more pages than there are, takes them from a large call."""
        replica, large = self._replica, self._calls.large_running.values()
        while large and (lacking := replica.pages_lacking_to_decode()) > 0:
            largest, youngest = max(large, key=lambda call: call.pages.total), self._calls.of(replica.running[-1])
            victim = largest if self._yields(largest, youngest, "pages") else youngest
            if not (victim.is_large and self._can_give(victim, "pages", [largest])):
                return  # the youngest request is preempted, as usual
            self._take_from(victim, "pages", lacking)

    def make_room(self) -> dict[SequenceGroup, int]:
        """Returns the waiting groups to start ahead of large calls, and for how many sequences room is made."""
        self._calls.refresh()
        if not self._calls.large:
            return {}
        self._free_pages_for_decoding()
        self._reserved = {"slots": 0, "pages": 0}
        in_the_way = list(self._calls.large_running.values())
        if not (self._waiting and self._leaves_a_share(in_the_way, "slots", 1)):
            return {}
        chosen: dict[SequenceGroup, int] = {}
        passed: set[ClientCall] = set()
        budget_tokens, small_calls_left = self._replica.capacity.step_tokens // 2, LOOKAHEAD
        # What a group must meet to overtake those that were passed.
        worst_priority = most_new_tokens = math.inf
        for group in self._waiting.first_of_each_call[:_MOST_CALLS]:
            if runs_alone(group) or budget_tokens < 0 or not small_calls_left or most_new_tokens < 1:
                break
            may_overtake = group.priority <= worst_priority and group.tokens_left <= most_new_tokens
            if may_overtake and (prefix := self._make_room_for(group, in_the_way, passed)):
                chosen[group] = len(prefix.starts)
                budget_tokens -= prefix.uncached_tokens + prefix.uncached_encoder_tokens
                continue
            passed.add(call := self._calls.of(group))
            worst_priority = min(worst_priority, group.priority)
            most_new_tokens = min(most_new_tokens, self._longest_overtaker(group))
            if not call.is_large:
                small_calls_left -= 1
            elif call.id not in self._calls.large_running:
                in_the_way.append(call)
        self._count_overtakes(chosen)
        return chosen

    def _longest_overtaker(self, group: SequenceGroup) -> float:
        """How many tokens a request may have left to generate, and still start before this waiting group."""
        call = self._calls.of(group)
        if group.overtaken < OVERTAKES or call.running:
            return math.inf
        if not call.is_large:
            return 0
        # It waits for the running requests anyway, so one that ends sooner than they may costs it little.
        return min(max((one.tokens_left for one in self._replica.running), default=0) - 1, _BACKFILL_TOKENS)

    def _count_overtakes(self, chosen: dict[SequenceGroup, int]) -> None:
        """Counts `chosen` as overtaking the first in line, unless an older large call holds that one up anyway."""
        if chosen and (first := next((group for group in self._waiting if group not in chosen), None)):
            large = self._calls.large_running.values()
            if not any(group < first for call in large for group in call.running):
                first.overtaken += len(chosen)

    def _make_room_for(self, group: SequenceGroup, large: list[ClientCall], passed: set[ClientCall]) -> Prefix | None:
        """Reserves room for a group, if some of the `large` calls are in its way and must yield to it."""
        replica, call = self._replica, self._calls.of(group)
        large = [one for one in large if one.priority >= group.priority]
        yielding = {name: [one for one in large if self._yields(one, call, name)] for name in RESOURCES}
        all_yielding = {*yielding["slots"], *yielding["pages"]}
        seqs = min(len(group.seqs), self._fewest_seqs) if group.can_split else len(group.seqs)
        if not (all_yielding and self._leaves_a_share(all_yielding, "slots", seqs)):
            return None
        if self._reserved["slots"] + seqs > replica.free_slots and not yielding["slots"]:
            return None
        lacking = self._lacking(prefix := replica.kv_cache.find_prefix(group, seqs))
        if max(lacking.values()) <= 0 and passed.isdisjoint(all_yielding):
            return None  # nothing is in its way, so it starts in its turn
        if lacking["pages"] <= 0 < lacking["slots"] <= replica.finishing_seqs():
            return None  # those slots are free once the steps in flight return
        if max(lacking.values()) > 0 and group.has_started and group.displaced_others_at == group.generated:
            return None  # it has gained no token since, so the two could preempt each other for ever
        if not (
            self._leaves_a_share(yielding["pages"] or all_yielding, "pages", prefix.taken_pages)
            and all(self._can_cover(lacking[name], name, yielding[name]) for name in RESOURCES)
            and replica.is_ready_for(group, prefix)
        ):
            return None
        return self._preempt_for(group, prefix, yielding)

    def _preempt_for(
        self, group: SequenceGroup, prefix: Prefix, yielding: dict[Resource, list[ClientCall]]
    ) -> Prefix | None:
        """Preempts from the calls that hold most, until the group fits."""
        for name, calls in yielding.items():
            while (amount := self._lacking(prefix)[name]) > 0:
                if not (able := [call for call in calls if self._can_give(call, name, calls)]):
                    return None
                group.displaced_others_at = group.generated
                self._take_from(max(able, key=lambda call: call.held(name)), name, amount)
                # Cached pages that it shared with the preempted group now count against what is available.
                prefix = self._replica.kv_cache.find_prefix(group, len(prefix.starts))
        self._reserved["slots"] += len(prefix.starts)
        self._reserved["pages"] += prefix.taken_pages
        return prefix

    def _yields(self, call: ClientCall, other: ClientCall, name: Resource) -> bool:
        return call.demand(name) >= max(2 * other.demand(name), self._calls.large_from[name])

    def _lacking(self, prefix: Prefix) -> Amounts:
        """How much more of each resource than is free it would take to start from this prefix."""
        replica, reserved = self._replica, self._reserved
        return {
            "slots": reserved["slots"] + len(prefix.starts) - replica.free_slots,
            "pages": reserved["pages"] + prefix.taken_pages - replica.admissible_pages,
        }

    def _leaves_a_share(self, large: Iterable[ClientCall], name: Resource, amount: int) -> bool:
        """Whether the other calls can take `amount` more, and still leave the large ones their share."""
        taken = self._held_by_others(large, name) + self._reserved[name] + amount
        return taken <= max(self._calls.totals[name] * (1 - SHARE), 1)

    def _held_by_others(self, calls: Iterable[ClientCall], name: Resource) -> int:
        in_use = self._replica.running_seqs if name == "slots" else self._replica.kv_cache.pool.in_use
        return max(in_use - sum(call.held(name) for call in calls), 0)

    def _can_cover(self, amount: int, name: Resource, large: list[ClientCall]) -> bool:
        return amount <= 0 or amount <= sum(self._can_give(call, name, large) for call in large)

    def _can_give(self, call: ClientCall, name: Resource, large: list[ClientCall]) -> int:
        """How much preempting a large call can free. It keeps a sequence or search, unless that crowds others out."""
        if not call.running:
            return 0
        oldest = min(call.running)
        kept = oldest.seqs[:1] if oldest.can_split else oldest.seqs
        is_on_its_turn = oldest.overtaken >= OVERTAKES and oldest.generated < oldest.turn_began + TURN_TOKENS
        if self._held_by_others(large, name) < self._calls.totals[name] * SHARE and not is_on_its_turn:
            kept = []
        if name == "slots":
            return call.slots - len(kept)
        kv_cache = self._replica.kv_cache
        return kv_cache.pool.count_exclusive(call.pages, kv_cache.pages_of(kept))

    def _take_from(self, call: ClientCall, name: Resource, amount: int) -> None:
        """Preempts the call's newest group, or as few of that group's sequences as should free `amount`."""
        group = max(call.running)
        if group.generated >= group.turn_began + TURN_TOKENS:
            group.overtaken, group.turn_began = 0, group.generated
        seqs = len(group.seqs)
        if group.can_split and seqs > 1:
            kv_cache = self._replica.kv_cache
            own_pages = kv_cache.pool.count(kv_cache.pages_of(group.seqs[-1:])) or 1
            seqs = min(amount if name == "slots" else math.ceil(amount / own_pages), seqs - 1)
        self._preempt(group, seqs)
