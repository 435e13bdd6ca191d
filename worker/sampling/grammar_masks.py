"""Structured output: masks the tokens that a row's grammar forbids, between the forward pass and sampling."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from octavo.protocol import limits
from octavo.protocol.matchers import fault_of
from octavo.protocol.messages.steps import NO_TOKEN, Step
from octavo.worker.device import upload
from octavo.worker.input_batch import ints
from octavo.worker.kernels.interface import Ints
from octavo.worker.sampling.forced_tokens import ForcedTokens
from octavo.worker.sampling.grammars import GrammarCompiler
from octavo.worker.sampling.mask_builder import Bits, MaskBuilder, Row, TimeBudget

_MOST_THREADS = 8
# Once a request's masks have taken this long beyond the usual in a step, its other draft tokens are not checked.
_SLOW_FOR_DRAFTS_S = 0.02
_TOO_SLOW = (
    f"following it took over {limits.GRAMMAR_STEP_S} s in one step. Make it less ambiguous, or ask for fewer choices"
)
# For each byte of a mask, what to add to the scores of its eight tokens.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


@dataclass
class MaskReport:
    """What the scheduler must be told about one step's masks, by row."""

    # Why the grammar could not go on.
    faults: dict[int, str] = field(default_factory=dict)
    # For one row of each request whose masks were slow, the time that they took beyond the usual.
    excess_s: dict[int, float] = field(default_factory=dict)


@dataclass(slots=True)
class _GrammarState:
    """A sequence's position in its grammar."""

    budget: TimeBudget
    matcher: LLMatcher
    end_token_ids: list[int]
    # It samples no token until it has computed this many.
    prefill_end: int
    # A forced first token, as BART has, comes before the text.
    skips_token: bool
    forced: ForcedTokens
    ended: bool = False
    # The matcher takes these just before its next mask, since that can be as slow as the mask itself.
    unread: list[int] = field(default_factory=list)
    # How many of its last step's tokens it saw within that step, as accepted draft tokens.
    seen_drafts: int = 0

    @property
    def fault(self) -> str:
        return _TOO_SLOW if self.budget.exceeded else fault_of(self.matcher)

    def advance(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            if self.skips_token:
                self.skips_token = False
            elif self.ended or self.budget.exceeded or token_id == NO_TOKEN or token_id in self.end_token_ids:
                self.ended = True  # its steps go on until the scheduler hears of it
            else:
                self.unread.append(token_id)

    def finish_step(self, token_ids: list[int]) -> None:
        self.forced.note_sampled(token_ids)
        self.advance(token_ids[self.seen_drafts :])
        self.seen_drafts = 0

    def write_mask(self, address: int, size: int) -> None:
        self.matcher.consume_tokens(self.unread)
        self.unread.clear()
        self.matcher.unsafe_compute_mask_ptr(address, size)

    def write_mask_and_look_ahead(self, mask: Bits, room: int, address: int, size: int) -> None:
        began_s = time.thread_time()
        self.write_mask(address, size)
        self.forced.find(self.matcher, mask, room, began_s)


class GrammarMasks:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.grammars = GrammarCompiler()
        self._vocab_size, self._device = vocab_size, device
        # A mask has whole 32-bit words, and a bit past the vocabulary that says whether the text may end.
        self._mask_bytes = (vocab_size // 32 + 1) * 4
        self._bit_values = upload(1 << np.arange(8, dtype=np.uint8), device)
        self._builder = MaskBuilder(min(torch.get_num_threads(), _MOST_THREADS))
        self._states: dict[int, _GrammarState] = {}
        # The last constrained step's states by row, and how to wait for the tokens that they have yet to see.
        self._lagging: dict[int, _GrammarState] = {}
        self._pending_tokens: Callable[[], list[list[int]]] = list
        # For the running step: its masks with the rows that they are for, if `forced_tokens` has built them, its
        # report, and the row that stands for each request in that.
        self._prepared: tuple[Bits, list[int]] | None = None
        self._report = MaskReport()
        self._first_rows: dict[TimeBudget, int] = {}

    def update(self, step: Step) -> None:
        """Takes the step's new grammars. Call it before anything that could fail, so that none is left behind."""
        self._prepared = None
        if self._states:
            for slot in (*ints(step.freed_slots).tolist(), *(slot for new in step.admissions for slot in new.slots)):
                self._states.pop(slot, None)
        for new in step.admissions:
            if new.grammar_key is not None:
                budget, grammar, params = TimeBudget(), self.grammars.take(new.grammar_key), new.sampling
                for seq in new.seqs:
                    matcher = grammar.resumed.get(seq.choice) or grammar.fresh.deep_copy()
                    skips_token = params.first_token_id is not None and not seq.output
                    forced = ForcedTokens(grammar.token_bytes, self._vocab_size)
                    state = _GrammarState(budget, matcher, params.end_token_ids, new.length(seq), skips_token, forced)
                    self._states[seq.slot] = state

    def forget_sequences(self) -> None:
        self._states, self._lagging = {}, {}

    def forced_tokens(self, slots: Ints, starts: Ints, counts: Ints, room: dict[int, int]) -> dict[int, list[int]]:
        """By row, guesses of the tokens that its grammar forces next, as many as `room` gives that row.

        If any of those rows is constrained, this waits for the last step, and builds the masks that `apply` will use.
        """
        if not (self._states and any(slots[row] in self._states for row in room)):
            return {}
        self._prepared = self._prepare(slots, starts + counts, room)
        return {row: state.forced.offered for row, state in self._lagging.items() if not state.budget.exceeded}

    def apply(self, scores: Tensor, slots: Ints, lengths: Ints) -> MaskReport | None:
        """Masks the scores. Unless it returns None, which means no row is constrained, call `set_pending_tokens` next.

        Call it with the forward pass queued: the device runs that while this waits for tokens and builds the masks.
        """
        if not self._states:
            self._lagging = {}
            return None
        if not (prepared := self._prepared or self._prepare(slots, lengths, {})):
            return None
        self._ban(scores[: len(slots)], *prepared)
        return self._report

    def is_constrained(self, row: int) -> bool:
        """Whether this row has a grammar, in a step for which `apply` has returned a report."""
        return row in self._lagging

    def apply_to_drafts(self, scores: Tensor, rows: list[int], accepted: dict[int, int]) -> list[int]:
        """Masks the scores that follow draft tokens. `accepted` has those tokens, by the place of their row in `rows`.

        A matcher reads only tokens that have been accepted, so it is never ahead of the output, and no mask is built in
        vain. Returns the places that may go on. The others wait for the next step, which reports any fault.
        """
        states = {}
        for place, token_id in accepted.items():
            state = self._lagging[rows[place]]
            state.advance([token_id])
            state.seen_drafts += 1
            excess_s = self._report.excess_s.get(self._first_rows[state.budget], 0.0)
            if not (state.ended or rows[place] in self._report.faults or excess_s > _SLOW_FOR_DRAFTS_S):
                states[place] = state
        self._ban(scores, self._build(states, len(rows), {}), list(states))
        return [place for place, state in states.items() if not state.fault]

    def set_pending_tokens(self, sampled: Callable[[], list[list[int]]]) -> None:
        """Takes a function that waits for the step that was just masked, and returns each row's tokens."""
        self._pending_tokens = sampled

    def _prepare(self, slots: Ints, lengths: Ints, room: dict[int, int]) -> tuple[Bits, list[int]] | None:
        """Builds the mask of each row's first token, and lists the rows that have one."""
        rows = enumerate(zip(map(self._states.get, slots.tolist()), lengths.tolist(), strict=True))
        sampling = {row: state for row, (state, length) in rows if state and length >= state.prefill_end}
        if not sampling:
            return None
        if self._lagging:
            sampled = self._pending_tokens()
            for row, state in self._lagging.items():
                state.finish_step(sampled[row])
        self._lagging, self._report = sampling, MaskReport()
        self._first_rows = {state.budget: row for row, state in reversed(sampling.items())}
        masked = {row: state for row, state in sampling.items() if not (state.ended or state.skips_token)}
        bits = self._build(masked, len(slots), room)
        self._report.faults = {row: fault for row, state in masked.items() if (fault := state.fault)}
        return bits, list(masked)

    def _build(self, states: dict[int, _GrammarState], count: int, room: dict[int, int]) -> Bits:
        """Returns that many masks, of which these states fill theirs. Adds any slow ones' time to the report."""
        bits, excess_s = np.full((count, self._mask_bytes), 0xFF, np.uint8), self._report.excess_s
        if not states:
            return bits
        writers = {
            row: partial(states[row].write_mask_and_look_ahead, bits[row], room[row]) for row in states.keys() & room
        }
        rows: list[Row] = [(row, writers.get(row, state.write_mask), state.budget) for row, state in states.items()]
        for budget, slow_s in self._builder.build(rows, bits).items():
            excess_s[self._first_rows[budget]] = excess_s.get(self._first_rows[budget], 0.0) + slow_s
        self._allow_end_tokens(states, bits)
        return bits

    def _allow_end_tokens(self, states: dict[int, _GrammarState], bits: Bits) -> None:
        """Allows a request's own end tokens exactly where its grammar may end."""
        size = self._mask_bytes
        flat, (end_byte, end_bit) = bits.reshape(-1).data, divmod(self._vocab_size, 8)
        for row, state in states.items():
            may_end = flat[row * size + end_byte] >> end_bit & 1
            for token_id in state.end_token_ids:
                place, bit = row * size + token_id // 8, token_id % 8
                flat[place] = flat[place] & ~(1 << bit) | may_end << bit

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
