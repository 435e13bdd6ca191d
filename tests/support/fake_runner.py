"""A worker without torch, for testing the scheduler.

Its "KV" for a position is the KV cache group and a hash of the adapter, the encoder's input and all the tokens up to
it. As on a device, all of a step's rows write before any reads, and each checks every position in its window. So a
page that is given away early, shared wrongly or read before it is written raises at once. Recurrent layers have no
such order among rows, so they read first, and no row may touch a page that another writes.
"""

import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from octavo.protocol.messages.capacity import Capacity, CrossAttentionSpec
from octavo.protocol.messages.steps import (
    NO_ADAPTER,
    PICK,
    Admission,
    ChunkScores,
    NewSequence,
    StateRole,
    Step,
    StepResult,
)
from octavo.protocol.transport import codec
from octavo.worker.step_loop import FinishedStep

Cell = tuple[int, int]


def extend_state(state: int, token: int) -> int:
    return zlib.crc32(token.to_bytes(4, "little"), state)


def state_after(tokens: Sequence[int], source: Sequence[int] = (), rescaled: bool = False, adapter: str = "") -> int:
    return zlib.crc32(adapter.encode() + codec.pack([*source, *tokens]), rescaled)


def draw_token(state: int, seed: int, choice: int, vocab_size: int) -> int:
    return extend_state(extend_state(state, seed % 2**32), choice) % vocab_size


def token_logprob(state: int, token: int) -> float:
    """Sums of these are exact in float32."""
    return -(extend_state(state, token) % 65521) / 2**14


@dataclass(eq=False)
class _Slot:
    admission: Admission
    start: NewSequence
    tokens: list[int]
    length: int
    logprob: float
    # By KV cache group and index.
    pages: dict[tuple[int, int], int]
    # For a beam, by position, the beam whose page tables hold it.
    ancestry: "dict[int, _Slot]" = field(default_factory=dict)
    encoded: int = 0


class FakeRunner:
    """With `decode_tokens` above 1, a decoding row gains a random number of tokens, as under speculation."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._windows = {
            group: getattr(spec, "window", capacity.max_length)
            for group, spec in enumerate(capacity.kv_cache_groups)
            if not isinstance(spec, CrossAttentionSpec)
        }
        self._slots: dict[int, _Slot] = {}
        self._cells: dict[Cell, object] = {}
        # By slot and role, the position and pages of a recurrent state.
        self._recurrent: dict[tuple[int, int], tuple[int, list[int]]] = {}
        self.cached_adapters: set[str] = set()
        self._adapters = {NO_ADAPTER: ""}
        self._random = random.Random(0)

    def forget_sequences(self) -> None:
        self._slots.clear()

    def launch(self, step: Step) -> FinishedStep:
        assert self.cached_adapters.issuperset(step.adapter_loads.values()), "an adapter is not in host memory"
        assert all(0 <= slot < self._capacity.adapter_slots for slot in step.adapter_loads)
        self._adapters |= step.adapter_loads
        for index in codec.unpack(step.freed_slots):
            self._slots.pop(index, None)
        for new in step.admissions:
            for seq in new.seqs:
                tokens = codec.unpack(new.prompt + seq.output).tolist()
                self._slots[seq.slot] = _Slot(new, seq, tokens, seq.cached_tokens, seq.logprob, {})
        numbers = codec.unpack(step.new_pages)
        for group, slot, index, page in zip(*(numbers[column::4] for column in range(4)), strict=True):
            assert group in self._windows and (group, index) not in self._slots[slot].pages
            self._slots[slot].pages[group, index] = page
        for update in step.state_updates:
            self._recurrent[update.slot, update.role] = update.position, codec.unpack(update.pages).tolist()
        for new in step.admissions:
            self._start(new)
        for index, count in step.encoder_chunks.items():
            self._encode(self._slots[index], count)
        slots = [self._slots[index] for index in codec.unpack(step.slots)]
        gains, states, scores = [], [], {}
        for row, (slot, count) in enumerate(zip(slots, codec.unpack(step.counts), strict=True)):
            speculates = row < step.decode_rows and self._capacity.decode_tokens > 1 and not slot.admission.beams
            count += self._random.randint(0, step.spare_tokens[row]) if row in step.spare_tokens else 0
            accepted, known = self._random.randint(0, count) if speculates else count, len(slot.tokens)
            scored = slot.admission.score_prompt and slot.start is slot.admission.seqs[0]
            if scored and slot.length < slot.admission.prompt_tokens - 1:
                end = min(slot.length + count + 1, slot.admission.prompt_tokens)
                scores[row] = ChunkScores(slot.length + 1, [-float(place) for place in range(slot.length + 1, end)])
            states.append(self._states(slot, slot.length + accepted))
            gains.append(slot.tokens[known:])
            self._write(slot, states[row], count)
        if self._capacity.state_pages:
            self._recur(slots, states)
        for slot, own in zip(slots, states, strict=True):
            self._read(slot, own)
        epochs, counts = codec.pack([slot.start.epoch for slot in slots]), codec.pack([len(gain) for gain in gains])
        drawn = codec.pack([token for gain in gains for token in gain])
        return FinishedStep(StepResult(step.id, epochs, counts, drawn, {}, scores, self._pick(slots, gains)))

    def _start(self, new: Admission) -> None:
        if new.encoder_input and new.encoder_input.tokens:
            self._encode(self._slots[new.seqs[0].slot], 0 if new.encoder_input.chunked else new.encoder_input.length)
        if new.beams:
            inherited = dict.fromkeys(range(new.prompt_tokens - 1), self._slots[new.seqs[0].slot])
            for seq in new.seqs:
                owners = enumerate((self._slots[new.slots[place]] for place in seq.lineage), new.prompt_tokens - 1)
                self._slots[seq.slot].ancestry = inherited | dict(owners)

    def _encode(self, slot: _Slot, tokens: int) -> None:
        """The pages hold the input only once all of it is encoded."""
        source = slot.admission.encoder_input
        assert source and source.tokens and slot.start is slot.admission.seqs[0]
        pages, slot.encoded = codec.unpack(source.pages), slot.encoded + tokens
        assert slot.encoded <= source.length
        assert slot.encoded == tokens or all(self._cells[page, 0] is slot for page in pages), "a page was overwritten"
        content = source.tokens if slot.encoded == source.length else slot
        self._cells.update({(page, at): content for page in pages for at in range(self._capacity.page_tokens)})

    def _cell(self, slot: _Slot, group: int, position: int) -> Cell:
        index, offset = divmod(position, self._capacity.page_tokens)
        return slot.pages[group, index], offset

    def _first_state(self, new: Admission) -> int:
        if new.encoder_input is None:
            return state_after([], [], new.rescaled, self._adapters[new.adapter_slot])
        [tokens] = {self._cells[page, 0] for page in codec.unpack(new.encoder_input.pages)}
        assert isinstance(tokens, bytes), "an encoder's page was overwritten, or is not filled yet"
        return state_after([], codec.unpack(tokens), new.rescaled, self._adapters[new.adapter_slot])

    def _states(self, slot: _Slot, end: int) -> list[int]:
        """The KV of each position up to `end`. It draws the tokens that are not known yet."""
        new, states = slot.admission, []
        state = self._first_state(new)
        for position in range(end):
            states.append(state := extend_state(state, slot.tokens[position]))
            if position + 1 == len(slot.tokens):
                slot.tokens.append(draw_token(state, new.sampling.seed, slot.start.choice, self._capacity.vocab_size))
        return states

    def _write(self, slot: _Slot, states: list[int], count: int) -> None:
        """Positions past `states` are those of rejected draft tokens, and get KV that nobody may read."""
        for position in range(slot.length, slot.length + count):
            for group in self._windows:
                content = (group, states[position]) if position < len(states) else None
                self._cells[self._cell(slot, group, position)] = content

    def _recur(self, slots: list[_Slot], states: list[list[int]]) -> None:
        """Checks the recurrent state that each row starts from, and writes those that it leaves."""
        cells, readers, written = range(self._capacity.page_tokens), {}, {}
        for slot, own in zip(slots, states, strict=True):
            index, start, end = slot.start.slot, slot.length, len(own)
            turns = 2 if self._recurrent[index, StateRole.SECOND_LIVE][1] else 1
            position, source = self._recurrent[index, StateRole.INITIAL]
            if position != start:
                _, source = self._recurrent[slot.ancestry.get(start - 1, slot).start.slot, start % turns]
            for part, page in enumerate(source if start else ()):
                assert {self._cells.get((page, at)) for at in cells} == {("state", part, start, own[start - 1])}
                readers.setdefault(page, set()).add(slot)
            for position, pages in (
                (end, self._recurrent[index, end % turns][1]),
                self._recurrent[index, StateRole.CHECKPOINT],
            ):
                for part, page in enumerate(pages if start < position <= end else ()):
                    assert page not in written and len(pages) == self._capacity.state_pages
                    written[page] = slot, ("state", part, position, own[position - 1])
        for page, (slot, content) in written.items():
            assert readers.get(page, {slot}) == {slot}, "a row reads a state that another writes"
            self._cells.update({(page, at): content for at in cells})

    def _read(self, slot: _Slot, states: list[int]) -> None:
        for group, window in self._windows.items():
            for position in range(max(slot.length - window + 1, 0), len(states)):
                content = self._cells.get(self._cell(slot.ancestry.get(position, slot), group, position))
                assert content == (group, states[position]), f"slot {slot.start.slot} has the wrong KV at {position}"
        if slot.admission.beams:
            slot.ancestry |= dict.fromkeys(range(slot.length, len(states)), slot)
        slot.length = len(states)

    def _pick(self, slots: list[_Slot], gains: list[list[int]]) -> bytes:
        picks: list[bytes] = []
        while (row := len(picks)) < len(slots):
            new = slots[row].admission
            if new.beams and gains[row]:
                beams = slots[row : row + len(new.seqs)]
                assert [beam.start for beam in beams] == new.seqs and all(gains[row : row + len(beams)])
                picks += self._reorder(beams)
            else:
                picks.append(bytes(2 * PICK.size))
        return b"".join(picks)

    def _reorder(self, beams: list[_Slot]) -> list[bytes]:
        new, before = beams[0].admission, [(beam.tokens[:-1], beam.ancestry) for beam in beams]
        candidates = []
        for place, beam in enumerate(beams):
            state = zlib.crc32(codec.pack(beam.tokens[:-1]), self._first_state(new))
            for token in range(self._capacity.vocab_size):
                candidates.append((place, token, beam.logprob + token_logprob(state, token)))
        candidates.sort(key=lambda candidate: -candidate[2])
        survivors = [one for one in candidates if one[1] not in new.sampling.end_token_ids][: len(beams)]
        for beam, (place, token, logprob) in zip(beams, survivors, strict=True):
            beam.tokens, beam.ancestry, beam.logprob = [*before[place][0], token], dict(before[place][1]), logprob
        return [PICK.pack(*best) + PICK.pack(*kept) for best, kept in zip(candidates, survivors, strict=False)]
