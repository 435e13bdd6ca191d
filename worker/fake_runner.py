"""`--fake-workers`: a worker without torch that answers at once, for measuring and stressing all the rest.

A token is a hash of all that came before it, so a stream that skips, repeats or resumes wrongly shows it.
"""

import time
from array import array
from dataclasses import dataclass
from typing import Any

from octavo.protocol.config.nested import flat_overrides, with_text_defaults
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.sequences import Scores
from octavo.protocol.messages.steps import PICK, Admission, ChunkScores, NewSequence, Step, StepResult
from octavo.protocol.storage.model_files import ModelFiles
from octavo.protocol.transport import codec
from octavo.worker.step_loop import FinishedStep

_PAGE_TOKENS = 16
_MODULUS = 2**31 - 1
_LOGPROB = -1.0


def _hash_token(state: int, token: int) -> int:
    return (state * 48271 + token + 1) % _MODULUS


@dataclass(slots=True)
class _Sequence:
    admission: Admission
    start: NewSequence
    state: int
    length: int
    computed: int
    scores: list[Scores] | None


def fake_capacity(settings: Settings, files: ModelFiles) -> Capacity:
    """The capacity that a GPU would report, unless the settings say otherwise."""
    config = with_text_defaults(files.read_json("config.json")) | flat_overrides(settings.hf_overrides)
    if not isinstance(vocab_size := config.get("vocab_size"), int) or config.get("is_encoder_decoder"):
        raise StartupError("--fake-workers needs a decoder whose config.json has a vocab_size")
    slots = min(settings.max_sequences or 256, settings.step_tokens or 2**31)
    max_length = settings.max_length or config.get("max_position_embeddings") or 2048
    pages = -(-(settings.kv_cache_tokens or max(slots * 2048, max_length)) // _PAGE_TOKENS)
    sizes = (pages, _PAGE_TOKENS, slots, settings.step_tokens or max(8192, slots), 3)
    return Capacity(vocab_size, min(max_length, pages * _PAGE_TOKENS), "which --max-length can change", *sizes)


class InstantRunner:
    """Stands in for the model runner. Each step takes `step_s` and finishes before `launch` returns."""

    def __init__(self, vocab_size: int, step_s: float) -> None:
        self._vocab_size, self._step_s = vocab_size, step_s
        self._slots: dict[int, _Sequence] = {}

    def forget_sequences(self) -> None:
        self._slots.clear()

    def launch(self, step: Step) -> FinishedStep:
        if self._step_s:
            time.sleep(self._step_s)
        for slot in codec.unpack(step.freed_slots):
            self._slots.pop(slot, None)
        for new in step.admissions:
            self._admit(new)
        rows = [self._slots[slot] for slot in codec.unpack(step.slots)]
        result = StepResult(step.id, codec.pack([one.start.epoch for one in rows]), b"", b"")
        counts, tokens = array("i"), array("i")
        for row, (one, count) in enumerate(zip(rows, codec.unpack(step.counts), strict=True)):
            if row >= step.decode_rows and one.admission.score_prompt and one.start is one.admission.seqs[0]:
                owed = min(count, one.admission.prompt_tokens - 1 - one.computed)
                top = list(range(one.admission.prompt_alternatives))
                columns: tuple[list[Any], ...] = ([_LOGPROB], [top], [[_LOGPROB] * len(top)]) if top else ([_LOGPROB],)
                result.prompt_scores[row] = ChunkScores(one.computed + 1, *(own * owed for own in columns))
            one.computed += count
            counts.append(one.computed >= one.length)
            if one.computed >= one.length:
                tokens.append(token := one.state % self._vocab_size)
                one.state, one.length = _hash_token(one.state, token), one.length + 1
                if one.scores:
                    result.scores[row] = one.scores
        result.counts, result.tokens = counts.tobytes(), tokens.tobytes()
        if any(one.admission.beams for one in rows):
            self._pick(result, rows, counts, tokens)
        return FinishedStep(result)

    def _admit(self, new: Admission) -> None:
        params, seed = new.sampling, new.sampling.seed if new.sampling.temperature else 0
        top = list(range(params.logprobs or 0))
        scores = None if params.logprobs is None else [Scores(_LOGPROB, top, [_LOGPROB] * len(top))]
        for seq in new.seqs:
            state = _hash_token(seed, seq.choice if params.temperature or new.beams else 0)
            for token in codec.unpack(new.prompt + seq.output):
                state = _hash_token(state, token)
            self._slots[seq.slot] = _Sequence(new, seq, state, new.length(seq), seq.cached_tokens, scores)

    def _pick(self, result: StepResult, rows: list[_Sequence], counts: "array[int]", tokens: "array[int]") -> None:
        """Makes up the result of beam search, in which each beam is its own parent."""
        sampled, picks = iter(tokens), []
        for row, (one, count) in enumerate(zip(rows, counts, strict=True)):
            logprob = _LOGPROB * (one.length - one.admission.prompt_tokens + one.start.choice)
            picks.append(2 * PICK.pack(one.start.choice, next(sampled) if count else 0, logprob))
            if one.scores and one.admission.beams:
                result.pick_logprobs[row] = [_LOGPROB] * 2
        result.picks = b"".join(picks)
