"""Fits the ids of tool calls to a template."""

import hashlib
import re

from octavo.services.tokenizer.tools.definitions import SHORT_ID_CHARS, Json
from octavo.services.tokenizer.tools.syntax import ToolCallFormat


def fit_ids(messages: list[Json], form: ToolCallFormat) -> int:
    """Rewrites the ids that the format would not have written. Returns the next call's number, if ids have one."""
    if form.short_ids:
        _shorten_ids(messages)
    return _name_ids(messages) if form.named_ids else 0


def _name_ids(messages: list[Json]) -> int:
    """Gives each call an id such as `functions.NAME:0`. The model reads the name there, and counts on from it."""
    number, new_ids = 0, {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            prefix, given = f"functions.{call['function']['name']}:", call.get("id", "")
            if own := re.fullmatch("[0-9]{1,5}", given.removeprefix(prefix) if given.startswith(prefix) else ""):
                number = max(number, int(own[0]))
            call["id"] = new_ids[given] = f"{prefix}{number}"
            number += 1
        if message.get("tool_call_id") in new_ids:
            message["tool_call_id"] = new_ids[message["tool_call_id"]]
    return number


def _shorten_ids(messages: list[Json]) -> None:
    """Shortens tool call ids. A history may come from another model, with ids that this template would refuse."""
    for message in messages:
        for holder, key in ((message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))):
            if isinstance(given := holder.get(key), str) and not (len(given) == SHORT_ID_CHARS and given.isalnum()):
                holder[key] = hashlib.sha256(given.encode()).hexdigest()[:SHORT_ID_CHARS]
