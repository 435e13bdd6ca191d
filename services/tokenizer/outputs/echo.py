"""A prompt or a continuation given back as text, with its tokens' scores as they arrive."""

from typing import Any

from octavo.protocol.messages.logprobs import ScoredToken, TokenLogprobs
from octavo.protocol.messages.sequences import PromptScores
from octavo.services.tokenizer.outputs.detokenizer import Detokenizer
from octavo.services.tokenizer.vocabulary import Vocabulary


class Echo:
    """Tokens to echo. `frame` counts the special tokens before and after the text, which add nothing to it."""

    def __init__(
        self, token_ids: list[int], vocabulary: Vocabulary | None, frame: tuple[int, int], continues: bool
    ) -> None:
        self.token_ids, self._vocabulary = token_ids, vocabulary
        self._shown = range(frame[0], len(token_ids) - frame[1])
        self._opening_place = None if continues else frame[0]
        # How many tokens have been gone through, and how many the client had from an earlier tokenizer.
        self.position = self.delivered = 0
        self._pieces = [""] * len(token_ids)
        if vocabulary and self._shown:
            text = Detokenizer(vocabulary, continues, skip_special_tokens=False)
            self._pieces[frame[0] : self._shown.stop] = map(text.feed, token_ids[frame[0] : self._shown.stop])
            self._pieces[self._shown[-1]] += text.flush()

    def whole_text(self) -> str:
        self.position = len(self.token_ids)
        return "".join(self._pieces)

    def unscored_first(self) -> list[TokenLogprobs]:
        return [self._next_entry(0.0, [], [], scored=False)]

    def scored(self, scores: PromptScores) -> list[TokenLogprobs]:
        nothing: list[Any] = [[]] * len(scores.logprobs)
        return list(map(self._next_entry, scores.logprobs, scores.top_ids or nothing, scores.top_logprobs or nothing))

    def _next_entry(self, logprob: float, top_ids: list[int], top: list[float], scored: bool = True) -> TokenLogprobs:
        place, vocabulary = self.position, self._vocabulary
        self.position += 1

        def describe(token_id: int, logprob: float) -> ScoredToken:
            if vocabulary is None:
                return ScoredToken(token_id, b"", logprob)
            utf8 = vocabulary.token_bytes(token_id, place == self._opening_place)
            return ScoredToken(token_id, utf8, logprob, token_id in vocabulary.special_ids)

        chosen, others = describe(self.token_ids[place], logprob), list(map(describe, top_ids, top))
        return TokenLogprobs(chosen, others, place not in self._shown, self._pieces[place], scored)
