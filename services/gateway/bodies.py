"""Reading JSON bodies and writing JSON replies, for any dialect."""

import json
from collections.abc import Collection
from typing import Any

import msgspec
from aiohttp import web

from octavo.protocol import limits
from octavo.protocol.errors import RequestError, check_integer
from octavo.services.gateway.dialects import StatusError

_encoder = msgspec.json.Encoder()


async def read_bytes(request: web.Request, most_bytes: int = limits.BODY_BYTES) -> bytearray:
    """The limit holds after any decompression."""
    body, size_bytes = bytearray(), request.content_length or 0
    try:
        while size_bytes <= most_bytes:
            if not (piece := await request.content.readany()):
                return body
            body += piece
            size_bytes = len(body)
    except web.RequestPayloadError as error:
        raise RequestError(f"the body cannot be read: {error}") from None
    raise StatusError(f"the body is larger than the limit of {most_bytes} bytes", 413)


async def read_object(request: web.Request, most_bytes: int = limits.BODY_BYTES) -> dict[str, Any]:
    return parse_object(await read_bytes(request, most_bytes))


def parse_object(content: bytes | bytearray) -> dict[str, Any]:
    try:
        # The standard parser lets NaN through, so that the range checks can refuse it by its field's name.
        body = json.loads(content)
    except RecursionError:
        raise RequestError(f"the body is nested deeper than the limit of {limits.JSON_DEPTH}") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    budget = limits.JSON_VALUES
    for field, value in body.items():
        budget = _check_value(field, "the body", 0, budget)
        budget = _check_value(value, field[:100], 1, budget)
    return body


def _check_value(value: object, field: str, depth: int, budget: int) -> int:
    """Refuses what JSON allows and a frame cannot carry. Returns how many more values may be checked."""
    items: Collection[object] = ()
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise RequestError("holds half of a surrogate pair, which is not text", field) from None
    elif isinstance(value, int):
        check_integer(value, field)
    elif isinstance(value, list | dict):
        if depth >= limits.JSON_DEPTH:
            raise RequestError(f"is nested deeper than the limit of {limits.JSON_DEPTH}", field)
        items = [*value, *value.values()] if isinstance(value, dict) else value
        if isinstance(value, list) and set(map(type, value)) == {int}:  # token ids, perhaps millions
            items = [min(value), max(value)]
    if len(items) >= budget:
        raise RequestError(f"takes the body past its limit of {limits.JSON_VALUES} values besides token ids", field)
    for item in items:
        budget = _check_value(item, field, depth + 1, budget)
    return budget - 1


def json_reply(content: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=_encoder.encode(content), status=status, headers=headers, content_type="application/json")
