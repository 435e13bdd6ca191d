"""Cuts a generation's deltas into ordered blocks of reasoning, text and tool calls, which each API then writes."""

import base64
import contextlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from octavo.protocol.errors import ServingError
from octavo.protocol.messages.requests import Delta, Finished, FinishReason
from octavo.services.serving.json_encoding import Json

Kind = Literal["reasoning", "text", "call"]
_PACKED = "octavo:"


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    # A call's pieces are its arguments.
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(slots=True)
class Outcome:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    finish_reason: FinishReason | None = None
    stop_string: str = ""


class BlockWriter(ABC):
    """Writes one answer as an API's events. A whole answer is what the same events add up to, so the two agree."""

    # Whether a stream reports an overlong prompt as an event, and not by its status.
    streams_overflow = False

    def __init__(self, reply_id: str) -> None:
        self.id, self.outcome = reply_id, Outcome()
        # It is set by `_finish`.
        self.whole: Json = {}
        self._events: list[Json] = []
        self._block: Block | None = None
        self._blocks = self._sent_pieces = 0

    def take_events(self) -> list[Json]:
        self._flush()
        events, self._events = self._events, []
        return events

    def feed(self, delta: Delta) -> None:
        outcome, calls = self.outcome, delta.calls
        outcome.output_tokens += len(delta.token_ids)
        if calls and not calls[0].name:  # the open call ends before anything else in this delta begins
            self._write("call", calls[0].arguments)
            calls = calls[1:]
        self._write("reasoning", delta.reasoning)
        self._write("text", delta.text)
        for call in calls:
            if call.name:
                self._next_block("call", call.id, call.name)
            self._write("call", call.arguments)
        if delta.finish_reason:
            outcome.finish_reason, outcome.stop_string = delta.finish_reason, delta.stop_string
            outcome.reasoning_tokens = delta.reasoning_tokens
            self._end_block(is_cut=delta.finish_reason == "length")

    async def finish(self, finished: Finished) -> None:
        self.outcome.cached_tokens = finished.cached_tokens
        await self._finish()

    def _write(self, kind: Kind, text: str) -> None:
        if text:
            block = self._block if self._block and self._block.kind == kind else self._next_block(kind)
            block.pieces.append(text)

    def _flush(self) -> None:
        """Writes the open block's new pieces. Under load several arrive together, and share an event."""
        if (block := self._block) and self._sent_pieces < len(block.pieces):
            self._extend(block, "".join(block.pieces[self._sent_pieces :]))
            self._sent_pieces = len(block.pieces)

    def _next_block(self, kind: Kind, call_id: str = "", name: str = "") -> Block:
        self._end_block(is_cut=False)
        self._block = block = Block(kind, self._blocks, call_id, name)
        self._blocks += 1
        self._open(block)
        return block

    def _end_block(self, is_cut: bool) -> None:
        if block := self._block:
            self._flush()
            self._block, self._sent_pieces = None, 0
            self._close(block, is_cut)

    @abstractmethod
    def begin(self) -> None:
        """Adds the first events, once the request is accepted."""

    @abstractmethod
    def keep_alive(self) -> None:
        """Adds an event for a quiet stream. Agents' idle timers count events, and ignore SSE comments."""

    @abstractmethod
    def fail(self, error: ServingError) -> None:
        """Adds the events that end a stream with an error."""

    @abstractmethod
    def describe_overflow(self, error: ServingError, max_prompt_tokens: int) -> ServingError:
        """The refusal of an overlong prompt, in the words that this API's clients look for."""

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block, is_cut: bool) -> None: ...

    @abstractmethod
    async def _finish(self) -> None: ...


def pack_reasoning(text: str) -> str:
    """Encodes reasoning for an API's opaque field, which is all that some clients send back. It hides nothing."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """The text that `pack_reasoning` encoded. Another server's value gives none."""
    with contextlib.suppress(ValueError):
        if packed.startswith(_PACKED):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return ""
