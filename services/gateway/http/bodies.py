"""HTTP bodies: reads a request's within the limit of size, and writes a JSON response's."""

from typing import Any

from aiohttp import web

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.services.serving.errors import check_body_size
from octavo.services.serving.json_encoding import CHUNK_BYTES, encode_pieces, in_chunks
from octavo.services.serving.json_parsing import parse_object


async def read_bytes(request: web.Request, max_bytes: int = limits.BODY_BYTES) -> bytearray:
    """Reads the whole body. The limit applies after any decompression."""
    body = bytearray()
    check_body_size(request.content_length or 0, max_bytes)
    try:
        while piece := await request.content.readany():
            body += piece
            check_body_size(len(body), max_bytes)
    except web.RequestPayloadError as error:
        raise RequestError(f"the body cannot be read: {error}") from None
    return body


async def read_object(
    request: web.Request, max_bytes: int = limits.BODY_BYTES, has_id_lists: bool = False, id_field: str = "prompt"
) -> dict[str, Any]:
    return await parse_object(await read_bytes(request, max_bytes), has_id_lists, id_field)


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    """A long response is encoded while it is sent, so that it is never held whole."""
    pieces, head = encode_pieces(content), bytearray()
    for piece in pieces:
        head += piece
        if len(head) > CHUNK_BYTES:
            break
    body = in_chunks(pieces, head) if len(head) > CHUNK_BYTES else head
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
