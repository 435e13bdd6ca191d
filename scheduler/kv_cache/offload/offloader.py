"""Moves one replica's pages between the device, host memory and the folder.

A load fills free pages and enters them in the device's prefix cache. The request then finds them as it would any other
prefix, so admission knows nothing of tiers, and a load that fails costs only a recomputation.
"""

import itertools
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.control import Load
from octavo.protocol.messages.offload import KeyedPages, LoadPages, LookUpPages, MissingPages
from octavo.protocol.transport import codec
from octavo.protocol.transport.codec import Message
from octavo.scheduler.kv_cache.manager import KVCacheManager, Prefix
from octavo.scheduler.kv_cache.offload.stored_prefixes import StoredPrefixes
from octavo.scheduler.kv_cache.offload.tiers import (
    FolderTier,
    HostTier,
    allocate_entry,
    hold_entry,
    pages_under,
    release_entry,
)
from octavo.scheduler.kv_cache.page_pool import References
from octavo.scheduler.sequence.sequence import Sequence, SequenceGroup

# For one stay in the queue. Another load helps where a file was bad, or the pages were evicted before they were used.
_MOST_LOADS = 3
# These keep a turn short in a long queue, and a message inside a frame.
_MOST_LOOK_UPS, _MOST_LOOKED_UP_KEYS = 256, 1 << 20


@dataclass(slots=True)
class _Waiter:
    """A group's stay in the queue."""

    # Whether it waits for the ranks' answer.
    is_pending: bool = False
    loads: int = 0
    # How much of its input the device had before the first load.
    device_tokens: int = 0


@dataclass(slots=True)
class _Question:
    """A look-up or a load that some ranks have yet to answer."""

    waiter: _Waiter
    folder_keys: list[bytes]
    answers_due: int
    missing: set[int] = field(default_factory=set)
    # For a load: the pages that it fills, and all that it holds on the device and in host memory.
    filling: dict[bytes, int] = field(default_factory=dict)
    held: list[int] = field(default_factory=list)
    held_on_host: list[int] = field(default_factory=list)


class Offloader:
    def __init__(self, capacity: Capacity, manager: KVCacheManager, ranks: int, ids: Iterator[int]) -> None:
        assert capacity.offload
        self._pool, self._ranks, self._ids = manager.pool, ranks, ids
        self._page_tokens, self._state_pages = capacity.page_tokens, capacity.state_pages
        self._fewest_tokens = capacity.offload.fewest_tokens
        self._host = HostTier(capacity.offload.host_pages, capacity.state_pages, self._pool)
        self._folder = FolderTier(self._pool) if capacity.offload.has_folder else None
        indexes: list[MutableMapping[bytes, int]] = [self._host.pool.cached]
        self._stored = StoredPrefixes(capacity, manager, [*indexes, self._folder.known] if self._folder else indexes)
        self._holder, self._host_holder = References(), References()
        self._waiters: dict[SequenceGroup, _Waiter] = {}
        # Waiting groups that the folder has yet to be asked about, oldest first.
        self._unasked: dict[SequenceGroup, None] = {}
        self._questions: dict[int, _Question] = {}
        self._loading: dict[bytes, _Question] = {}
        self._outgoing: list[Message] = []
        manager.offloader, self._pool.on_evict = self, self._evict
        self._pool.on_unpublish = self._folder.cancel if self._folder else None

    def stored_tokens(self, group: SequenceGroup) -> int:
        """How much of a group's input the device, host memory and the folder are known to have between them."""
        return self._stored.tokens(group)

    def expect(self, group: SequenceGroup) -> None:
        """Takes a group that has joined the queue."""
        self._waiters[group] = _Waiter()
        if self._folder:
            self._unasked[group] = None

    def forget(self, group: SequenceGroup) -> None:
        """Takes a group that has left the queue. A load for it runs on, and its pages are cached."""
        del self._waiters[group]
        self._unasked.pop(group, None)

    def is_pending(self, group: SequenceGroup) -> bool:
        """Whether it waits for the ranks' answer."""
        if group in self._unasked and len(self._questions) < _MOST_LOOK_UPS:
            self._look_up(group)
        return group in self._unasked or self._waiters[group].is_pending

    def is_ready(self, group: SequenceGroup, prefix: Prefix, free_pages: int) -> bool:
        """Whether there is nothing to wait for. It starts a load if the group could otherwise start from `prefix`."""
        if self.is_pending(group):
            return False
        waiter = self._waiters[group]
        if waiter.loads >= _MOST_LOADS or prefix.taken_pages > free_pages:
            return True
        gained_tokens, needed = self._stored.plan(group)
        if gained_tokens < self._fewest_tokens:
            return True
        cached = self._pool.cached
        absent = {key: is_state for key, is_state in needed.items() if key not in cached}
        present = [cached[key] for key in needed if key in cached]
        pages = len(absent) + sum(absent.values()) * (self._state_pages - 1) + self._pool.count_idle(present)
        if not (is_shared := any(key in self._loading for key in absent)) and pages > free_pages:
            return True
        if not is_shared:
            waiter.device_tokens = waiter.device_tokens if waiter.loads else _cached_tokens(group, prefix)
            self._load(waiter, absent, present)
        return False

    def count(self, group: SequenceGroup, prefix: Prefix, totals: Load) -> None:
        """Counts a request that is about to start for the first time."""
        waiter, cached = self._waiters[group], _cached_tokens(group, prefix)
        on_device = min(waiter.device_tokens, cached) if waiter.loads else cached
        totals.offload_queried_tokens += (group.encoder_tokens or group.prompt_tokens) - on_device
        totals.offload_hit_tokens += cached - on_device

    def _look_up(self, group: SequenceGroup) -> None:
        assert self._folder
        del self._unasked[group]
        if self._stored.unknown_tokens(group) < self._fewest_tokens:
            return
        keys = [key for key in self._stored.possible_keys(group) if key not in self._folder.known]
        if keys := keys[:_MOST_LOOKED_UP_KEYS]:
            self._outgoing.append(LookUpPages(self._ask(_Question(self._waiters[group], keys, self._ranks)), keys))

    def _ask(self, question: _Question) -> int:
        question.waiter.is_pending = True
        self._questions[number := next(self._ids)] = question
        return number

    def _load(self, waiter: _Waiter, absent: dict[bytes, bool], present: list[int]) -> None:
        pool, host, load = self._pool, self._host.pool, _Question(waiter, [], self._ranks, held=present)
        on_host = {key: host.cached[key] for key in absent if key in host.cached}
        load.held_on_host = list(on_host.values())
        # An allocation may evict from both pools, so none comes before all else is held.
        for first in present:
            hold_entry(pool, first, self._holder)
        for first in load.held_on_host:
            hold_entry(host, first, self._host_holder)
        pages, host_pages, from_folder = [], [], []
        for key, is_state in absent.items():
            load.filling[key] = first = allocate_entry(pool, is_state, self._holder)
            load.held.append(first)
            self._loading[key] = load
            if key in on_host:
                pages += pages_under(pool, first)
                host_pages += pages_under(host, on_host[key])
            else:
                load.folder_keys.append(key)
                from_folder.append(KeyedPages(key, pages_under(pool, first)))
        waiter.loads += 1
        self._outgoing.append(LoadPages(self._ask(load), codec.pack(pages), codec.pack(host_pages), from_folder))

    def note(self, answer: MissingPages) -> None:
        """Takes one rank's answer. A page counts only if every rank has its part."""
        if (question := self._questions.get(answer.id)) is None:
            return  # it is from before this replica last joined
        question.missing.update(answer.places)
        question.answers_due -= 1
        if question.answers_due:
            return
        del self._questions[answer.id]
        question.waiter.is_pending = False
        missing = {question.folder_keys[place] for place in question.missing}
        if self._folder and question.held:
            self._folder.forget(missing)
        elif self._folder:
            self._folder.note(key for key in question.folder_keys if key not in missing)
        for key, first in question.filling.items():
            del self._loading[key]
            if key not in missing:
                self._pool.publish(first, key)
        for first in reversed(question.held):
            release_entry(self._pool, first, self._holder)
        self._host.pool.unpublish(question.filling)
        for first in question.held_on_host:
            release_entry(self._host.pool, first, self._host_holder)

    def _evict(self, key: bytes, first: int) -> None:
        self._host.keep(key, first)
        if self._folder:
            self._folder.cancel(key)

    def write_gain(self, seq: Sequence, earlier_length: int) -> None:
        """Writes the pages before a sequence's new tokens. Only a token shows that the KV which led to it was finite.

        It must see a sequence's first token, and each that follows a full page.
        """
        # A beam's prefill ends a token early.
        start, end = earlier_length - 1 if earlier_length > seq.prefill_end + 1 else 0, len(seq.tokens) - 1
        if self._folder and (not start or start // self._page_tokens < end // self._page_tokens):
            self._folder.write(self._stored.keys_of(seq, start, end))

    def write_all(self, seq: Sequence) -> None:
        """Takes a sequence that is being freed. This adds its last checkpoints, and marks all its files as used."""
        if self._folder and len(seq.tokens) > seq.prefill_end + seq.group.in_lockstep:
            self._folder.write(self._stored.keys_of(seq, 0, len(seq.tokens) - 1))

    def invalidate(self, keys: list[bytes]) -> None:
        """Removes pages that may be wrong from every tier, and from the loads that have begun."""
        self._host.pool.unpublish(keys)
        if self._folder:
            self._folder.delete(keys)
        self._abandon(keys)

    def reset(self) -> None:
        """Follows a failed step, after which nothing that was copied from the device, or to it, can be trusted."""
        self._host.clear()
        if self._folder:
            self._folder.reset()
        self._abandon(list(self._loading))

    def _abandon(self, keys: list[bytes]) -> None:
        for key in keys:
            if load := self._loading.pop(key, None):
                del load.filling[key]

    def take_messages(self) -> list[Message]:
        """What every rank must be sent before the next step."""
        room = max(_MOST_LOOK_UPS - len(self._questions), 0)
        for group in list(itertools.islice(self._unasked, room)):
            self._look_up(group)
        outgoing, self._outgoing = self._outgoing, []
        return [*self._host.take_messages(), *(self._folder.take_messages() if self._folder else ()), *outgoing]


def _cached_tokens(group: SequenceGroup, prefix: Prefix) -> int:
    return group.encoder_tokens - prefix.uncached_encoder_tokens if group.encoder_input else prefix.starts[0]
