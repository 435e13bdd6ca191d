"""Prompt lookup on a CPU, where the host sees the newest token, and so drafts only what is likely to be accepted.

It runs before every step, when the weights have emptied the processor's caches, so it calls neither torch nor numpy.
"""

import math
from array import array
from dataclasses import dataclass

from torch import Tensor

from octavo.protocol.messages.steps import Admission
from octavo.worker.kernels.interface import SlotTables
from octavo.worker.spec_decode.proposers import DraftRows, Proposer

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 64
_TOKEN_BYTES = 4
# What is assumed of a new sequence, as rejections and growth, and how much of its own record outlasts each draft.
_PRIOR_REJECTIONS, _PRIOR_GROWTH, _DECAY = 1.25, 0.5, 0.9
# What a step with draft tokens loses by not being replayed, as a share of the time to read the weights.
_VERIFYING_COST = 0.12
# The CPU's matmuls pad other numbers of tokens to the next of these.
_TILED_WIDTHS = frozenset((2, 3, 4, 6, 8, 12, 18, 24))


def longest_match(text: bytes) -> tuple[int, int]:
    """Finds the longest and latest earlier match of the packed tokens' end, in one pass from the back.

    Returns its length in tokens, or 0 if there is none, and the offset in bytes of what followed it.
    """
    matched = follows = 0
    size, limit = _SHORTEST_MATCH * _TOKEN_BYTES, len(text) - _TOKEN_BYTES
    while matched < _LONGEST_MATCH and (start := text.rfind(text[-size:], 0, limit)) >= 0:
        limit = start + size - 1
        if not start % _TOKEN_BYTES:
            follows = start + size
            while size <= min(follows, _LONGEST_MATCH * _TOKEN_BYTES) and text.endswith(text[follows - size : follows]):
                matched, size = size // _TOKEN_BYTES, size + _TOKEN_BYTES
    return matched, follows


@dataclass(slots=True)
class MatchRecord:
    """How well one sequence's matches have held. The longer a match has lasted, the longer it is likely to last.

    The model is Pareto's: a match grows to r times its length with a probability of r ** -(rejections / growth), where
    growth sums the logarithms of such ratios. A match's first token is no evidence, and is not counted.
    """

    rejections: float = 0.0
    growth: float = 0.0

    def chances(self, matched: int, count: int) -> list[float]:
        """For each of the next `count` tokens, the chance that the match holds up to and including it."""
        exponent = -(self.rejections + _PRIOR_REJECTIONS) / (self.growth + _PRIOR_GROWTH)
        return [math.pow(1 + more / (matched - 1), exponent) for more in range(1, count + 1)]

    def update(self, matched: int, drafted: int, accepted: int) -> None:
        self.rejections = _DECAY * self.rejections + (accepted < drafted)
        self.growth = _DECAY * self.growth + math.log1p(accepted / (matched - 1))


class PromptLookup(Proposer):
    """Computing `balance_tokens` tokens takes as long as reading the weights, which every step must do."""

    def __init__(self, tables: SlotTables, balance_tokens: float) -> None:
        self._balance_tokens, self._row_bytes = balance_tokens, tables.tokens.shape[1] * _TOKEN_BYTES
        self._tokens, self._lengths = tables.tokens.numpy().data.cast("B"), tables.lengths.numpy().data
        self._records: dict[int, MatchRecord] = {}
        # By slot, for its running step: the match's length, its draft tokens, and the slot's length if none holds.
        self._drafted: dict[int, tuple[int, int, int]] = {}

    def admit(self, admissions: list[Admission]) -> None:
        for slot in (slot for new in admissions for slot in new.slots):
            self._records[slot] = MatchRecord()
            self._drafted.pop(slot, None)

    def extend(self, slot: int, forced: list[int], room: int, rows: int) -> list[int]:
        start, length = slot * self._row_bytes, self._lengths[slot] + 1
        text = self._tokens[start : start + length * _TOKEN_BYTES].tobytes()
        if forced:
            text += array("i", forced).tobytes()
        matched, follows = longest_match(text)
        if not matched:
            return forced
        chances = self._records[slot].chances(matched, room - len(forced))
        if not (count := self._best_count(chances, 1 + len(forced), rows)):
            return forced
        self._drafted[slot] = matched, count, length + len(forced)
        # A continuation that runs past the newest token repeats from its start.
        following = array("i", text[follows : follows + count * _TOKEN_BYTES]).tolist()
        return forced + (following * count)[:count]

    def _best_count(self, chances: list[float], certain: int, rows: int) -> int:
        """How many draft tokens give a row the most tokens for its time, if each of the step's rows does the same."""

        def time(width: int) -> float:
            return math.hypot(1, rows * width / self._balance_tokens) + _VERIFYING_COST * (width > 1)

        best_count, best_rate, expected = 0, certain / time(certain), float(certain)
        for count, chance in enumerate(chances, 1):
            expected += chance
            fills_tiles = certain + count in _TILED_WIDTHS or count == len(chances)
            if fills_tiles and (rate := expected / time(certain + count)) > best_rate:
                best_count, best_rate = count, rate
        return best_count

    def commit(self, draft_rows: DraftRows, lengths_before: Tensor) -> None:
        for slot in self._drafted.keys() & draft_rows.slots.tolist():
            matched, count, length = self._drafted.pop(slot)
            if (accepted := self._lengths[slot] - length) >= 0:
                self._records[slot].update(matched, count, accepted)
