"""The states of recurrent layers: the one that each sequence updates, and checkpoints from which others can resume.

A state is spread over `Capacity.state_pages` pages of the KV cache's pool, and is named by its first page. A prefix can
be resumed only where a checkpoint was saved, so they go where a next request will want them: where prompts part, near
the end of a prompt, and near the end of an answer. A checkpoint is skipped when the pool has no room for it.
"""

from dataclasses import dataclass, field

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.steps import NO_POSITION, StateRole, StateUpdate
from octavo.protocol.transport import codec
from octavo.scheduler.kv_cache.page_pool import PagePool, References
from octavo.scheduler.sequence.sequence import UNLIMITED, Sequence, SequenceGroup

# How many pages must lie between the latest checkpoint and a new one: in an answer, at the end of a prompt, and where
# prompts part. With these, a next request recomputes at most four pages of what the cache has seen.
_ANSWER_GAP_PAGES, _PROMPT_GAP_PAGES, _BRANCH_GAP_PAGES = 3, 2, 4
# In a long prompt, checkpoints take at most one page for this many of its KV.
_KV_PAGES_PER_STATE_PAGE = 4
# A stop string is found a few tokens late, so an answer's newest checkpoint may lie past its end.
_ANSWER_CHECKPOINTS = 2
_KEY_SUFFIX = b"state"


@dataclass(slots=True)
class _Checkpoint:
    # It holds the state after this many tokens.
    position: int
    state: int
    is_written: bool = True


@dataclass(slots=True)
class _States:
    """What one running sequence holds."""

    live: list[int]
    # The position of its latest checkpoint, or of its start.
    latest: int
    # The checkpoint that its first row reads, and the one that it is to write next.
    initial: _Checkpoint | None = None
    saving: _Checkpoint | None = None
    # Positions in its prompt that are still to be saved, in order.
    wanted: list[int] = field(default_factory=list)
    answer_keys: list[bytes] = field(default_factory=list)


class RecurrentStates:
    def __init__(self, capacity: Capacity, pool: PagePool) -> None:
        self._capacity, self._pool = capacity, pool
        self._page_tokens, self._size = capacity.page_tokens, capacity.state_pages
        self._of: dict[Sequence, _States] = {}
        # The checkpoints that this step writes. Rows run at once, so no other row may read them yet.
        self._being_written: set[int] = set()
        self._updates: dict[tuple[int, StateRole], StateUpdate] = {}

    def take_updates(self) -> list[StateUpdate]:
        """What the workers must be told with the next step."""
        updates, self._updates = self._updates, {}
        return list(updates.values())

    def longest_prefix(self, keys: list[bytes], known_pages: int, tokens: int) -> int:
        """The position of the last checkpoint within `tokens`."""
        pages = tokens // self._page_tokens
        while pages and keys[pages - 1] + _KEY_SUFFIX not in self._pool.cached:
            pages -= 1
        return pages * self._page_tokens

    def find(self, seq: Sequence, position: int) -> int | None:
        """The checkpoint that `longest_prefix` found."""
        return self._pool.cached[self._key(seq, position)] if position else None

    def pages_to_start(self, group: SequenceGroup, starts: list[int]) -> int:
        """The new pages that `start` takes. Beams read one another's states, so each writes two by turns."""
        live = len(starts) * (2 if _alternates(group) else 1)
        return (live + (len(starts) > 1 and starts[0] < self._fork_position(group))) * self._size

    def start(self, group: SequenceGroup, hits: list[int | None], known_tokens: int, holder: References) -> None:
        """Gives states to sequences that have their slots, and whose `hits` are already held.

        The attention layers have KV for `known_tokens`, which is where this prompt parts from an earlier one.
        """
        first, fork = group.seqs[0], self._fork_position(group)
        forks = len(group.seqs) > 1 and first.scheduled < fork
        forked = self._pool.allocate_state(holder) if forks else None
        for seq, hit in zip(group.seqs, hits, strict=True):
            live = [self._pool.allocate_state(holder) for _ in range(2 if _alternates(group) else 1)]
            self._of[seq] = states = _States(live, seq.scheduled)
            if forked and seq is not first:
                self._pool.hold_state(hit := forked, holder)
            states.initial = _Checkpoint(seq.scheduled, hit) if hit else None
            self._announce(seq, StateRole.LIVE, _Checkpoint(0, live[0]))
            self._announce(seq, StateRole.SECOND_LIVE, _Checkpoint(0, live[1]) if live[1:] else None)
            self._announce(seq, StateRole.INITIAL, states.initial)
            self._announce(seq, StateRole.CHECKPOINT, None)
        if forked:
            self._pool.release_state(forked, holder)
        # A chat template may write the last few tokens of a prompt differently once the answer follows them.
        prompt_end = (group.prompt_tokens // self._page_tokens - 1) * self._page_tokens
        wanted, latest = {fork} if forks else set(), first.scheduled
        for position, gap in sorted([(known_tokens, _BRANCH_GAP_PAGES), (prompt_end, _PROMPT_GAP_PAGES)]):
            if latest + gap * self._page_tokens <= position <= group.public_tokens:
                wanted.add(latest := position)
        self._of[first].wanted = sorted(wanted)

    def prefill_limit(self, seq: Sequence) -> int:
        """How far the sequence may get in this step. A row can write only one checkpoint."""
        states, first = self._of[seq], seq.group.seqs[0]
        if (initial := states.initial) and initial.state in self._being_written:
            return seq.scheduled
        if seq is not first and first.scheduled < self._fork_position(seq.group):
            return seq.scheduled
        return states.wanted[1] - 1 if len(states.wanted) > 1 else UNLIMITED

    def save_in_prefill(self, seq: Sequence, row_tokens: int, holder: References, spare_pages: int) -> None:
        """Lets the row that has just been scheduled write a checkpoint, if one is due."""
        states, group = self._of[seq], seq.group
        position = min(seq.scheduled, group.public_tokens) // self._page_tokens * self._page_tokens
        least_gap = max(_KV_PAGES_PER_STATE_PAGE * self._size, _BRANCH_GAP_PAGES) * self._page_tokens
        if states.wanted and states.wanted[0] <= seq.scheduled:
            position = states.wanted.pop(0)
        elif position < states.latest + least_gap or position <= seq.scheduled - row_tokens:
            return
        if seq is group.seqs[0] and len(group.seqs) > 1 and position == self._fork_position(group):
            forked = self._of[group.seqs[1]].initial
            assert forked
            self._pool.hold_state(forked.state, holder)
            self._save(seq, position, forked.state)
        elif self._has_room(spare_pages):
            self._save(seq, position, self._pool.allocate_state(holder))

    def save_in_decode(self, seq: Sequence, holder: References, spare_pages: int) -> None:
        """Asks for a checkpoint at the first page's end where one is due, once the sequence has that page."""
        states = self._of[seq]
        earliest = max(states.latest + _ANSWER_GAP_PAGES * self._page_tokens, seq.scheduled + 1)
        position = self._capacity.pages_for(earliest) * self._page_tokens
        is_due = position <= min(seq.allocated, seq.group.public_tokens)
        if is_due and not states.saving and self._has_room(spare_pages):
            while len(states.answer_keys) >= _ANSWER_CHECKPOINTS:
                self._pool.unpublish([states.answer_keys.pop(0)])
            self._save(seq, position, self._pool.allocate_state(holder))

    def advance(self, seq: Sequence, tokens: int) -> None:
        """Caches the checkpoint that lies within the first `tokens`, which are final."""
        states = self._of[seq]
        if (saving := states.saving) and not saving.is_written and saving.position <= tokens:
            saving.is_written = True
            self._pool.publish(saving.state, key := self._key(seq, saving.position))
            if saving.position > seq.prefill_end:
                states.answer_keys.append(key)
            else:
                self._being_written.add(saving.state)

    def begin_step(self) -> None:
        self._being_written.clear()

    def release_checkpoints(self, seq: Sequence, holder: References) -> None:
        """Releases those that earlier steps have read or written. Call it between steps only."""
        states = self._of[seq]
        if states.initial and states.initial.position < seq.scheduled:
            self._pool.release_state(states.initial.state, holder)
            states.initial = None
        if states.saving and states.saving.is_written:
            self._pool.release_state(states.saving.state, holder)
            states.saving = None

    def free(self, seq: Sequence, holder: References) -> None:
        for state in reversed(self.held_by(seq)):
            self._pool.release_state(state, holder)
        del self._of[seq]

    def keys(self, keys: list[bytes], start: int, end: int) -> list[bytes]:
        """The keys of checkpoints at the ends of the pages from index `start` to `end`, given the sequence's."""
        return [key + _KEY_SUFFIX for key in keys[start:end]]

    def held_by(self, seq: Sequence) -> list[int]:
        states = self._of[seq]
        return states.live + [one.state for one in (states.initial, states.saving) if one]

    def _has_room(self, spare_pages: int) -> bool:
        """It leaves what running sequences can take before the checkpoint is released, so that it preempts nobody."""
        capacity = self._capacity
        growth = capacity.pages_for(capacity.steps_in_flight * capacity.decode_tokens) + 1
        return spare_pages - self._size >= len(self._of) * len(capacity.kv_cache_groups) * growth

    def _save(self, seq: Sequence, position: int, state: int) -> None:
        states = self._of[seq]
        states.saving, states.latest = _Checkpoint(position, state, is_written=False), position
        self._announce(seq, StateRole.CHECKPOINT, states.saving)

    def _announce(self, seq: Sequence, role: StateRole, given: _Checkpoint | None) -> None:
        position, pages = (given.position, codec.pack(self._pool.states[given.state])) if given else (NO_POSITION, b"")
        self._updates[seq.slot, role] = StateUpdate(seq.slot, role, position, pages)

    def _key(self, seq: Sequence, position: int) -> bytes:
        pages = position // self._page_tokens
        return seq.group.page_keys(seq, pages, self._page_tokens)[pages - 1] + _KEY_SUFFIX

    def _fork_position(self, group: SequenceGroup) -> int:
        return self._capacity.shared_tokens(group.prompt_tokens)


def _alternates(group: SequenceGroup) -> bool:
    return group.in_lockstep and len(group.seqs) > 1
