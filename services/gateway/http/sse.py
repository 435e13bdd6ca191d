"""Server-sent events. A quiet stream is kept alive, so that no proxy or client gives up on it during a pause."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

import msgspec
from aiohttp import web

from octavo.services.gateway.http.apis import STATE
from octavo.services.serving.json_encoding import Json

_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_COMMENT = b": keep-alive\n\n"
_encoder = msgspec.json.Encoder()
# Some clients split lines at these, as Python's `splitlines` does, which would cut an event in two.
_LINE_BREAKS = {char.encode(): f"\\u{ord(char):04x}".encode() for char in "\x85\u2028\u2029"}


def events(contents: Iterable[object]) -> bytes:
    """Encodes an event for each item."""
    if not (data := _encoder.encode_lines(contents)):
        return b""
    return b"data: " + _escape_line_breaks(data)[:-1].replace(b"\n", b"\n\ndata: ") + b"\n\n"


def named_events(contents: Iterable[Json]) -> bytes:
    """Encodes an event for each item, with the item's `type` as its name."""
    each = [b"event: %b\ndata: %b\n\n" % (one["type"].encode(), _encoder.encode(one)) for one in contents]
    return _escape_line_breaks(b"".join(each))


def _escape_line_breaks(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data


async def start(
    request: web.Request, more_headers: dict[str, str] | None = None, keep_alive: Callable[[], bytes] = lambda: _COMMENT
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_HEADERS | (more_headers or {}))
    await response.prepare(request)
    keeper = asyncio.create_task(_keep_alive(request, response, keep_alive))
    handler = asyncio.current_task()
    assert handler
    handler.add_done_callback(lambda _: keeper.cancel())
    return response


async def _keep_alive(request: web.Request, response: web.StreamResponse, filler: Callable[[], bytes]) -> None:
    """Sends a filler while the stream is quiet. It compares counts of bytes, so that a token costs no timer."""
    quiet_s = request.app[STATE].actor.settings.keep_alive_s
    with contextlib.suppress(ConnectionError, RuntimeError):  # the client has gone, or the stream has just ended
        while True:
            sent_bytes = request.writer.output_size
            await asyncio.sleep(quiet_s / 2)
            if request.writer.output_size == sent_bytes and not request.protocol.writing_paused:
                await response.write(filler())
