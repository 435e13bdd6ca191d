"""What a tokenizer tells a client about a request, so that another tokenizer can resume it, and how that is asked."""

import time
from typing import Literal

import msgspec

from octavo.protocol.transport.codec import Message


class Origin(msgspec.Struct, array_like=True, gc=False):
    """What the first tokenizer decided about a request, which another could decide otherwise."""

    # The digest of its adapter, whose name may come to mean another.
    adapter: str | None = None
    seed: int = 0
    max_new_tokens: int = 0
    # The Unix time that its chat template saw, and a checksum of the tokens that the prompt came to.
    rendered_at_s: float = 0.0
    prompt_crc: int = 0
    # A beam search cannot go on from its output, but only from a `BeamCheckpoint`.
    has_beams: bool = False


class Usage(Message):
    """The parts of `Finished` that only the first prefill can give. It comes again once the prompt is scored."""

    id: int
    cached_tokens: int
    queued_s: float
    prompt_logprobs: list[float] = []


class Progress(Message):
    """More tokens of a choice that does not stream. Its one `Delta` has them too, but not these logprobs."""

    id: int
    choice: int
    token_ids: list[int]
    # A packed batch, or nothing.
    logprobs: bytes
    # As in an unfinished `Delta`.
    score: float | None


class BeamCheckpoint(Message):
    """A beam search's state. The scheduler packs it, and the tokenizer passes it on for the client to keep."""

    id: int
    # The length of each live beam's output.
    tokens: int
    packed: bytes


class Output(msgspec.Struct, array_like=True, gc=False):
    """What a client has of one choice."""

    # Packed. They are left out once it has ended.
    token_ids: bytes = b""
    score: float | None = None
    ending: Literal["stop", "length"] | None = None
    generated_tokens: int = 0


class Resume(msgspec.Struct, array_like=True, gc=False):
    """Goes with a request that was sent before, to a tokenizer that is lost."""

    # The Unix time of the first sending, from which its time limit runs.
    sent_at_s: float
    # None unless it was accepted.
    origin: Origin | None = None
    usage: Usage | None = None
    echoed_tokens: int = 0
    # By choice.
    outputs: dict[int, Output] = {}
    beams: BeamCheckpoint | None = None

    @property
    def waited_s(self) -> float:
        return max(time.time() - self.sent_at_s, 0.0)


class Isolate(Message):
    """Says that the request which follows may be what killed a tokenizer. Such requests take turns."""

    id: int
    # Its turn ends with its first output, or this long after it is accepted.
    watch_s: float


class Isolated(Message):
    """An isolated request's turn begins or ends. A tokenizer that dies in between may have died of it."""

    id: int
    begins: bool
