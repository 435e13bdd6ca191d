"""The KV cache manager. The scheduler asks it for room and for cached prefixes, whatever kinds of layer a model has.

A sequence has a page table in each self-attention group. Where a request has several sequences, the prompt's full
pages are in shared tables, which the first sequence keeps, and each sequence's own tables begin where those end.
What depends on the kind of a group is in `self_attention.py` and `cross_attention.py`, and recurrent layers' states are
in `recurrent.py`. `offload/` keeps pages beyond the device.
"""

from array import array
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.steps import StateUpdate
from octavo.scheduler.kv_cache.cross_attention import CrossAttention
from octavo.scheduler.kv_cache.page_pool import PagePool, References
from octavo.scheduler.kv_cache.recurrent import RecurrentStates
from octavo.scheduler.kv_cache.self_attention import FullAttention, self_attention_kinds
from octavo.scheduler.sequence.page_table import PageTable
from octavo.scheduler.sequence.sequence import UNLIMITED, Sequence, SequenceGroup

_Caches = abc.Sequence[FullAttention | RecurrentStates]


@dataclass(slots=True)
class Prefix:
    """What the cache has for a waiting group's first few sequences, and what starting them would take."""

    # For each sequence, the position from which it would compute, and tables of cached pages that are not held yet.
    starts: list[int]
    tables: list[list[PageTable]]
    encoder_pages: list[int]
    uncached_tokens: int = 0
    uncached_encoder_tokens: int = 0
    # How many of the available pages it would take.
    taken_pages: int = 0
    # For each sequence, the recurrent layers' checkpoint at its start, if that is cached.
    checkpoints: list[int | None] = field(default_factory=list)


class Offloading(Protocol):
    """What the manager needs of `offload/offloader.py`."""

    def stored_tokens(self, group: SequenceGroup) -> int: ...

    def write_all(self, seq: Sequence) -> None: ...

    def invalidate(self, keys: list[bytes]) -> None: ...

    def reset(self) -> None: ...


class KVCacheManager:
    """`holder_of` gives the account in which a group's pages are counted.

    A freed page can be used again at once: a step in flight may still touch it, but runs before its next owner's steps.
    """

    def __init__(self, capacity: Capacity, holder_of: Callable[[SequenceGroup], References]) -> None:
        self._capacity, self._page_tokens, self._holder_of = capacity, capacity.page_tokens, holder_of
        self.pool = PagePool(capacity.pages, capacity.spares_memory, capacity.state_pages)
        self._kinds = self_attention_kinds(capacity, self.pool)
        self._keeps_all = next((kind for kind in self._kinds if not kind.frees_pages), None)
        self.tables_per_seq = len(self._kinds)
        self._states = RecurrentStates(capacity, self.pool) if capacity.state_pages else None
        # All of these must have a prefix for a sequence to resume from it.
        self._caches: _Caches = [*self._kinds, self._states] if self._states else self._kinds
        self.frees_pages = bool(self._states) or any(kind.frees_pages for kind in self._kinds)
        self.cross_attention = CrossAttention(capacity, self.pool)
        # Groups that may have left pages behind. It is a dict for its order, which keeps runs repeatable.
        self._advanced: dict[SequenceGroup, None] = {}
        # Sequences whose prompts get their pages chunk by chunk, with their lengths.
        self._partly_allocated: dict[Sequence, int] = {}
        self.offloader: Offloading | None = None

    @property
    def spare_pages(self) -> int:
        """The available pages, less those that running prompts will take for their next chunks."""
        return self.pool.available - self.pages_needed(self._partly_allocated)

    def cached_tokens(self, group: SequenceGroup) -> int:
        """How much of a waiting group's input need not be computed here."""
        if self.offloader:
            return self.offloader.stored_tokens(group)
        if group.encoder_input:
            return group.encoder_tokens if self.cross_attention.find(group) else 0
        return self.longest_prefix(group.seqs[0], 0, UNLIMITED)

    def may_have_over(self, group: SequenceGroup, tokens: int) -> bool:
        """False if `cached_tokens` is surely at most `tokens`. It looks up one page, of a group that keeps them all."""
        if tokens < 0 or group.encoder_input or self.offloader or not (kind := self._keeps_all):
            return True
        seq, index = group.seqs[0], tokens // self._page_tokens
        if tokens >= group.reusable_tokens(seq, self._page_tokens):
            return False
        return group.page_keys(seq, index + 1, self._page_tokens)[index] + kind.key_suffix in self.pool.cached

    def find_prefix(self, group: SequenceGroup, num_seqs: int) -> Prefix:
        """Looks up the group's first `num_seqs` sequences. The answer holds until the cache next changes."""
        first = group.seqs[0]
        if num_seqs == 1:
            hit = self.longest_prefix(first, 0, UNLIMITED)
            prefix = Prefix([hit], [self._find_tables(first, 0, UNLIMITED, hit, hit)], [])
        else:
            prefix = self._find_shared_prefix(group, group.seqs[:num_seqs])
        if group.encoder_input:
            prefix.encoder_pages = self.cross_attention.find(group)
            prefix.uncached_encoder_tokens = 0 if prefix.encoder_pages else group.encoder_tokens
            prefix.taken_pages = self._capacity.pages_for(prefix.uncached_encoder_tokens)
        cached = prefix.encoder_pages[:]
        for seq, start, tables in zip(group.seqs, prefix.starts, prefix.tables, strict=False):
            prefix.uncached_tokens += len(seq.tokens) - start
            for table in tables:
                cached += table.pages
                prefix.taken_pages += len(table.missing(len(seq.tokens)))
        if self._states:
            # While the first sequence has the shared pages to compute, the others' checkpoint is still to come.
            found = num_seqs if prefix.starts[0] >= self._capacity.shared_tokens(group.prompt_tokens) else 1
            prefix.checkpoints = list(map(self._states.find, group.seqs[:found], prefix.starts))
            prefix.checkpoints += [None] * (num_seqs - found)
            prefix.taken_pages += self._states.pages_to_start(group, prefix.starts)
            cached += filter(None, prefix.checkpoints)
        prefix.taken_pages += self.pool.count_idle(cached)
        return prefix

    def _find_shared_prefix(self, group: SequenceGroup, seqs: list[Sequence]) -> Prefix:
        """Either every sequence finds the shared pages, or the first computes them and the others start after them."""
        shared, most = self._capacity.shared_pages(group.prompt_tokens), UNLIMITED
        shared_tokens = shared * self._page_tokens
        while True:
            hits = [self.longest_prefix(seqs[0], 0, most)] * len(seqs)
            if hits[0] < shared_tokens:
                break
            for place, seq in enumerate(seqs[1:], 1):
                if hits[0] > shared_tokens or group.reusable_tokens(seq, self._page_tokens) > shared_tokens:
                    hits[place] = self.longest_prefix(seq, shared, most)
            if (most := min(hits)) >= shared_tokens and hits == _slowest(group, hits):
                break
        fork = shared_tokens if self._states else group.fork_position(self._page_tokens)
        starts = [hits[0], *(max(hit, fork) for hit in hits[1:])]
        places = zip(seqs, hits, _slowest(group, starts), strict=True)
        tables = [self._find_tables(seq, shared, UNLIMITED, hit, slowest) for seq, hit, slowest in places]
        tables[0] += self._find_tables(seqs[0], 0, shared, hits[0], min(starts))
        return Prefix(starts, tables, [])

    def longest_prefix(self, seq: Sequence, known_pages: int, most_tokens: int, caches: _Caches = ()) -> int:
        """The longest that suits every cache. Each may shorten it, and then the others are asked again."""
        caches, tokens = caches or self._caches, min(seq.group.reusable_tokens(seq, self._page_tokens), most_tokens)
        keys, agreed, turn = seq.group.page_keys(seq, self._capacity.pages_for(tokens), self._page_tokens), 0, 0
        while agreed < len(caches):
            found = caches[turn % len(caches)].longest_prefix(keys, known_pages, tokens)
            tokens, agreed, turn = found, agreed + 1 if found == tokens else 1, turn + 1
        return tokens

    def _find_tables(self, seq: Sequence, start: int, stop: int, hit_tokens: int, computed: int) -> list[PageTable]:
        """A table for each KV cache group, from index `start` to `stop`, with the pages of the hit that it needs."""
        tables = []
        for kind in self._kinds:
            tables.append(table := PageTable(kind, start, stop, [], stop != UNLIMITED, published=start))
            table.slide(computed)
            if hit_tokens and table.start < (end := min(self._capacity.pages_for(hit_tokens), stop)):
                table.pages = kind.find(seq.group.page_keys(seq, end, self._page_tokens), table.start, end)
                table.published = max(min(end, seq.group.public_tokens // self._page_tokens), table.start)
        return tables

    def fork(self, group: SequenceGroup, prefix: Prefix, new_pages: "array[int]") -> None:
        """Starts a group's sequences, which have slots, from its prefix, and allocates for the rest of their tokens."""
        holder = self._holder_of(group)
        for seq, start, tables in zip(group.seqs, prefix.starts, prefix.tables, strict=True):
            seq.scheduled, seq.tables = start, tables
            self._set_reach(seq)
            for table in tables:
                if table.pages:
                    self.pool.hold(table.pages, holder)
                    _announce(seq, table, table.start, table.pages, new_pages)
                    keys = group.page_keys(seq, end := table.start + len(table.pages), self._page_tokens)
                    # The group goes on writing to the pages that only it could find.
                    self.pool.unpublish(table.kind.keys(keys, table.published, end))
        for state in filter(None, prefix.checkpoints):
            self.pool.hold_state(state, holder)
        # An allocation may evict, so none comes before every hit is held.
        if self._states:
            known_tokens = self.longest_prefix(group.seqs[0], 0, UNLIMITED, self._kinds)
            self._states.start(group, prefix.checkpoints, known_tokens, holder)
        if group.encoder_input:
            self.cross_attention.allocate(group, prefix.encoder_pages, holder)
        for seq in group.seqs:
            self._grow(seq, len(seq.tokens), new_pages)

    def pages_needed(self, lengths: dict[Sequence, int]) -> int:
        """How many pages `allocate` would take."""
        needed = 0
        for seq, tokens in lengths.items():
            for table in seq.tables:
                needed += len(table.missing(tokens))
        return needed

    def allocate(self, lengths: dict[Sequence, int], new_pages: "array[int]") -> bool:
        """Gives sequences pages for these lengths, as far as their `reach`. Returns False if too few are available."""
        if self.pages_needed(lengths) > self.pool.available:
            return False
        for seq, tokens in lengths.items():
            self._grow(seq, tokens, new_pages)
        if self._states:
            for seq in (seq for seq in lengths if seq.scheduled >= seq.prefill_end):
                self._states.save_in_decode(seq, self._holder_of(seq.group), self.spare_pages)
        return True

    def _grow(self, seq: Sequence, tokens: int, new_pages: "array[int]") -> None:
        holder = self._holder_of(seq.group)
        for table in seq.tables:
            missing = table.missing(tokens)
            table.pages += (pages := self.pool.allocate(len(missing), holder))
            _announce(seq, table, missing.start, pages, new_pages)
        whole_pages = tokens + -tokens % self._page_tokens
        seq.allocated = whole_pages if whole_pages < seq.reach else seq.reach
        if seq.allocated < tokens:
            self._partly_allocated[seq] = tokens
        elif self._partly_allocated:
            self._partly_allocated.pop(seq, None)

    def prefill_ends(self, group: SequenceGroup, budget_tokens: int) -> list[int]:
        """How far each of a group's sequences can get in this step."""
        ends = group.prefill_ends(budget_tokens)
        if self._states:
            limits = list(map(self._states.prefill_limit, group.seqs))
            if any(limit < end for limit, end in zip(limits, ends, strict=True)):
                return [min(seq.prefill_end, limit) for seq, limit in zip(group.seqs, limits, strict=True)]
        return ends

    def note_prefill(self, seq: Sequence, row_tokens: int) -> None:
        """Takes a row that has just been scheduled. Steps run in order, so a prompt's KV counts from now on."""
        if self._states:
            self._states.save_in_prefill(seq, row_tokens, self._holder_of(seq.group), self.spare_pages)
        self.advance(seq, seq.scheduled)

    def take_state_updates(self) -> list[StateUpdate]:
        return self._states.take_updates() if self._states else []

    @property
    def can_suspend(self) -> bool:
        """Whether preempted beams can resume on their own pages. Their recurrent states are not kept."""
        return not self._states

    def roll_back(self, seq: Sequence, tokens: int) -> None:
        """Takes back rejected draft tokens. Their pages stay, and the next tokens overwrite them."""
        seq.scheduled -= tokens

    def advance(self, seq: Sequence, tokens: int) -> None:
        """Notes that the KV of the first `tokens` is final, and caches its full pages."""
        group = seq.group
        self._publish(seq, (tokens if tokens < group.public_tokens else group.public_tokens) // self._page_tokens)
        if self.frees_pages:
            self._advanced[group] = None
            if self._states:
                self._states.advance(seq, tokens)

    def _publish(self, seq: Sequence, pages: int) -> None:
        for table in seq.tables:
            if table.published < pages:
                keys = seq.group.page_keys(seq, pages, self._page_tokens)
                while (index := table.published) < pages and index < table.stop:
                    self.pool.publish(table.pages[index - table.start], keys[index] + table.kind.key_suffix)
                    table.published += 1

    def free_passed_pages(self) -> None:
        """Frees pages that have left their windows, and used checkpoints. They stay cached until they are evicted.

        Call it between steps only, since a row reads pages that its later positions no longer need.
        """
        for group in self._advanced:
            holder, computed = self._holder_of(group), [seq.computed for seq in group.seqs]
            for seq, slowest in zip(group.seqs, _slowest(group, computed), strict=True):
                for table in seq.tables:
                    self.pool.release(table.slide(min(computed) if table.is_shared else slowest)[::-1], holder)
                self._set_reach(seq)
                if self._states:
                    self._states.release_checkpoints(seq, holder)
        self._advanced.clear()
        if self._states:
            self._states.begin_step()

    def _set_reach(self, seq: Sequence) -> None:
        seq.reach = seq.group.max_length - 1
        for table in seq.tables:
            if not table.is_shared and table.limit * self._page_tokens < seq.reach:
                seq.reach = table.limit * self._page_tokens

    def free_seq(self, seq: Sequence) -> None:
        """Frees one sequence of a group that runs on. If it is the first, the second takes over the shared tables."""
        if seq is seq.group.seqs[0]:
            seq.group.seqs[1].tables += [table for table in seq.tables if table.is_shared]
            seq.tables = [table for table in seq.tables if not table.is_shared]
        self._release([seq], self._holder_of(seq.group))

    def free(self, group: SequenceGroup, keep_tokens: int = 0) -> None:
        """Frees a group. The pages of its first `keep_tokens` are cached, including those that only it can find."""
        for seq in group.seqs if keep_tokens else ():
            self._publish(seq, self._capacity.pages_for(keep_tokens))
        self._release(group.seqs, holder := self._holder_of(group))
        if group.encoder_input:
            self.cross_attention.free(group, holder)
        self._advanced.pop(group, None)

    def _release(self, seqs: list[Sequence], holder: References) -> None:
        """Releases pages in the order of their positions, so that all tables are evicted from the end together."""
        tables: list[PageTable] = []
        for seq in seqs:
            if self.offloader:
                self.offloader.write_all(seq)
            tables += seq.tables
            seq.tables = []
            self._partly_allocated.pop(seq, None)
            if self._states:
                self._states.free(seq, holder)
        if len(tables) == 1:
            self.pool.release(tables[0].pages, holder)
        else:
            places = sorted(place for table in tables for place in enumerate(table.pages, table.start))
            self.pool.release([page for _, page in places], holder)

    def invalidate(self, seq: Sequence) -> None:
        """Takes all that a sequence has read or written out of the prefix cache."""
        group = seq.group
        pages = min(len(seq.tokens), group.public_tokens) // self._page_tokens
        keys = list(self.cross_attention.keys(group))
        for cache in self._caches:
            keys += cache.keys(group.page_keys(seq, pages, self._page_tokens), 0, pages)
        self.pool.unpublish(keys)
        if self.offloader:
            self.offloader.invalidate(keys)

    def reset_prefix_cache(self) -> None:
        self.pool.unpublish(list(self.pool.cached))
        if self.offloader:
            self.offloader.reset()

    def detach_offloader(self) -> None:
        self.offloader = self.pool.on_evict = self.pool.on_unpublish = None

    def pages_of(self, seqs: list[Sequence]) -> set[int]:
        """The pages that these sequences hold. A group's first counts as holding those that all of them share."""
        pages = {page for seq in seqs for table in seq.tables for page in table.pages}
        if self._states:
            pages.update(*map(self._states.held_by, seqs))
        return pages.union(*(self.cross_attention.pages.get(seq.group, ()) for seq in seqs if seq is seq.group.seqs[0]))


def _announce(seq: Sequence, table: PageTable, start: int, pages: list[int], new_pages: "array[int]") -> None:
    """Tells the worker of a table's pages from index `start` on, in the form of `Step.new_pages`."""
    for reader in seq.group.seqs if table.is_shared else (seq,):
        for index, page in enumerate(pages, start):
            new_pages.fromlist([table.kind.index, reader.slot, index, page])


def _slowest(group: SequenceGroup, positions: list[int]) -> list[int]:
    """For each sequence, the position of the slowest that reads its own pages."""
    return [min(positions)] * len(positions) if group.in_lockstep else positions
