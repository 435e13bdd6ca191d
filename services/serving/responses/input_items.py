"""Lists the items from which a stored response was made, a page at a time."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from octavo.protocol.conversion import parse
from octavo.protocol.errors import RequestError
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.responses.stored import StoredResponses


class _Query(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def list_page(stored: StoredResponses, response_id: str, given: Mapping[str, str]) -> Json:
    fields: Json = dict(given)
    if (limit := given.get("limit", "")).isdecimal():
        fields["limit"] = int(limit[:9])
    query, by_id = parse(fields, _Query), dict[str, Json]()
    async for item in stored.inputs(response_id):
        # The cursor is an id, so each item needs one of its own.
        if not isinstance(own_id := item.get("id"), str) or not own_id or own_id in by_id:
            own_id = f"item_{response_id.removeprefix('resp_')}_in{len(by_id)}"
        by_id[own_id] = item
    ids = list(by_id if query.order == "asc" else reversed(by_id))
    if query.after is not None and query.after not in by_id:
        raise RequestError("is not among the response's input items", "after")
    start = 0 if query.after is None else ids.index(query.after) + 1
    page = ids[start : start + query.limit]
    return {
        "object": "list",
        "data": [_in_full(by_id[own_id]) | {"id": own_id} for own_id in page],
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": start + query.limit < len(ids),
    }


def _in_full(item: Json) -> Json:
    """Spells out what a request may leave out."""
    item = item | {"type": item.get("type") or "message", "status": item.get("status") or "completed"}
    if item["type"] == "message" and isinstance(text := item["content"], str):
        part = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        item["content"] = [part | {"text": text}]
    return item
