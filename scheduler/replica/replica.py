"""One replica's resources, and the running groups that hold them."""

import bisect
from collections.abc import Iterator

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.control import Load
from octavo.protocol.messages.steps import EncoderInput
from octavo.protocol.transport import codec
from octavo.scheduler.kv_cache.manager import KVCacheManager, Prefix
from octavo.scheduler.kv_cache.offload.offloader import Offloader
from octavo.scheduler.recovery import runs_alone
from octavo.scheduler.replica.adapters import AdapterCache
from octavo.scheduler.replica.chunked_encoding import ChunkedEncoding
from octavo.scheduler.replica.client_calls import ClientCalls
from octavo.scheduler.replica.decode_batch import DecodeBatch
from octavo.scheduler.replica.grammars import GrammarCompilations
from octavo.scheduler.replica.images import ImageCache
from octavo.scheduler.replica.slot_table import SlotTable
from octavo.scheduler.scheduler_output import SchedulerOutput
from octavo.scheduler.sequence.images import why_not_served
from octavo.scheduler.sequence.sequence import BY_ARRIVAL, Sequence, SequenceGroup

# Allocating or caching a few pages at once costs the scheduler little more than one.
_PAGES_AT_ONCE = 4
# They are allocated ahead only while this many times as many as all the slots could take are available.
_PLENTY = 4


class Replica:
    """`ids` gives the numbers of epochs and steps. All replicas share it, so no late result is taken for a new one.

    They also share `totals`, in which they count the requests that have a running group.
    """

    def __init__(self, index: int, capacity: Capacity, ranks: int, ids: Iterator[int], totals: Load) -> None:
        self.index, self.capacity, self.ids, self._totals = index, capacity, ids, totals
        self.calls = ClientCalls(capacity)
        self.kv_cache = KVCacheManager(capacity, self.calls.pages_of)
        self.offloader = Offloader(capacity, self.kv_cache, ranks, ids) if capacity.offload else None
        self.adapters = AdapterCache(capacity, ranks)
        self.grammars = GrammarCompilations()
        self.encoding = ChunkedEncoding(capacity.step_tokens, self.kv_cache.cross_attention)
        self.images = ImageCache(capacity)
        self.running: list[SequenceGroup] = []  # oldest first
        # The running groups that had to run alone when they were admitted.
        self.isolated: list[SequenceGroup] = []
        # Slots that have been freed since the last step was sent.
        self.freed_slots: list[int] = []
        self.decode_batch = DecodeBatch(self.running)
        # Windows, recurrent states and offloading act on each page as it fills.
        self._goes_by_page = self.kv_cache.frees_pages or bool(self.offloader)
        self.slot_table = SlotTable(
            capacity.slots, capacity.page_tokens * (1 if self._goes_by_page else _PAGES_AT_ONCE)
        )

    @property
    def free_slots(self) -> int:
        return len(self.slot_table.free)

    @property
    def running_seqs(self) -> int:
        return self.capacity.slots - len(self.slot_table.free)

    @property
    def admissible_pages(self) -> int:
        """What newcomers may take. Running sequences get room to grow, or a newcomer would soon be preempted."""
        return self.kv_cache.spare_pages - self.running_seqs * self.kv_cache.tables_per_seq

    @property
    def tokens_to_preallocate(self) -> int:
        """How far past its next token a decoding sequence takes pages."""
        capacity, ahead = self.capacity, _PAGES_AT_ONCE - 1
        plenty = _PLENTY * ahead * capacity.slots * self.kv_cache.tables_per_seq
        return 0 if self.kv_cache.frees_pages or self.kv_cache.spare_pages < plenty else ahead * capacity.page_tokens

    def could_ever_hold(self, group: SequenceGroup) -> bool:
        if group.images and why_not_served(group.images, group.prompt_tokens, self.capacity):
            return False
        fits = self.capacity.can_hold(group.prompt_tokens, group.max_length, len(group.seqs), group.encoder_tokens)
        return fits and (group.adapter is None or self.capacity.adapter_slots > 0)

    def is_ready_for(self, group: SequenceGroup, prefix: Prefix) -> bool:
        """Whether all but slots and pages is to hand. Ask it last, since it sends for what is missing."""
        if not (self.grammars.is_ready(group) and self.encoding.has_room(prefix.uncached_encoder_tokens)):
            return False
        has_adapter = group.adapter is None or self.adapters.can_hold(group.adapter)
        return self.has_stored_pages_for(group, prefix) and has_adapter

    def has_stored_pages_for(self, group: SequenceGroup, prefix: Prefix) -> bool:
        """Whether the device has all that the group will get from host memory or the folder. It sends for the rest."""
        return not self.offloader or self.offloader.is_ready(group, prefix, self.admissible_pages)

    def is_preparing(self, group: SequenceGroup) -> bool:
        """Whether the ranks are at work on a waiting group's grammar or pages."""
        return self.grammars.is_compiling(group) or bool(self.offloader and self.offloader.is_pending(group))

    def pages_lacking_to_decode(self) -> int:
        """How many pages more than are spare the next step's decoding can need."""
        kv_cache, spare = self.kv_cache, self.kv_cache.spare_pages
        if spare >= self.running_seqs * kv_cache.tables_per_seq:
            return 0
        rows = (row for group in self.running for row in group.decode_counts().items())
        return max(kv_cache.pages_needed({seq: seq.scheduled + count for seq, count in rows}) - spare, 0)

    def finishing_seqs(self) -> int:
        """How many have their last token in a step in flight."""
        return sum(seq.scheduled >= group.max_length - 1 for group in self.running for seq in group.seqs)

    def add(self, group: SequenceGroup, prefix: Prefix, output: SchedulerOutput) -> None:
        """Gives a group its slots, pages, grammar and adapter, and adds its admission to the step."""
        call = self.calls.changing(group)
        call.running.add(group)
        call.slots += len(group.seqs)
        for seq in group.seqs:
            self.slot_table.assign(seq, next(self.ids) % 2**31)
            output.admitted_tokens += len(seq.tokens)
        output.admitted_tokens += len(group.encoder_input) // 4 + group.sampling.listed_tokens
        self.kv_cache.fork(group, prefix, output.new_pages)
        output.add_admission(group, admission := group.admit())
        admission.grammar_key = self.grammars.take(group)
        if group.encoder_input:
            pages = codec.pack(self.kv_cache.cross_attention.pages[group])
            admission.encoder_input = encoder_input = EncoderInput(group.encoder_tokens, pages, b"")
            if prefix.uncached_encoder_tokens:
                encoder_input.tokens, encoder_input.chunked = group.encoder_input, self.encoding.begin(group, output)
        if group.adapter:
            admission.adapter_slot = self.adapters.hold(group.adapter, output)
        if runs_alone(group):
            self.isolated.append(group)
        self._totals.running += not _is_request_running(group)
        group.is_running = True
        self.decode_batch.leave_out(group)
        bisect.insort(self.running, group, key=BY_ARRIVAL)

    def remove_seq(self, seq: Sequence) -> None:
        """Frees what one sequence holds. The caller takes it out of its group, which runs on."""
        self.decode_batch.leave_out(seq.group)
        self._cache_last_pages(seq)
        self.kv_cache.free_seq(seq)
        self._free_slot(seq)

    def remove(self, group: SequenceGroup, will_resume: bool = False) -> None:
        """`will_resume` says that its KV is sound, and worth caching for it."""
        for seq in group.seqs:
            self._cache_last_pages(seq)
        self.kv_cache.free(group, group.suspend() if will_resume and self.kv_cache.can_suspend else 0)
        self.calls.changing(group).running.remove(group)
        self.decode_batch.forget(group)
        for seq in group.seqs:
            self._free_slot(seq)
        self.encoding.unfinished.pop(group, None)
        if group.images:
            self.images.release(group)
        if group.adapter:
            self.adapters.release(group.adapter)
        if group in self.isolated:
            self.isolated.remove(group)
        del self.running[bisect.bisect_left(self.running, group.arrival, key=BY_ARRIVAL)]
        group.is_running = False
        self._totals.running -= not _is_request_running(group)

    def _cache_last_pages(self, seq: Sequence) -> None:
        """Caches the pages that its tokens have filled on the fast path."""
        if seq.collect_tokens and not self._goes_by_page:
            self.kv_cache.advance(seq, len(seq.tokens) - 1)

    def _free_slot(self, seq: Sequence) -> None:
        self.calls.changing(seq.group).slots -= 1
        self.freed_slots.append(seq.slot)
        self.slot_table.release(seq)


def _is_request_running(group: SequenceGroup) -> bool:
    return any(part.is_running for part in group.request_groups)
