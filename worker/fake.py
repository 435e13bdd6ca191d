"""A worker without torch, for testing the scheduler.

Its "KV" for a position is a hash of all the tokens up to it, and it checks every cell that a row's page table
reaches. So a page that is freed early, shared wrongly or read before it is written raises at once.
"""

import random
import zlib
from dataclasses import dataclass

from octavo.protocol import codec
from octavo.protocol.sequences import Capacity
from octavo.protocol.steps import Admission, ChunkScores, Step, StepResult


def extend_state(state: int, token: int) -> int:
    return zlib.crc32(token.to_bytes(4, "little"), state)


def draw_token(state: int, seed: int, choice: int, vocab_size: int) -> int:
    return extend_state(extend_state(state, seed % 2**32), choice) % vocab_size


@dataclass
class _Slot:
    admission: Admission
    tokens: list[int]
    length: int
    pages: dict[int, int]


@dataclass
class Done:
    result: StepResult

    def done(self) -> bool:
        return True

    def reply(self) -> StepResult:
        return self.result


class FakeRunner:
    """With `decode_tokens` above 1, a decoding row gains a random number of tokens, as under speculation."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._slots: dict[int, _Slot] = {}
        self._cells: dict[tuple[int, int], int] = {}
        self._random = random.Random(0)

    def forget_sequences(self) -> None:
        self._slots.clear()

    def launch(self, step: Step) -> Done:
        for index in codec.unpack(step.releases):
            self._slots.pop(index, None)
        for new in step.admissions:
            prompt = [] if new.prompt_slot is None else self._slots[new.prompt_slot].tokens[: new.prompt_tokens]
            self._slots[new.slot] = _Slot(new, [*prompt, *codec.unpack(new.tokens)], new.cached_tokens, {})
        triples = codec.unpack(step.new_pages)
        for index, place, page in zip(triples[::3], triples[1::3], triples[2::3], strict=True):
            self._slots[index].pages[place] = page
        slots = [self._slots[index] for index in codec.unpack(step.slots)]
        gains, scores = [], {}
        for row, (slot, count) in enumerate(zip(slots, codec.unpack(step.counts), strict=True)):
            if row < step.decode_rows and self._capacity.decode_tokens > 1:
                count = self._random.randint(0, count)
            if slot.admission.score_prompt and slot.length < slot.admission.prompt_tokens - 1:
                end = min(slot.length + count + 1, slot.admission.prompt_tokens)
                scores[row] = ChunkScores(slot.length + 1, [-float(place) for place in range(slot.length + 1, end)])
            gains.append(self._run(slot, count))
        epochs, counts = [slot.admission.epoch for slot in slots], [len(gain) for gain in gains]
        tokens = [token for gain in gains for token in gain]
        return Done(StepResult(step.id, codec.pack(epochs), codec.pack(counts), codec.pack(tokens), {}, scores))

    def _run(self, slot: _Slot, count: int) -> list[int]:
        state, known, new = 0, len(slot.tokens), slot.admission
        for position in range(slot.length + count):
            state = extend_state(state, slot.tokens[position])
            place, offset = divmod(position, self._capacity.page_tokens)
            cell = (slot.pages[place], offset)
            if position >= slot.length:
                self._cells[cell] = state
            assert self._cells.get(cell) == state, f"position {position} of slot {new.slot} has the wrong KV"
            if position + 1 == len(slot.tokens):
                slot.tokens.append(draw_token(state, new.sampling.seed, new.choice, self._capacity.vocab_size))
        slot.length += count
        return slot.tokens[known:]
