"""Reads a call's arguments for an API that must return an object, though a model may write any text."""

import contextlib
import json

from octavo.protocol import limits
from octavo.services.serving.json_encoding import Json

# Anthropic's own advice is to hand back unreadable input under this key, so that the model sees its mistake.
INVALID_KEY = "INVALID_JSON"
# Deeper arguments could not be sent back inside a request.
_MAX_DEPTH = limits.JSON_DEPTH - 8


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def as_object(text: str) -> Json | None:
    """The JSON object that the text holds, if any. A raw line break in a string is forgiven."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text, strict=False), dict):
            as_json(value).encode()  # NaN and half of a surrogate pair can be read, but not sent
            return value
    return None


class MemberStream:
    """Passes on an object one whole member at a time, so that what a client receives always adds up to valid JSON."""

    def __init__(self) -> None:
        self.value: Json = {}
        # The text of the current member, as the start of an object of its own.
        self._chars: list[str] = []
        self._depth = 0
        self._quoted = self._escaped = self._is_closed = self._is_invalid = False

    def feed(self, text: str) -> str:
        """Returns the JSON of the members that the text completes."""
        members = []
        for char in text:
            if self._is_invalid or (self._is_closed and not char.isspace()) or self._depth > _MAX_DEPTH:
                self._is_invalid = True
                break
            if self._quoted:
                self._quoted, self._escaped = self._escaped or char != '"', char == "\\" and not self._escaped
            else:
                self._quoted, self._depth = char == '"', self._depth + (char in "{[") - (char in "}]")
                if (char, self._depth) in ((",", 1), ("}", 0)):
                    member, self._chars = as_object("".join(self._chars) + "}"), ["{"]
                    self._is_invalid, self._is_closed = member is None, char == "}"
                    members.append(self._add(member or {}))
                    continue
            self._chars.append(char)
        return "".join(members)

    def close(self, whole_text: str) -> str:
        """Returns the rest of the JSON. Text that was cut short or is no object is added under `INVALID_KEY`."""
        rest = "" if self._is_closed and not self._is_invalid else self._add({INVALID_KEY: whole_text})
        return f"{rest}}}" if self.value else "{}"

    def _add(self, member: Json) -> str:
        lead = ", " if self.value else "{"
        self.value |= member
        return lead + as_json(member)[1:-1] if member else ""
