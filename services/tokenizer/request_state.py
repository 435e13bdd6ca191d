"""What the tokenizer keeps of each client and each open request."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from octavo.protocol.messages.logprobs import TokenLogprobs, pack_batch
from octavo.protocol.messages.requests import Accepted, Echoed, Finished, Generate, Options, Update
from octavo.protocol.messages.resuming import Usage
from octavo.protocol.messages.sequences import PromptScores, Submit
from octavo.protocol.transport.sockets import Peer
from octavo.services.tokenizer.outputs.choices import Choice
from octavo.services.tokenizer.outputs.echo import Echo
from octavo.services.tokenizer.outputs.stats import RequestStats


@dataclass(slots=True, eq=False)
class Client:
    """One session with a client. A peer that connects again gets a new one, and none of the old one's answers."""

    peer: Peer
    # Both are by the client's own ids.
    requests: dict[int, "RequestState"] = field(default_factory=dict)
    shared_options: dict[int, Options] = field(default_factory=dict)


@dataclass(slots=True)
class RequestState:
    """A request between its arrival and its end. `id` is the tokenizer's; the client's own is in `request`."""

    id: int
    client: Client
    request: Generate
    stats: RequestStats
    finished: Finished | None = None  # None until the request is submitted, and then filled in as events arrive
    accepted: Accepted | None = None
    choices: list[Choice] = field(default_factory=list)
    truncated_tokens: int = 0
    echo: Echo | None = None
    # The Unix time that its chat template sees.
    rendered_at_s: float = 0.0
    # How many prompt logprobs have yet to come.
    owed_scores: int = 0
    # Set if it started on an earlier tokenizer, whose figures then stand.
    earlier_usage: Usage | None = None

    def note_submit(self, submit: Submit, prompt_tokens: int) -> None:
        self.finished = finished = Finished(self.request.id, prompt_tokens, 0, submit.sampling.seed, [])
        if resume := self.request.resume:
            self.earlier_usage, resume.outputs, resume.beams = resume.usage, {}, None
        if usage := self.earlier_usage:
            finished.cached_tokens, finished.queued_s = usage.cached_tokens, usage.queued_s
            finished.prompt_logprobs = usage.prompt_logprobs
        if self.request.options.prompt_logprobs and not finished.prompt_logprobs:
            self.owed_scores = prompt_tokens - submit.first_scored

    def accept(self) -> Iterator[Update]:
        """The updates that follow the scheduler's `Accepted`."""
        assert self.accepted
        yield self.accepted
        self.accepted, options = None, self.request.options
        if self.echo and options.logprobs is None:
            yield from self._echoed(self.echo, [], self.echo.whole_text())
        elif self.echo and options.continuation is None:
            yield from self._echoed(self.echo, self.echo.unscored_first())

    def usage(self) -> Usage:
        assert self.finished
        scores = [] if self.owed_scores else self.finished.prompt_logprobs
        return Usage(self.request.id, self.finished.cached_tokens, self.finished.queued_s, scores)

    def add_prompt_scores(self, scores: PromptScores) -> Iterator[Update]:
        assert self.finished
        if self.owed_scores:
            self.finished.prompt_logprobs += scores.logprobs
            self.owed_scores -= len(scores.logprobs)
            if not self.owed_scores:
                yield self.usage()
        if self.echo and self.request.options.logprobs is not None:
            yield from self._echoed(self.echo, self.echo.scored(scores))

    def _echoed(self, echo: Echo, entries: list[TokenLogprobs], text: str = "") -> Iterator[Echoed]:
        """Leaves out what an earlier tokenizer has echoed."""
        if (fresh := echo.position - echo.delivered) > 0:
            entries = entries[-fresh:]
            text, batches = text or "".join(one.text for one in entries), (pack_batch(entries),) if entries else ()
            yield Echoed(self.request.id, len(self.choices), text, batches, self.truncated_tokens, echo.position)
