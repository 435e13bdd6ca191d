"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from octavo.protocol import limits
from octavo.protocol.client.speech import PIECE_BYTES, transcribe, whole_transcript
from octavo.protocol.errors import RequestError, ServingError
from octavo.protocol.storage.audio_uploads import AudioUpload, audio_upload
from octavo.services.gateway.http import sse
from octavo.services.gateway.http.apis import STATE
from octavo.services.gateway.http.bodies import json_response
from octavo.services.serving.errors import StatusError, check_body_size
from octavo.services.serving.openai import speech
from octavo.services.serving.openai.responses import error_body


async def answer(request: web.Request) -> web.StreamResponse:
    registry, task = request.app[STATE].registry, speech.TASKS[request.path]
    speech.require_speech_model(registry, task)
    with audio_upload(registry.shared_folder) as upload:
        body = speech.SpeechRequest.parse(await _read_form(request, upload))
        async with registry.use(body.model, speech.able_to(task)) as (model, adapter):
            typed = body.request(task, body.needs_timestamps, adapter, body.stream)
            with transcribe(model.connection, typed, upload) as group:
                if body.stream:
                    await group.wait_until_accepted()  # so that a file which is not sound gets a real 400
                    response = await sse.start(request)
                    try:
                        async for events in speech.events(group):
                            await response.write(sse.events(events))
                    except ServingError as error:
                        await response.write(sse.events([error_body(error)]))
                    await response.write_eof()
                    return response
                transcript = await whole_transcript(group)
    if (wanted := body.response_format) in ("json", "verbose_json"):
        return json_response(speech.as_json(transcript, task, wanted == "verbose_json"))
    content_type = "text/vtt" if wanted == "vtt" else "text/plain"
    return web.Response(text=speech.as_text(transcript, wanted), content_type=content_type)


async def _read_form(request: web.Request, upload: AudioUpload) -> list[tuple[str, str]]:
    """Writes the file to the upload as it arrives, and returns the other fields."""
    check_body_size(request.content_length or 0, limits.AUDIO_BYTES + limits.FORM_BYTES)
    if request.content_type != "multipart/form-data":
        raise RequestError("the body must be multipart/form-data, with the sound in the field `file`")
    fields: list[tuple[str, str]] = []
    files, room_bytes = 0, limits.FORM_BYTES
    try:
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or len(fields) >= limits.FORM_FIELDS:
                raise RequestError(f"the form must have at most {limits.FORM_FIELDS} fields, and none within another")
            if part.name != "file":
                room_bytes -= len(value := await _read_piece(part, room_bytes + 1))
                if room_bytes < 0:
                    raise StatusError(f"the fields besides the file have over {limits.FORM_BYTES} bytes", 413)
                fields.append((part.name or "", value.decode()))
            elif (files := files + 1) > 1:
                raise RequestError("is given more than once", "file")
            else:
                while piece := await _read_piece(part, PIECE_BYTES):
                    check_body_size(upload.size_bytes + len(piece), limits.AUDIO_BYTES)
                    await upload.write(piece)
    except ServingError:
        raise
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError) as error:
        raise RequestError(f"the form cannot be read: {str(error)[:200]}") from None
    if not upload.size_bytes:
        raise RequestError("is empty" if files else "is required", "file")
    upload.finish()
    return fields


async def _read_piece(part: BodyPartReader, least_bytes: int) -> bytearray:
    """Reads at least that much, or to the part's end."""
    piece = bytearray()
    while len(piece) < least_bytes and not part.at_eof():
        piece += await part.read_chunk(PIECE_BYTES // 4)
    return piece


routes = [web.post(path, answer) for path in speech.TASKS]
