"""Speech: what a model can do, and the answer to a `Transcribe`."""

from typing import Literal

import msgspec

from octavo.protocol.transport.codec import Message

# "translate" writes English, whatever is spoken.
SpeechTask = Literal["transcribe", "translate"]


class SpeechInfo(msgspec.Struct, frozen=True):
    tasks: tuple[SpeechTask, ...]


class Segment(msgspec.Struct, frozen=True):
    """A stretch of speech. The fields are OpenAI's, and those after `tokens` are of its whole 30-second window."""

    id: int
    # In seconds.
    start: float
    end: float
    text: str
    # They include its timestamps.
    tokens: list[int]
    # Where the window starts, in frames of 10 ms.
    seek: int
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class TranscriptPart(Message):
    """More of a transcript. Segments come when their window ends, which in a stream is after their text."""

    id: int
    text: str
    segments: list[Segment] = []


class Transcribed(Message):
    """The end of a transcription."""

    id: int
    duration_s: float
    # Its code and its English name. Both are empty if it was to be detected, and nothing was said.
    language: str
    language_name: str
