"""Fits the ids of tool calls to a template."""

import hashlib

from octavo.services.tokenizer.tools.definitions import SHORT_ID_CHARS, Json


def shorten_ids(messages: list[Json]) -> None:
    """Shortens tool call ids. A history may come from another model, with ids that this template would refuse."""
    for message in messages:
        for holder, key in ((message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))):
            if isinstance(given := holder.get(key), str) and not (len(given) == SHORT_ID_CHARS and given.isalnum()):
                holder[key] = hashlib.sha256(given.encode()).hexdigest()[:SHORT_ID_CHARS]
