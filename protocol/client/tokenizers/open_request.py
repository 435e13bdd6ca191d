"""What a client keeps of a request until it ends, so that it can send it to another tokenizer."""

import time
from array import array
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from msgspec import Raw, msgpack

from octavo.protocol.client.tokenizers.deltas import EarlyParts, echo_deltas
from octavo.protocol.errors import NOT_RESUMED, ErrorInfo
from octavo.protocol.messages.adapters import AdapterCommand
from octavo.protocol.messages.control import AskStatus
from octavo.protocol.messages.pooling import Pool, Pooled, PooledRows
from octavo.protocol.messages.requests import (
    Accepted,
    Delta,
    Detokenize,
    Echoed,
    Failed,
    Generate,
    Options,
    Tokenize,
    Transcribe,
    Update,
)
from octavo.protocol.messages.resuming import BeamCheckpoint, Isolated, Origin, Output, Progress, Resume, Usage
from octavo.protocol.messages.speech import Transcribed, TranscriptPart

Request = Generate | Pool | Tokenize | Detokenize | AskStatus | AdapterCommand


class Receiver(Protocol):
    """Where the updates of some requests go."""

    open_ids: set[int]

    def deliver(self, update: Update, from_tokenizer: bool = False) -> None: ...


@dataclass(slots=True)
class SharedOptions:
    """Options that each tokenizer is sent once. They stay there while the call or one of its requests uses them."""

    id: int
    options: Options
    users: int = 1


class OpenRequest:
    """A question, which is simply asked again. The message holds the caller's own text and images, and no copy."""

    def __init__(self, message: Request, receiver: Receiver, shared: SharedOptions | None) -> None:
        self.id, self.message, self.receiver, self.shared = message.id, message, receiver, shared
        self.sent_at_s = time.time()
        self.origin: Origin | None = None
        # How many tokenizers it has lost since it last got further, and how far that was.
        self.losses, self.furthest = 0, (0, 0)
        # Whether it has its turn among the isolated, how many of those losses came in such turns, and its next turn.
        self.is_isolated, self.lost_turns = False, 0
        self.turn_due_s: float | None = None

    @property
    def progress(self) -> tuple[int, int]:
        """How far it has come on its present tokenizer. More compares as greater."""
        return 0, 0

    @property
    def has_started(self) -> bool:
        """Whether the engine has worked on it."""
        return self.furthest > (0, 0)

    def compact(self) -> None:
        """Shrinks a prompt of token ids, which is a copy, once it is known to be valid. It encodes as before."""
        if isinstance(self.message, Generate) and isinstance(self.message.prompt, list):
            self.message.prompt = Raw(msgpack.encode(self.message.prompt))  # type: ignore[assignment]

    def take(self, update: Update) -> None:
        """Notes an update, and gives the receiver whatever it has not had."""
        if isinstance(update, Isolated):
            self.is_isolated = update.begins
        elif not isinstance(update, Accepted):
            self.receiver.deliver(update, True)
        elif self.origin is None:
            self.origin, self.lost_turns = update.origin, 0
            self.receiver.deliver(update, True)

    def rewind(self) -> None:
        """Makes `message` the one for the next tokenizer."""
        if isinstance(self.message, Generate | Pool):
            self.message.resume = Resume(self.sent_at_s, self.origin)


class OpenGeneration(OpenRequest):
    """Keeps each choice's tokens, from which it resumes."""

    message: Generate

    def __init__(self, message: Generate, receiver: Receiver, shared: SharedOptions | None) -> None:
        super().__init__(message, receiver, shared)
        self._streams = message.stream
        self._token_ids: defaultdict[int, array[int]] = defaultdict(_no_tokens)
        self._scores: dict[int, float | None] = {}
        self._ended: dict[int, Output] = {}
        self._usage: Usage | None = None
        self._echoed_tokens = 0
        self._beams: BeamCheckpoint | None = None
        self._early: EarlyParts | None = None

    @property
    def progress(self) -> tuple[int, int]:
        tokens = self._echoed_tokens + sum(map(len, self._token_ids.values()))
        return len(self._ended), tokens + (self._beams.tokens if self._beams else 0)

    @property
    def has_started(self) -> bool:
        return self._usage is not None

    def take(self, update: Update) -> None:
        if type(update) is Delta:
            if update.finish_reason:
                self._end_choice(update)
            else:
                self._token_ids[update.choice].fromlist(update.token_ids)
                if update.score is not None:
                    self._scores[update.choice], update.score = update.score, None
            self.receiver.deliver(update, True)
        elif isinstance(update, Usage):
            self._usage = update
        elif isinstance(update, BeamCheckpoint):
            self._beams = update
        elif isinstance(update, Progress):
            self._token_ids[update.choice].fromlist(update.token_ids)
            self._scores[update.choice] = update.score
            if update.logprobs:
                self._add_early(update)
        elif isinstance(update, Echoed):
            self._echoed_tokens = update.tokens_so_far
            if not self._streams:
                self._add_early(update)
            for delta in echo_deltas(update) if self._streams else ():
                self.receiver.deliver(delta, True)
        else:
            super().take(update)

    def rewind(self) -> None:
        if self.origin and self.origin.has_beams and not self._streams:  # nobody has seen them, so they need not recur
            self._token_ids.clear()
            if self._early:
                self._early.drop_logprobs()
        outputs = {
            choice: Output(token_ids.tobytes(), self._scores.get(choice), None, len(token_ids))
            for choice, token_ids in self._token_ids.items()
        }
        outputs |= self._ended
        self.message.resume = Resume(
            self.sent_at_s, self.origin, self._usage, self._echoed_tokens, outputs, self._beams
        )

    def _add_early(self, part: Echoed | Progress) -> None:
        self._early = self._early or EarlyParts()
        self._early.add(part)

    def _end_choice(self, delta: Delta) -> None:
        earlier = self._token_ids.pop(delta.choice, ())
        count = len(delta.token_ids) + (len(earlier) if self._streams else 0)
        self._ended[delta.choice] = Output(b"", None, "length" if delta.finish_reason == "length" else "stop", count)
        if self._early:
            self._early.complete(delta)


class OpenWhole(OpenRequest):
    """Pooling, or a transcription that does not stream. Its parts are held, so that all come from one tokenizer."""

    def __init__(self, message: Request, receiver: Receiver, shared: SharedOptions | None) -> None:
        super().__init__(message, receiver, shared)
        self._parts: list[Update] = []

    @property
    def progress(self) -> tuple[int, int]:
        return 0, len(self._parts)

    def take(self, update: Update) -> None:
        if isinstance(update, PooledRows | TranscriptPart):
            self._parts.append(update)
            return
        for part in self._parts if isinstance(update, Pooled | Transcribed) else ():
            self.receiver.deliver(part, True)
        super().take(update)

    def rewind(self) -> None:
        self._parts = []
        super().rewind()


class OpenTranscript(OpenRequest):
    """A streamed transcription. It is asked again, and the text and segments that the receiver has are dropped."""

    def __init__(self, message: Request, receiver: Receiver, shared: SharedOptions | None) -> None:
        super().__init__(message, receiver, shared)
        self._texts: list[str] = []
        self._segments = 0
        # What the present tokenizer has yet to repeat.
        self._known_text, self._known_segments = "", 0

    @property
    def progress(self) -> tuple[int, int]:
        return self._segments, sum(map(len, self._texts))

    def take(self, update: Update) -> None:
        if isinstance(update, TranscriptPart):
            update = self._without_known(update)
            if isinstance(update, TranscriptPart) and not (update.text or update.segments):
                return
        elif isinstance(update, Transcribed) and self._known_text:
            update = self._differs()
        super().take(update)

    def rewind(self) -> None:
        self._known_text, self._known_segments = "".join(self._texts), self._segments
        super().rewind()

    def _without_known(self, part: TranscriptPart) -> TranscriptPart | Failed:
        chars, segments = min(len(self._known_text), len(part.text)), min(self._known_segments, len(part.segments))
        if part.text[:chars] != self._known_text[:chars]:
            return self._differs()
        self._known_text, self._known_segments = self._known_text[chars:], self._known_segments - segments
        self._texts.append(part.text[chars:])
        self._segments += len(part.segments) - segments
        return TranscriptPart(part.id, part.text[chars:], part.segments[segments:])

    def _differs(self) -> Failed:
        return Failed(self.id, ErrorInfo("unavailable", f"{NOT_RESUMED}: the transcript came out differently"))


def open_request(message: Request, receiver: Receiver, shared: SharedOptions | None = None) -> OpenRequest:
    if isinstance(message, Transcribe):
        return (OpenTranscript if message.stream else OpenWhole)(message, receiver, shared)
    if isinstance(message, Generate):
        return OpenGeneration(message, receiver, shared)
    return (OpenWhole if isinstance(message, Pool) else OpenRequest)(message, receiver, shared)


def _no_tokens() -> "array[int]":
    return array("i")
