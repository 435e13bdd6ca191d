"""A replica's slots, and the fast path by which nearly every new token is taken from them.

With many replicas, a sequence's objects have left the processor's cache before its next step, and reading them would
cost more than all the rest. So the fast path works on arrays that are indexed by slot, and touches no sequence.
"""

import itertools
from array import array
from collections.abc import Iterator

import numpy as np

from octavo.protocol.messages.sequences import PlainTokens
from octavo.protocol.messages.steps import NO_TOKEN, StepResult
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import Peer
from octavo.scheduler.sequence.sequence import NO_EPOCH, Sequence

# A sequence with more tokens that may end it takes the slow path.
_MOST_STOP_CANDIDATES = 8
# So does all of a step with fewer rows, since array operations have a fixed cost that they would not repay.
FEWEST_ROWS = 16


class SlotTable:
    """A token that brings its sequence to one past a multiple of `period_tokens` takes the slow path."""

    def __init__(self, slots: int, period_tokens: int) -> None:
        self.free = list(reversed(range(slots)))
        self._period_tokens, self._last_step_rows = period_tokens, 0
        self._epochs = np.full(slots, NO_EPOCH, np.int32)
        # Each slot's owner, by its number here, and its entry in `PlainTokens`.
        self._owner_numbers: dict[Peer, int] = {}
        self._owners, self._entries = np.zeros(slots, np.int32), np.zeros((slots, 3), np.int64)
        self._stop_candidates = np.zeros((_MOST_STOP_CANDIDATES, slots), np.int32)
        # The tokens that each sequence has yet to collect, how many they are, and how many they may be.
        self._recent = np.zeros((slots, period_tokens), np.int32)
        self._counts, self._most_counts = np.zeros(slots, np.int32), np.zeros(slots, np.int32)

    def assign(self, seq: Sequence, epoch: int) -> None:
        """Gives a sequence a slot. Its tokens take the slow path until `open_fast_path`."""
        seq.slot = slot = self.free.pop()
        seq.epoch = self._epochs[slot] = epoch
        group = seq.group
        self._owners[slot] = self._owner_numbers.setdefault(group.owner, len(self._owner_numbers))
        self._entries[slot] = group.id, seq.choice, 0
        if (unused := _MOST_STOP_CANDIDATES - len(candidates := group.stop_checker.candidates)) >= 0:
            self._stop_candidates[:, slot] = [*candidates, *[NO_TOKEN] * unused]

    def open_fast_path(self, seq: Sequence) -> None:
        if self._last_step_rows < FEWEST_ROWS:
            return
        length, group = len(seq.tokens), seq.group
        if length < group.fast_path_length and len(group.stop_checker.candidates) <= _MOST_STOP_CANDIDATES:
            self._most_counts[seq.slot] = min(group.fast_path_length - length, -length % self._period_tokens)
            seq.collect_tokens = self._collect

    def close_fast_path(self, seq: Sequence) -> None:
        """Hands a sequence all its tokens. Call it before anything else adds to them."""
        if seq.collect_tokens:
            seq.collect_tokens = None
            seq.tokens.frombytes(self._collect(seq.slot))
            self._most_counts[seq.slot] = 0

    def _collect(self, slot: int) -> bytes:
        if not (count := self._counts.item(slot)):
            return b""
        self._counts[slot] = 0
        self._most_counts[slot] -= count
        return self._recent[slot, :count].tobytes()

    def release(self, seq: Sequence) -> None:
        self.close_fast_path(seq)
        seq.epoch = self._epochs[seq.slot] = NO_EPOCH
        self.free.append(seq.slot)

    def take_tokens(
        self, row_slots: "array[int]", result: StepResult
    ) -> tuple[list[tuple[Peer, PlainTokens]], dict[int, list[int]]]:
        """Takes the tokens that have no scores and end nothing. Returns them by owner, and the other tokens by row."""
        self._last_step_rows = len(row_slots)
        if len(row_slots) < FEWEST_ROWS or not result.tokens:
            return [], self._tokens_by_row(row_slots, result)
        slots = np.array(row_slots, np.intp)
        epochs, gains, tokens = (np.frombuffer(one, np.int32) for one in (result.epochs, result.counts, result.tokens))
        ends, counts = gains.cumsum(), self._counts[slots]
        last_tokens = tokens[ends - 1]
        # The other rows are prefilling, or ended or were preempted while this step was in flight.
        has_tokens = (self._epochs[slots] == epochs) & (gains > 0)
        is_plain = has_tokens & (gains == 1) & (counts < self._most_counts[slots])
        is_plain &= (self._stop_candidates.take(slots, 1) != last_tokens).all(0)
        slots, counts, last_tokens = slots[is_plain], counts[is_plain], last_tokens[is_plain]
        self._recent[slots, counts], self._counts[slots] = last_tokens, counts + 1
        other_rows = (has_tokens ^ is_plain).nonzero()[0]
        places = zip(other_rows.tolist(), ends[other_rows].tolist(), gains[other_rows].tolist(), strict=True)
        others = {row: tokens[end - gained : end].tolist() for row, end, gained in places}
        return list(self._by_owner(slots, last_tokens)), others

    def _tokens_by_row(self, slots: "array[int]", result: StepResult) -> dict[int, list[int]]:
        tokens, gains = codec.unpack(result.tokens).tolist(), codec.unpack(result.counts)
        rows = enumerate(zip(slots, codec.unpack(result.epochs), gains, itertools.accumulate(gains), strict=True))
        return {
            row: tokens[end - gained : end]
            for row, (slot, epoch, gained, end) in rows
            if gained and epoch == self._epochs.item(slot)
        }

    def _by_owner(self, slots: np.ndarray, tokens: np.ndarray) -> Iterator[tuple[Peer, PlainTokens]]:
        entries, owners = self._entries.take(slots, 0), self._owners[slots]
        entries[:, 2] = tokens
        peers = list(self._owner_numbers)
        for number in np.bincount(owners).nonzero()[0].tolist():
            yield peers[number], PlainTokens(entries.compress(owners == number, 0).tobytes())
