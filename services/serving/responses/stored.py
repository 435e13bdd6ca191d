"""Saves responses, and reads them back whole, as a conversation, or by the id of an item."""

import hashlib
import re
from collections.abc import AsyncIterator

import msgspec

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.gateways import Record
from octavo.protocol.time_slices import TimeSlice
from octavo.services.serving.errors import MissingError
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.json_parsing import check_values
from octavo.services.serving.responses.store import ResponseStore

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_(\d{1,9})", re.ASCII)
# Longer than any response's id. A key may travel to the supervisor, so it is kept short and valid.
_ID_CHARS = 64
_GONE = "is not stored. It may have expired or been deleted, or been made with store false or another cache_salt"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id, from which its response can be found."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class StoredResponses:
    """One request's view of the store, which holds only the responses that were made with its `cache_salt`."""

    def __init__(self, store: ResponseStore, cache_salt: str | None) -> None:
        self._store, self._time_slice = store, TimeSlice()
        self._read_bytes = self._read_values = 0
        self._scope = "" if cache_salt is None else hashlib.sha256(cache_salt.encode(errors="replace")).hexdigest()

    async def save(self, items: list[Json], response: Json) -> bool:
        """Stores a response with its own input items, and returns whether there was room."""
        fields = {name: msgspec.json.encode(value) for name, value in response.items() if name != "output"}
        own_input, output = await self._encode(items), await self._encode(response["output"])
        record = Record(response["previous_response_id"], own_input, output, fields)
        return await self._store.put(self._key(response["id"]), record)

    async def retrieve(self, response_id: str) -> Json:
        if (record := await self._get(response_id, with_fields=True)) is None:
            raise MissingError(f"the response {_GONE}", 404, "response_not_found")
        fields = {name: msgspec.Raw(piece) for name, piece in record.fields.items()}
        return fields | {"output": list(map(msgspec.Raw, record.output))}

    async def delete(self, response_id: str) -> Json:
        if not await self._store.delete(self._key(response_id)):
            raise MissingError(f"the response {_GONE}", 404, "response_not_found")
        return {"id": response_id, "object": "response", "deleted": True}

    async def conversation(self, last_id: str) -> AsyncIterator[Json]:
        """Yields the items of a response and of all before it, oldest first."""
        field = "previous_response_id"
        for record in await self._chain(last_id, field):
            for piece in (*record.input, *record.output):
                yield await self._decode(piece, field)

    async def inputs(self, response_id: str) -> AsyncIterator[Json]:
        """As `conversation`, without the response's own output."""
        try:
            *earlier, last = await self._chain(response_id, "input")
        except MissingError as error:
            raise MissingError(f"the response {error.reason}", 404, "response_not_found") from None
        for record in (*earlier, last._replace(output=())):
            for piece in (*record.input, *record.output):
                yield await self._decode(piece, "input")

    async def item(self, given_id: object, path: str) -> Json:
        """The output item that an `item_reference` names."""
        if isinstance(given_id, str) and (found := _ITEM_ID.fullmatch(given_id)):
            record, index = await self._get(f"resp_{found[1]}"), int(found[2])
            if record and index < len(record.output):
                self._count(len(record.output[index]), path)
                return await self._decode(record.output[index], path)
        raise MissingError(_GONE, 400, "item_not_found", path)

    async def _chain(self, last_id: str, field: str) -> list[Record]:
        records = []
        response_id: str | None = last_id
        while response_id is not None:
            if (record := await self._get(response_id, with_input=True)) is None:
                reason = _GONE if response_id == last_id else f"follows the response {response_id}, which {_GONE}"
                raise MissingError(reason, 400, "previous_response_not_found", field)
            self._count(sum(map(len, record.pieces())), field)
            records.append(record)
            response_id = record.previous_id
            await self._time_slice.renew()
        return records[::-1]

    async def _get(self, response_id: str, with_input: bool = False, with_fields: bool = False) -> Record | None:
        return await self._store.get(self._key(response_id), with_input, with_fields)

    def _key(self, response_id: str) -> str:
        return f"{self._scope}/{response_id[:_ID_CHARS].encode(errors='replace').decode()}"

    async def _encode(self, items: list[Json]) -> tuple[bytes, ...]:
        pieces = []
        for item in items:
            pieces.append(msgspec.json.encode(item))
            await self._time_slice.renew()
        return tuple(pieces)

    def _count(self, size_bytes: int, path: str) -> None:
        """Holds the items that one request reads to the size of a body."""
        self._read_bytes += size_bytes
        if self._read_bytes > limits.IMAGE_BODY_BYTES:
            raise RequestError(f"takes the stored items past their limit of {limits.IMAGE_BODY_BYTES} bytes", path)

    async def _decode(self, piece: bytes, path: str) -> Json:
        """Reads a stored item. Together they are held to a body's limit of values."""
        await self._time_slice.renew()
        item = msgspec.json.decode(piece, type=Json)
        self._read_values = await check_values({path: item}, self._read_values)
        return item
