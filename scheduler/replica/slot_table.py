"""A replica's slots, and the fast path by which nearly every new token is taken from them.

With many replicas, a sequence's objects have left the processor's cache before its next step, and reading them would
double a token's cost. So what the fast path needs is copied into columns, which lie together in memory.
"""

import functools
from array import array
from collections import defaultdict
from typing import NamedTuple

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.steps import StepResult
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import Peer
from octavo.scheduler.sequence.sequence import NO_EPOCH, Sequence

_NO_TOKENS = array("i")


@functools.lru_cache(64)
def _interned(peer: Peer) -> Peer:
    """Each request comes with its own copy of its owner's name."""
    return peer


class TakenTokens(NamedTuple):
    # By owner, as in `PlainTokens`. They have been added to their sequences.
    plain_tokens: dict[Peer, list[int]]
    # The rows among them whose sequences have just got the KV that fills a page.
    rows_with_full_page: list[int]
    # By row, the tokens that were not added, since they are several, have scores, or may end their sequence.
    other_rows: dict[int, list[int]]


class SlotTable:
    def __init__(self, capacity: Capacity) -> None:
        slots, self._page_tokens = capacity.slots, capacity.page_tokens
        self.free = list(reversed(range(slots)))
        self._epochs = array("i", [NO_EPOCH]) * slots
        self._owners: list[Peer] = [b""] * slots
        self._request_ids, self._choices = array("q", [0]) * slots, [0] * slots
        # Each sequence's own array, and not a copy.
        self._tokens = [_NO_TOKENS] * slots
        self._fast_path_lengths = array("i", [0]) * slots
        self._stop_candidates: list[frozenset[int]] = [frozenset()] * slots

    def assign(self, seq: Sequence, epoch: int) -> None:
        """Gives a sequence a slot. Its tokens take the slow path until `open_fast_path`."""
        seq.slot = slot = self.free.pop()
        seq.epoch = self._epochs[slot] = epoch
        group = seq.group
        self._owners[slot] = _interned(group.owner)
        self._request_ids[slot], self._choices[slot] = group.id, seq.choice
        self._tokens[slot], self._stop_candidates[slot] = seq.tokens, group.stop_checker.candidates
        self._fast_path_lengths[slot] = 0

    def open_fast_path(self, seq: Sequence) -> None:
        self._fast_path_lengths[seq.slot] = seq.group.fast_path_length

    def release(self, seq: Sequence) -> None:
        seq.epoch = self._epochs[seq.slot] = NO_EPOCH
        self._tokens[seq.slot], self._stop_candidates[seq.slot] = _NO_TOKENS, frozenset()
        self.free.append(seq.slot)

    def take_tokens(self, slots: "array[int]", gains: list[int], result: StepResult) -> TakenTokens:
        """Sorts out a step's result. `slots` and `gains` have each row's slot, and its number of new tokens."""
        plain, full_pages, others = taken = TakenTokens(defaultdict(list), [], {})
        tokens, cursor, page_tokens = codec.unpack(result.tokens).tolist(), 0, self._page_tokens
        for row, (slot, epoch, gained) in enumerate(zip(slots, codec.unpack(result.epochs), gains, strict=True)):
            cursor += gained
            if epoch != self._epochs[slot] or not gained:
                continue  # it is prefilling, or it ended or was preempted while this step was in flight
            length, token = len(own := self._tokens[slot]), tokens[cursor - 1]
            if gained == 1 and length < self._fast_path_lengths[slot] and token not in self._stop_candidates[slot]:
                own.append(token)
                plain[self._owners[slot]] += self._request_ids[slot], self._choices[slot], token
                if not length % page_tokens:
                    full_pages.append(row)
            else:
                others[row] = tokens[cursor - gained : cursor]
        return taken
