"""The scheduler's half of a beam search: the finished hypotheses, when to stop, and which tokens are settled.

The device chooses the survivors, and they never depend on the hypotheses. So it runs on ahead, and steps past the
end of a search are dropped like those past any other stop. The rules are those of `transformers`.
"""

import math
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Raw, msgpack

from octavo.protocol.messages.logprobs import BATCH_SCORES
from octavo.protocol.messages.requests import FinishReason
from octavo.protocol.messages.resuming import BeamCheckpoint
from octavo.protocol.messages.sequences import BeamRules, PackedTokens, Prefilled, Scores, Submit, Tokens
from octavo.protocol.messages.steps import PICK, Admission, StepResult
from octavo.protocol.transport.sockets import Peer
from octavo.scheduler.send_queue import SendQueue
from octavo.scheduler.sequence.resuming import SavedBeam, read_beams
from octavo.scheduler.sequence.sequence import Sequence, SequenceGroup, SequenceStatus
from octavo.scheduler.sequence.stop_checker import StopChecker

# A checkpoint holds whole beams, so they come further apart as the beams grow, and stop at about a megabyte.
_CHECKPOINT_TOKENS, _CHECKPOINT_SHARE, _CHECKPOINT_NUMBERS = 32, 16, 1 << 18

# The last token's `Scores` in msgpack, and the chain of those before. Beams share the part that they have in common.
ScoreChain = tuple[bytes, "ScoreChain"] | None


class Beam(NamedTuple):
    output: "array[int]"
    scores: ScoreChain
    logprob: float
    # From the prompt's last token on, the place of the beam whose pages hold each position's KV.
    lineage: bytes = b""


class Hypothesis(NamedTuple):
    score: float
    beam: Beam
    reason: FinishReason


# A beam, the end of what is to be sent of it, and its finish reason and score if that is all of it.
_Span = tuple[Beam, int, FinishReason | None, float | None]


class BeamSearchGroup(SequenceGroup):
    """A group whose sequences are beams.

    Past the prompt, a beam's pages mix several lineages, so they cannot be found by their tokens. When the search is
    preempted they get keys that only it knows, and are then evicted like any other idle page.
    """

    in_lockstep = True

    def __init__(self, owner: Peer, request: Submit, arrival: int, rescale_past: int | None) -> None:
        super().__init__(owner, request, arrival, rescale_past)
        assert request.beams
        self._search, self.public_tokens = BeamSearch(request, request.beams, self.stop_checker), self.prompt_tokens - 1
        # While it is preempted: how many positions had KV, and how the keys of its own pages begin.
        self._cached_tokens, self._key_prefix = 0, ""
        if request.saved_beams:
            self._search.restore(read_beams(request.saved_beams))
            self._copy_outputs()
            self.has_started = True
            if len(self.seqs[0].tokens) > self.rescale_past:
                self.rescale()

    def page_keys(self, seq: Sequence, pages: int, page_tokens: int) -> list[bytes]:
        public = min(pages, self.public_tokens // page_tokens)
        own = [f"{self._key_prefix}/{seq.choice}/{index}".encode() for index in range(public, pages)]
        return super().page_keys(self.seqs[0], public, page_tokens)[:public] + own

    def reusable_tokens(self, seq: Sequence, page_tokens: int) -> int:
        return self._cached_tokens or super().reusable_tokens(seq, page_tokens)

    def fork_position(self, page_tokens: int) -> int:
        """Later beams also inherit the part of the prompt that lies in the first beam's own page."""
        return self.prompt_tokens - 1

    def admit(self) -> Admission:
        admission = super().admit()
        admission.beams, self._cached_tokens = True, 0
        for seq, new in zip(self.seqs, admission.seqs, strict=True):
            seq.prefill_end -= 1  # beams are compared with one another, so all compute their last tokens in one step
            new.logprob = self._search.beams[seq.choice].logprob
            new.lineage = self._search.resume(seq.choice, max(seq.scheduled - self.prompt_tokens + 1, 0))
        return admission

    def suspend(self) -> int:
        if (tokens := min(seq.computed for seq in self.seqs)) >= self.prompt_tokens:
            self._cached_tokens, self._key_prefix = tokens, f"beams/{self.arrival}/{self.seqs[0].epoch}"
        return self._cached_tokens

    def prefill_ends(self, budget_tokens: int) -> list[int]:
        """Beams take their last tokens along if all of them can, which saves a step."""
        all_fit = sum(len(seq.tokens) - seq.scheduled for seq in self.seqs) <= budget_tokens
        return [len(seq.tokens) for seq in self.seqs] if all_fit else super().prefill_ends(budget_tokens)

    def decode_counts(self) -> dict[Sequence, int]:
        return {} if self.tokens_to_prefill else super().decode_counts()

    def append(
        self, seq: Sequence, token_ids: list[int], result: StepResult, row: int, out: SendQueue
    ) -> SequenceStatus:
        """The first beam's row advances the whole search."""
        if seq.choice:
            return "running"
        is_first = not (search := self._search).beams[0].output
        if not search.advance(result, row):
            return "not_finite"
        if is_first:
            out.send_event(self.owner, Prefilled(self.id))
        if search.is_over:
            out.send_gradually(self.owner, self.id, search.results())
            return "finished"
        if settled := search.settled():
            out.send_gradually(self.owner, self.id, settled)
        if checkpoint := search.checkpoint():
            out.send_event(self.owner, checkpoint)
        self._copy_outputs()
        return "running"

    def _copy_outputs(self) -> None:
        for seq, beam in zip(self.seqs, self._search.beams, strict=True):
            seq.tokens[self.prompt_tokens :] = beam.output


class BeamSearch:
    """The live beams and the finished hypotheses of one search."""

    def __init__(self, request: Submit, rules: BeamRules, stop_checker: StopChecker) -> None:
        self._id, self._most_tokens = request.id, request.max_new_tokens
        self._rules, self._stop_reason = rules, stop_checker.reason
        # Best first. All start from the same prompt, so only one of them may count.
        self.beams = [Beam(array("i"), None, -math.inf if place else 0.0) for place in range(request.num_seqs)]
        self._hypotheses: list[Hypothesis] = []
        self._sent = 0
        self._piece_tokens = BATCH_SCORES // (1 + (request.sampling.logprobs or 0))
        self._checkpoint_at = _CHECKPOINT_TOKENS
        self._token_numbers = 1 if (top := request.sampling.logprobs) is None else 5 + 3 * top

    @property
    def is_over(self) -> bool:
        rules, best = self._rules, self.beams[0]
        if len(best.output) == self._most_tokens or best.logprob == -math.inf:
            return True
        if len(self._hypotheses) < len(self.beams):
            return False
        hopeful = rules.early_stopping == "never" and rules.length_penalty > 0
        hope = self._score(best.logprob, self._most_tokens if hopeful else len(best.output))
        return rules.early_stopping is True or hope <= self._hypotheses[-1].score

    def advance(self, result: StepResult, first_row: int) -> bool:
        """Returns False, and changes nothing, if the logits were not finite or no token at all was allowed."""
        rows, survivors, ended = range(first_row, first_row + len(self.beams)), [], []
        length = len(self.beams[0].output) + 1
        is_full = length == self._most_tokens
        for row in rows:
            best, kept = PICK.iter_unpack(result.picks[2 * row * PICK.size : 2 * (row + 1) * PICK.size])
            ranked = self._extend(best, result, first_row, row, 0)
            survivors.append(ranked if kept == best else self._extend(kept, result, first_row, row, 1))
            if math.isfinite(ranked.logprob) and (reason := self._stop_reason(ranked.output, length, is_full)):
                ended.append(Hypothesis(self._score(ranked.logprob, length), ranked, reason))
        if (top := survivors[0].logprob) == math.inf or (top == -math.inf and not (self._hypotheses or ended)):
            return False
        self._hypotheses += ended
        self._hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
        del self._hypotheses[len(rows) :]
        self.beams = survivors
        return True

    def resume(self, place: int, cached_positions: int) -> bytes:
        """Returns the part of a beam's lineage that is cached. The beam computes the rest again, in its own pages."""
        beam = self.beams[place]
        cached = beam.lineage[:cached_positions]
        self.beams[place] = beam._replace(lineage=cached.ljust(len(beam.output), bytes([place])))
        return cached

    def checkpoint(self) -> BeamCheckpoint | None:
        """Now and then, all that the search needs to go on if its tokenizer is lost."""
        if (length := len(self.beams[0].output)) < self._checkpoint_at:
            return None
        self._checkpoint_at = length + max(_CHECKPOINT_TOKENS, length // _CHECKPOINT_SHARE)
        contenders = [*((beam, None) for beam in self.beams), *((one.beam, one.reason) for one in self._hypotheses)]
        if len(contenders) * length * self._token_numbers > _CHECKPOINT_NUMBERS:
            return None
        saved = [
            SavedBeam(one.output.tobytes(), _scores_from(one, 0), one.logprob, reason) for one, reason in contenders
        ]
        return BeamCheckpoint(self._id, length, msgpack.encode(saved))

    def restore(self, saved: list[SavedBeam]) -> None:
        """Goes on from a checkpoint. Its settled tokens are sent again, from the first."""
        self.beams = []
        for one in saved:
            scores: ScoreChain = None
            for packed in one.scores:
                scores = bytes(packed), scores
            beam = Beam(array("i", one.output), scores, one.logprob)
            if one.reason:
                self._hypotheses.append(Hypothesis(self._score(beam.logprob, len(beam.output)), beam, one.reason))
            else:
                self.beams.append(beam)

    def settled(self) -> Iterator[PackedTokens] | None:
        """The tokens on which all live and finished beams have come to agree. Every returned beam has them."""
        contenders = [beam for beam in self.beams if beam.logprob > -math.inf] + [one.beam for one in self._hypotheses]
        first, start = contenders[0], self._sent
        while self._sent < len(first.output):
            place, token_id = self._sent, first.output[self._sent]
            if any(beam.output[place] != token_id for beam in contenders):
                break
            self._sent += 1
        if self._sent == start:
            return None
        return self._pack(deque((first, self._sent, None, None) for _ in range(self._rules.returned)), start)

    def results(self) -> Iterator[PackedTokens]:
        """The rest of each returned beam. If bans left fewer hypotheses than were asked for, the last is repeated."""
        returned = (self._hypotheses + self._hypotheses[-1:] * self._rules.returned)[: self._rules.returned]
        spans = deque[_Span]((beam, len(beam.output), reason, score) for score, beam, reason in returned)
        self.beams, self._hypotheses = [], []  # so that each beam is freed as it is sent, and not all at once
        return self._pack(spans, self._sent)

    def _pack(self, spans: deque[_Span], start: int) -> Iterator[PackedTokens]:
        """Each beam's tokens from `start` on, in short pieces."""
        for place in range(len(spans)):
            beam, end, reason, score = spans.popleft()
            scores = _scores_from(beam, start)
            for first in range(start, max(end, start + 1), self._piece_tokens):
                last = min(first + self._piece_tokens, end)
                piece = Tokens(
                    self._id, place, beam.output[first:last].tolist(), scores[first - start : last - start], None
                )
                if last == end:
                    piece.finish_reason, piece.score = reason, score
                yield PackedTokens(self._id, msgpack.encode(piece))

    def _extend(self, pick: tuple[Any, ...], result: StepResult, first_row: int, row: int, which: int) -> Beam:
        place, token_id, logprob = pick
        output, scores, _, lineage = self.beams[place]
        if row in result.pick_logprobs:
            [parent] = result.scores[first_row + place]
            own = Scores(result.pick_logprobs[row][which], parent.top_ids, parent.top_logprobs)
            scores = msgpack.encode(own), scores
        return Beam(output + array("i", [token_id]), scores, logprob, lineage + bytes([place]))

    def _score(self, logprob: float, tokens: int) -> float:
        return logprob / math.pow(tokens, self._rules.length_penalty)


def _scores_from(beam: Beam, start: int) -> list[Any]:
    """They stay encoded, and take the place of `Scores` in a message."""
    scores: list[Raw] = []
    chain = beam.scores
    while chain and len(scores) < len(beam.output) - start:
        packed, chain = chain
        scores.append(Raw(packed))
    return scores[::-1]
