"""The form of a transcription or a translation, and its answer in each of OpenAI's formats."""

import html
import math
from collections.abc import AsyncIterator
from typing import Literal, Self

import msgspec

from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.client.speech import SpeechFields, Transcript
from octavo.protocol.errors import RequestError, blame_field
from octavo.protocol.messages.pooling import wrong_task
from octavo.protocol.messages.speech import Segment, SpeechTask, TranscriptPart
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import Ability, ModelRegistry
from octavo.services.serving.openai.requests import HINTS

TASKS: dict[str, SpeechTask] = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}
# Fields that Octavo implements only in part, each with the values that it takes.
_ONLY = {"timestamp_granularities": "segment", "chunking_strategy": "auto"}


class SpeechRequest(SpeechFields, kw_only=True):
    model: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False

    @classmethod
    def parse(cls, form: list[tuple[str, str]]) -> Self:
        """Takes the form's fields besides the file. An empty one counts as absent."""
        given = {}
        for written, value in form:
            if not value or (name := written.partition("[")[0]) in HINTS:
                continue
            if name in _ONLY and value != _ONLY[name]:
                raise RequestError(f"can only be {_ONLY[name]!r}, since this is not supported: {value[:100]!r}", name)
            if name in cls.__struct_fields__:
                given[name] = value
            elif name not in _ONLY:
                raise RequestError("is not supported", name[:100])
        try:
            request = msgspec.convert(given, cls, strict=False)
        except msgspec.ValidationError as error:
            raise blame_field(error) from None
        if request.stream and request.needs_timestamps:
            raise RequestError(f"is for the formats json and text, and not for {request.response_format}", "stream")
        return request

    @property
    def needs_timestamps(self) -> bool:
        return self.response_format not in ("json", "text")


def able_to(task: SpeechTask) -> Ability:
    return lambda info: not wrong_task(task, info.abilities)


def require_speech_model(registry: ModelRegistry, task: SpeechTask) -> None:
    """Refuses a request that no model could serve, so that its file need not be stored."""
    info = registry.first_with(able_to(task)).last_info
    if info and (reason := wrong_task(task, info.abilities)):
        raise RequestError(reason, "model")


def as_json(transcript: Transcript, task: SpeechTask, verbose: bool) -> Json:
    body: Json = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(transcript.duration_s)}}
    if verbose:
        language = transcript.language_name if task == "transcribe" else "english"
        body |= {"task": task, "language": language, "duration": transcript.duration_s, "segments": transcript.segments}
    return body


def as_text(transcript: Transcript, response_format: str) -> str:
    if response_format == "text":
        return f"{transcript.text}\n"
    spoken = [segment for segment in transcript.segments if segment.text.strip()]
    if response_format == "vtt":
        return "WEBVTT\n\n" + "".join(_cue(one, ".", html.escape(one.text, quote=False)) for one in spoken)
    cues = (_cue(one, ",", one.text.replace("-->", "->")) for one in spoken)
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


async def events(group: RequestGroup) -> AsyncIterator[list[Json]]:
    pieces: list[str] = []
    async for updates in group:
        texts = [update.text for update in updates if isinstance(update, TranscriptPart) and update.text]
        pieces += texts
        if texts:
            yield [{"type": "transcript.text.delta", "delta": text} for text in texts]
    yield [{"type": "transcript.text.done", "text": "".join(pieces)}]


def _cue(segment: Segment, decimal_mark: str, text: str) -> str:
    """Its text goes on one line, since a blank line would end the cue."""
    return (
        f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}\n{' '.join(text.split())}\n\n"
    )


def _clock(time_s: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time_s * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{milliseconds:03}"
