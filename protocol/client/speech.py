"""A transcription on a `Connection`, and the arguments of the SDK's `transcribe`."""

import asyncio
import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, TypedDict

import msgspec

from octavo.protocol.client.connection import Connection
from octavo.protocol.client.keywords import plain, refuse_unknown
from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.conversion import parse, without_nulls
from octavo.protocol.errors import STOPPING, RequestError, UnavailableError, check_integer
from octavo.protocol.messages.pooling import wrong_task
from octavo.protocol.messages.requests import Options, Transcribe
from octavo.protocol.messages.speech import Segment, SpeechTask, Transcribed, TranscriptPart
from octavo.protocol.storage.audio_uploads import AudioUpload

# A path, a file's content, or a file that is open for reading bytes.
Audio = str | os.PathLike[str] | bytes | bytearray | BinaryIO
PIECE_BYTES = 1 << 20


class TranscribeKeywords(TypedDict, total=False):
    task: SpeechTask
    language: str | None
    prompt: str | None
    timestamps: bool
    temperature: float | None
    num_beams: int | None
    seed: int | None
    adapter: str | None
    priority: int | None
    timeout_s: float | None
    cache_salt: str | None


class SpeechFields(msgspec.Struct, kw_only=True):
    """The fields that the SDK and the HTTP routes have in common."""

    language: str = ""
    prompt: str = ""
    temperature: float = 0.0
    num_beams: int | None = None
    seed: int | None = None
    priority: int = 0
    timeout_s: float | None = None
    cache_salt: str | None = None

    def request(self, task: SpeechTask, timestamps: bool, adapter: str | None, stream: bool = False) -> Transcribe:
        for name in ("seed", "num_beams", "priority"):
            check_integer(getattr(self, name) or 0, name)
        names = ("temperature", "num_beams", "seed", "priority", "timeout_s", "cache_salt")
        options = Options(adapter=adapter, do_sample=True, **{name: getattr(self, name) for name in names})
        return Transcribe(0, self.prompt, options, stream, task=task, language=self.language, timestamps=timestamps)


class _Keywords(SpeechFields, kw_only=True):
    task: SpeechTask = "transcribe"
    timestamps: bool = False
    adapter: str | None = None


@dataclass(frozen=True)
class Transcript:
    """What was said. `str()` gives its text."""

    text: str
    segments: list[Segment]
    duration_s: float
    # Its code and its English name. Both are empty if it was to be detected, and nothing was said.
    language: str
    language_name: str

    def __str__(self) -> str:
        return self.text


def make_request(keywords: Mapping[str, Any]) -> Transcribe:
    refuse_unknown(keywords, TranscribeKeywords.__annotations__)
    given = parse(plain(without_nulls(keywords)), _Keywords)
    return given.request(given.task, given.timestamps, given.adapter)


async def copy_audio(audio: Audio, upload: AudioUpload) -> None:
    """The client reads a path itself, so that no server has to."""
    with contextlib.ExitStack() as opened:
        try:
            if isinstance(audio, str | os.PathLike):
                audio = opened.enter_context(await asyncio.to_thread(open, audio, "rb"))
            source = io.BytesIO(audio) if isinstance(audio, bytes | bytearray) else audio
            if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
                raise RequestError(f"must be a path, bytes or a binary file, not {type(source).__name__}", "file")
            while piece := await asyncio.to_thread(source.read, PIECE_BYTES):
                await upload.write(piece)
        except OSError as error:
            raise RequestError(f"cannot be read: {error}", "file") from None
    upload.finish()


@contextlib.contextmanager
def transcribe(connection: Connection, request: Transcribe, upload: AudioUpload) -> Iterator[RequestGroup]:
    """Submits the request, which gets an `Accepted`, then `TranscriptPart`s, then a `Transcribed`."""
    info = connection.require_serving()
    if connection.draining:
        raise UnavailableError(STOPPING)
    if reason := wrong_task(request.task, info.abilities):
        raise RequestError(reason, "model")
    request.audio_path = str(upload.path)
    with RequestGroup(connection) as group:
        group.submit_whole(request)
        yield group


async def whole_transcript(group: RequestGroup) -> Transcript:
    *updates, ending = [update async for updates in group for update in updates]
    assert isinstance(ending, Transcribed)
    parts = [update for update in updates if isinstance(update, TranscriptPart)]
    text, segments = "".join(part.text for part in parts), [segment for part in parts for segment in part.segments]
    return Transcript(text, segments, ending.duration_s, ending.language, ending.language_name)
