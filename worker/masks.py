"""Keeps constrained rows to their grammars, by banning tokens between the forward pass and selection."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray
from torch import Tensor

from octavo.protocol.matchers import fault_of
from octavo.protocol.steps import NO_TOKEN, Step
from octavo.worker.device import upload
from octavo.worker.grammars import Grammars
from octavo.worker.kernels.interface import Ints
from octavo.worker.slots import ints

Bits = NDArray[np.uint8]

_MOST_THREADS = 8
# For each byte of a mask, what to add to the scores of its eight tokens.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


@dataclass(slots=True)
class _Cursor:
    """A lane's place in its grammar."""

    matcher: LLMatcher
    end_token_ids: list[int]
    # It draws no token until it has computed this many.
    prefill_end: int
    # A forced first token, as BART has, comes before the text.
    skips_token: bool
    ended: bool = False

    def advance(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            if self.skips_token:
                self.skips_token = False
            elif self.ended or token_id == NO_TOKEN or token_id in self.end_token_ids:
                self.ended = True  # its steps go on until the scheduler hears of it
            else:
                self.matcher.consume_token(token_id)


class Masks:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.grammars = Grammars()
        self._vocab_size, self._device = vocab_size, device
        # A mask has whole 32-bit words, and a bit past the vocabulary that says whether the text may end.
        self._mask_bytes = (vocab_size // 32 + 1) * 4
        self._bit_values = upload(1 << np.arange(8, dtype=np.uint8), device)
        self._threads = LLExecutor(min(torch.get_num_threads(), _MOST_THREADS))
        self._cursors: dict[int, _Cursor] = {}
        # The last constrained step's cursors by row, and how to wait for the tokens that they have yet to see.
        self._behind: dict[int, _Cursor] = {}
        self._drawn: Callable[[], list[list[int]]] = list

    def update(self, step: Step) -> None:
        """Call it before all that could fail, so that no compiled grammar is left behind."""
        if self._cursors:
            for slot in (*ints(step.releases).tolist(), *(slot for new in step.admissions for slot in new.slots)):
                self._cursors.pop(slot, None)
        for new in step.admissions:
            if new.grammar_key is not None:
                matcher, wish = self.grammars.take(new.grammar_key), new.sampling
                for lane in new.lanes:
                    skips_token = wish.first_token_id is not None
                    cursor = _Cursor(matcher.deep_copy(), wish.end_token_ids, new.length(lane), skips_token)
                    cursor.advance(ints(lane.output).tolist())
                    self._cursors[lane.slot] = cursor

    def forget_sequences(self) -> None:
        self._cursors, self._behind = {}, {}

    def apply(self, scores: Tensor, slots: Ints, lengths: Ints) -> dict[int, str] | None:
        """Returns, by row, why a grammar could not go on; or None if no row is constrained. Then `follow` is not due.

        Call it with the forward pass queued: the device runs that while this waits for tokens and builds the masks.
        """
        if not self._cursors:
            self._behind = {}
            return None
        rows = enumerate(zip(map(self._cursors.get, slots.tolist()), lengths.tolist(), strict=True))
        drawing = {row: cursor for row, (cursor, length) in rows if cursor and length >= cursor.prefill_end}
        if not drawing:
            return None
        if self._behind:
            drawn = self._drawn()
            for row, cursor in self._behind.items():
                cursor.advance(drawn[row])
        self._behind = drawing
        masked = {row: cursor for row, cursor in drawing.items() if not (cursor.ended or cursor.skips_token)}
        if masked:
            self._ban(scores[: len(slots)], self._build(masked, len(slots)), list(masked))
        return {row: fault_of(cursor.matcher) for row, cursor in masked.items() if cursor.matcher.is_error()}

    def follow(self, drawn: Callable[[], list[list[int]]]) -> None:
        """`drawn` waits for the step that was just masked, and gives each of its rows' tokens."""
        self._drawn = drawn

    def _build(self, cursors: dict[int, _Cursor], rows: int) -> Bits:
        bits = np.full((rows, self._mask_bytes), 0xFF, np.uint8)
        matchers, size = [(cursor.matcher, row) for row, cursor in cursors.items()], self._mask_bytes
        self._threads.unsafe_compute_mask_ptr(matchers, bits.ctypes.data, size, rows)
        flat, (end_byte, end_bit) = bits.reshape(-1).data, divmod(self._vocab_size, 8)
        for row, cursor in cursors.items():
            may_end = flat[row * size + end_byte] >> end_bit & 1
            for token_id in cursor.end_token_ids:
                place, bit = row * size + token_id // 8, token_id % 8
                flat[place] = flat[place] & ~(1 << bit) | may_end << bit
        return bits

    def _ban(self, scores: Tensor, bits: Bits, rows: list[int]) -> None:
        if scores.is_cpu:  # a row at a time stays in the cache, and is several times faster than `masked_fill_`
            values, biases = scores.numpy(), np.empty((self._mask_bytes, 8), np.float32)
            flat = biases.reshape(-1)[: self._vocab_size]
            for row in rows:
                _BIASES.take(bits[row], axis=0, out=biases, mode="wrap")
                values[row] += flat
        else:
            ban_on_device(scores, upload(bits, self._device), self._bit_values)


def ban_on_device(scores: Tensor, bits: Tensor, bit_values: Tensor) -> None:
    banned = (bits[:, :, None] & bit_values) == 0
    scores.masked_fill_(banned.flatten(1)[:, : scores.shape[1]], -torch.inf)
