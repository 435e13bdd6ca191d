"""What the SDK returns."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from octavo.protocol.messages.logprobs import Logprobs
from octavo.protocol.messages.requests import Delta, Finished, Reason


@dataclass(frozen=True)
class Logprob:
    """A generated token's log-probability, and those of the likeliest tokens at its position, by id."""

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True)
class ToolCall:
    """A tool call. In a stream it is a fragment: join `arguments` by `index`. The first has the id and name."""

    index: int
    id: str
    name: str
    # JSON text.
    arguments: str


@dataclass(frozen=True)
class Score:
    """How likely a continuation is, given its prompt."""

    # The sum over `logprobs`.
    logprob: float
    # Whether each of its tokens was the likeliest one.
    is_greedy: bool
    logprobs: list[Logprob]
    cached_tokens: int
    truncated_tokens: int


@dataclass(frozen=True)
class Piece:
    """Part of a streamed answer. `str()` gives its text."""

    text: str
    token_ids: list[int]
    # Which of the `num_return_sequences` answers it belongs to.
    index: int
    # Set on each answer's last piece.
    finish_reason: Reason | None
    logprobs: list[Logprob]
    # Set on a beam's last piece.
    score: float | None = None
    truncated_tokens: int = 0
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Result:
    """One whole answer. `str()` gives its text."""

    text: str
    # These include the token that ended the answer, which `text` leaves out.
    token_ids: list[int]
    finish_reason: Reason
    prompt_tokens: int
    cached_tokens: int
    seed: int
    logprobs: list[Logprob]
    # For each prompt token after the first.
    prompt_logprobs: list[float]
    # A beam's summed log-probability, over its length to the power of `length_penalty`.
    score: float | None = None
    # How many tokens were cut from the prompt.
    truncated_tokens: int = 0
    # In a chat, these are taken out of `text`.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Ranking:
    """One document's relevance to a query."""

    # Its position in the list that was given.
    index: int
    score: float
    document: str


@dataclass(frozen=True)
class Classification:
    """One input's best label with its score, and the score of every label."""

    label: str
    score: float
    scores: dict[str, float]


def _logprobs(entries: Logprobs) -> list[Logprob]:
    return [Logprob(one.chosen.id, one.chosen.logprob, {top.id: top.logprob for top in one.top}) for one in entries]


def _calls(delta: Delta) -> list[ToolCall]:
    return [ToolCall(one.index, one.id, one.name, one.arguments) for one in delta.calls]


def make_score(delta: Delta, finished: Finished) -> Score:
    logprobs = _logprobs(delta.logprobs)
    is_greedy = all(one.logprob >= max(one.top.values()) for one in logprobs)
    total = sum(one.logprob for one in logprobs)
    return Score(total, is_greedy, logprobs, finished.cached_tokens, delta.truncated_tokens)


def make_piece(delta: Delta) -> Piece:
    content = (delta.text, delta.token_ids, delta.choice, delta.short_reason, _logprobs(delta.logprobs))
    return Piece(*content, delta.score, delta.truncated_tokens, delta.reasoning, _calls(delta))


def make_result(delta: Delta, finished: Finished) -> Result:
    reason = delta.short_reason
    assert reason
    facts = (finished.prompt_tokens, finished.cached_tokens, finished.seed)
    scores = (_logprobs(delta.logprobs), finished.prompt_logprobs, delta.score)
    chat = (delta.reasoning, _calls(delta))
    return Result(delta.text, delta.token_ids, reason, *facts, *scores, delta.truncated_tokens, *chat)


def make_rankings(values: bytearray, documents: Sequence[str]) -> list[Ranking]:
    """Sorts the documents by their float32 scores, best first. Equal ones keep their order."""
    each = [Ranking(index, score, documents[index]) for index, score in enumerate(array("f", values))]
    return sorted(each, key=lambda ranking: -ranking.score)


def make_classifications(values: bytearray, labels: Sequence[str]) -> list[Classification]:
    scores, width = array("f", values), len(labels)
    rows = (scores[start : start + width] for start in range(0, len(scores), width))
    return [Classification(labels[row.index(max(row))], max(row), dict(zip(labels, row, strict=True))) for row in rows]
