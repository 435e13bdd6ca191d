"""Processes one choice's tokens as they arrive: detokenizing, stop strings, logprobs and the finish reason."""

from collections.abc import Sequence

from msgspec.structs import replace

from octavo.protocol.errors import NOT_RESUMED, UnavailableError
from octavo.protocol.messages.logprobs import BATCH_SCORES, Logprobs, ScoredToken, TokenLogprobs, pack_batch
from octavo.protocol.messages.requests import Delta, FinishReason, Options
from octavo.protocol.messages.resuming import Output, Progress
from octavo.protocol.messages.sequences import Scores, Tokens
from octavo.protocol.transport import codec
from octavo.services.tokenizer.outputs.detokenizer import Detokenizer
from octavo.services.tokenizer.outputs.stop_strings import StopMatcher
from octavo.services.tokenizer.params.beam_search import BeamSearch
from octavo.services.tokenizer.tools.parser import OutputParser

_NO_OTHERS: list[ScoredToken] = []
_NO_LOGPROBS = Logprobs()
# A choice that does not stream reports this often. If its tokenizer is lost, it generates fewer than this again.
_PROGRESS_TOKENS = 32


class Choice:
    def __init__(self, options: Options, detokenizer: Detokenizer | None) -> None:
        self.finish_reason: FinishReason | None = None
        self.parser: OutputParser | None = None
        self._score: float | None = None
        self._options, self._detokenizer = options, detokenizer
        self._stops = StopMatcher(options.stop_strings, options.keep_stop_strings) if options.stop_strings else None
        self.generated_tokens, self._stop_string = 0, ""
        # The output that has not been sent yet.
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        # The counts of tokens at the last `take_progress`, and at which the next is due.
        self._reported, self.report_at = 0, self._report_tokens

    def replay(self, output: Output, was_streamed: bool) -> None:
        """Goes through the tokens that the client has from an earlier tokenizer."""
        if output.ending:
            self.finish_reason = "length" if output.ending == "length" else "eos"
            self.generated_tokens = output.generated_tokens
        elif output.token_ids:
            self.feed(Tokens(0, 0, codec.unpack(output.token_ids).tolist(), [], None))
            if was_streamed:
                self.take_delta(0, 0)
            else:
                self.take_progress(0, 0)

    def take_progress(self, request_id: int, index: int) -> Progress:
        """The tokens since the last call. Their logprobs leave with them, so that no frame is large."""
        token_ids, batch = self._token_ids[self._reported :], self._take_logprobs()
        self._reported, self.report_at = self.generated_tokens, self.generated_tokens + self._report_tokens
        return Progress(request_id, index, token_ids, pack_batch(batch) if batch else b"", self._score)

    def feed(self, tokens: Tokens) -> None:
        """Adds new tokens. Those after a stop string are dropped, so the count does not depend on timing."""
        for place, token_id in enumerate(tokens.token_ids):
            self.generated_tokens += 1
            self._token_ids.append(token_id)
            if tokens.scores:
                self._logprobs.append(self._describe(token_id, tokens.scores[place]))
            if tokens.finish_reason == "stop_token" and place == len(tokens.token_ids) - 1:
                self._finish("stop_token" if token_id in self._options.stop_token_ids else "eos")
                return
            if self._stops and (stop := self._hidden_stop(token_id)):
                self._stop_string = stop
                self._finish("stop_string")
                return
            if self._detokenizer and self._append(self._detokenizer.feed(token_id)):
                return
        if tokens.finish_reason:
            self._finish(tokens.finish_reason)

    def take_delta(self, request_id: int, index: int, truncated_tokens: int = 0) -> Delta:
        texts, token_ids, logprobs = self._texts, self._token_ids, _NO_LOGPROBS
        self._texts, self._token_ids = [], []
        if self._logprobs:
            logprobs, self._logprobs = Logprobs(self._logprobs), []
        text, reason = "".join(texts), self.finish_reason
        delta = Delta(request_id, index, text, token_ids, logprobs, reason, self._score, truncated_tokens)
        if reason:
            delta.stop_string = self._stop_string
        if self._options.coalesce and logprobs is _NO_LOGPROBS:
            earlier = texts[: (last := max(len(token_ids) - 1, 0))]
            delta.pieces = (*earlier, *[""] * (last - len(earlier)), "".join(texts[last:]))
        if self.parser:
            ended, cut = reason is not None, reason == "length"
            self.parser.count_tokens(texts)
            delta.text, delta.reasoning, calls = self.parser.feed(text, ended, cut)
            delta.calls = tuple(calls)
            if ended:
                delta.reasoning_tokens = min(self.parser.reasoning_tokens, self.generated_tokens)
            if ended and not cut and self.parser.calls_made:
                delta.finish_reason = "tool_calls"
        return delta

    @property
    def _report_tokens(self) -> int:
        return max(min(_PROGRESS_TOKENS, BATCH_SCORES // (1 + (self._options.logprobs or 0))), 1)

    def _take_logprobs(self) -> list[TokenLogprobs]:
        batch, self._logprobs = self._logprobs, []
        return batch

    @property
    def _may_stop(self) -> bool:
        return self.generated_tokens > (self._options.min_new_tokens or 0)

    def _hidden_stop(self, token_id: int) -> str:
        """The token's name, if it is a special one that is also a stop string, and so would never show in the text."""
        if not (self._detokenizer and token_id in self._detokenizer.skipped_ids and self._may_stop):
            return ""
        name = self._detokenizer.token_bytes(token_id).decode(errors="replace").strip()
        return name if name in self._options.stop_strings else ""

    def _append(self, text: str, match_stops: bool = True) -> bool:
        """Adds text to the output, and returns whether a stop string in it ended the choice."""
        stopped = False
        if self._stops and match_stops:
            text, stopped = self._stops.feed(text, self._may_stop)
        self._texts.append(text)
        if self._logprobs:
            self._logprobs[-1].text += text
        if stopped and self._stops:
            self.finish_reason, self._stop_string = "stop_string", self._stops.matched
        return stopped

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        if self._detokenizer and not self._append(self._detokenizer.flush()) and self._stops:
            self._append(self._stops.flush(), match_stops=False)

    def _describe(self, token_id: int, scores: Scores) -> TokenLogprobs:
        top = list(map(self._scored, scores.top_ids, scores.top_logprobs)) if scores.top_ids else _NO_OTHERS
        chosen = self._scored(token_id, scores.logprob)
        return TokenLogprobs(chosen, top, chosen.special and self._options.skip_special_tokens)

    def _scored(self, token_id: int, logprob: float) -> ScoredToken:
        if (text := self._detokenizer) is None:
            return ScoredToken(token_id, b"", logprob)
        return ScoredToken(token_id, text.token_bytes(token_id), logprob, token_id in text.special_ids)


class _ReturnedBeam(Choice):
    """A beam's output. A stop string trims it, but it ends only with the search, which decides its score."""

    _trimmed = False
    # The tokens that were streamed before a tokenizer was lost, and that the new search has yet to come to.
    _repeats: Sequence[int] = ()

    def replay(self, output: Output, was_streamed: bool) -> None:
        super().replay(output, was_streamed)
        self._repeats = codec.unpack(output.token_ids)

    def feed(self, tokens: Tokens) -> None:
        if self._repeats:
            self._remove_repeats(tokens)
        if not self._trimmed:
            super().feed(tokens)
            self._trimmed = self.finish_reason == "stop_string"
        if self._trimmed:
            self.finish_reason = tokens.finish_reason and "stop_string"
        self._score = tokens.score

    def _remove_repeats(self, tokens: Tokens) -> None:
        """Changes the event itself, so that they are not counted or sent either."""
        count = len(self._repeats) if tokens.finish_reason else min(len(self._repeats), len(tokens.token_ids))
        if tokens.token_ids[:count] != list(self._repeats[:count]):
            raise UnavailableError(f"{NOT_RESUMED}: its beam search came out differently")
        self._repeats = self._repeats[count:]
        del tokens.token_ids[:count], tokens.scores[:count]

    def _take_logprobs(self) -> list[TokenLogprobs]:
        """The last entry stays, since a beam may end without a new token, and the entry's text then grows."""
        batch, self._logprobs = self._logprobs[:-1], self._logprobs[-1:]
        return batch


class _SingleBeam(Choice):
    """A greedy choice that is scored as a beam would be."""

    def __init__(self, options: Options, detokenizer: Detokenizer | None, length_penalty: float) -> None:
        super().__init__(options, detokenizer)
        self._length_penalty, self._logprob = length_penalty, 0.0

    def replay(self, output: Output, was_streamed: bool) -> None:
        super().replay(output, was_streamed)
        self._logprob = output.score or 0.0

    def feed(self, tokens: Tokens) -> None:
        before = self.generated_tokens
        super().feed(replace(tokens, scores=[]) if self._options.logprobs is None else tokens)
        self._logprob += sum(scores.logprob for scores in tokens.scores[: self.generated_tokens - before])
        self._score = self._logprob / (self.generated_tokens**self._length_penalty if self.finish_reason else 1)


class _PrefillOnly(Choice):
    """The choice of a request for no new tokens. It drops the token that the prefill samples anyway."""

    def feed(self, tokens: Tokens) -> None:
        self.finish_reason = "length"


def make_choice(options: Options, detokenizer: Detokenizer | None, search: BeamSearch | None) -> Choice:
    if options.max_new_tokens == 0:
        return _PrefillOnly(options, detokenizer)
    if search is None:
        return Choice(options, detokenizer)
    if search.width == 1:
        return _SingleBeam(options, detokenizer, search.rules.length_penalty)
    return _ReturnedBeam(options, detokenizer)
