"""Parses a JSON body and checks its limits, without holding up the gateway's other requests.

One call of `json.loads` on a full-sized body can take seconds and build 20 times its size in objects. So a large body
is scanned first, in slices of time. The scan counts its values and parses its lists of token ids and its long strings,
and `json.loads` gets the rest.
"""

import json
import re
import secrets
from array import array
from collections import deque
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import Any

from octavo.protocol import limits
from octavo.protocol.errors import RequestError, check_integer, fits_in_64_bits
from octavo.protocol.time_slices import TimeSlice

# The most text that is searched or parsed in one call.
_WINDOW_CHARS = 1 << 16
_MARK = re.compile(r'[][{}",]')
_INTEGERS = re.compile(r"[-0-9, \t\r\n]*")
# A string's content, up to its end or to an escape that the window cuts short.
_CONTENT = re.compile(r'(?:[^"\\]++|\\[^u]|\\u.{4})*+', re.DOTALL)
_COLON = re.compile(r"\s*+:")
_ESCAPE_CHARS = len("\\u0000")
# A value has at most two brackets and a comma.
_MARKS_PER_VALUE = 3
_DIGITS_IN_A_FLOAT = 308
_VALUES_PER_CLOCK_READ = 16
# These hold tools' schemas and arguments, where JavaScript writes the bounds of 64-bit integers as larger integers.
_FIELDS_WITH_WIDE_INTEGERS = ("tools", "messages", "input")
# Takes the place of each list and string that the scan has parsed. No client can guess it.
_PLACEHOLDER = f"1{secrets.randbits(128)}"


class _Ids(list[int]):
    """A list that is known to hold only 32-bit integers."""


async def parse_object(
    content: bytes | bytearray, has_id_lists: bool = False, id_field: str = "prompt"
) -> dict[str, Any]:
    """Parses a JSON object. Token ids under `id_field` are exempt from the limit of values, and may be an `array`.

    With `has_id_lists`, no field's ids count, and all come as lists.
    """
    try:
        # The standard parser lets NaN through, so that the range checks can refuse it by its field's name.
        is_small = len(content) <= _WINDOW_CHARS
        body = json.loads(content) if is_small else await _LargeBody(content, has_id_lists, id_field).parse()
    except RecursionError:
        raise RequestError(f"the body is nested deeper than the limit of {limits.JSON_DEPTH}") from None
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    await check_values(body)
    return body


class _LargeBody:
    def __init__(self, content: bytes | bytearray, has_id_lists: bool, id_field: str) -> None:
        self._text = content.decode(json.detect_encoding(content), "surrogatepass")
        self._has_id_lists, self._id_field = has_id_lists, id_field
        self._taken: deque[array[int] | _Ids | str] = deque()
        self._slice = TimeSlice()

    async def parse(self) -> Any:
        rest = await self._scan()
        await self._slice.renew()
        took_some = bool(self._taken)
        try:
            return json.loads(rest, parse_int=self._integer)
        except json.JSONDecodeError as error:
            if took_some:  # its position is not the one in the client's text
                raise ValueError(error.msg) from None
            raise

    def _integer(self, digits: str) -> object:
        if digits == _PLACEHOLDER:
            return self._taken.popleft()
        # A long number takes quadratic time to convert, and will be refused whatever its value.
        return int(digits) if len(digits) <= _DIGITS_IN_A_FLOAT else 10**_DIGITS_IN_A_FLOAT

    async def _scan(self) -> str:
        """Returns the text, with a placeholder for each list of ids and each long string."""
        kept: list[str] = []
        text, kept_until = self._text, 0
        at = depth = marks = 0
        field, expects_field = "", True
        while at < len(text):
            await self._slice.renew()
            if (found := _MARK.search(text, at, at + _WINDOW_CHARS)) is None:
                at += _WINDOW_CHARS
                continue
            mark, at, marks = found[0], found.end(), marks + 1
            if marks > _MARKS_PER_VALUE * limits.JSON_VALUES:
                raise _too_many_values(field)
            if mark == '"' and not text.startswith('"', self._content_end(at)):
                string, end = await self._long_string(at)
                if not _COLON.match(text, end):
                    self._taken.append(string)
                    kept += (text[kept_until : at - 1], f" {_PLACEHOLDER} ")
                    kept_until = end
                elif len(string) > limits.JSON_KEY_CHARS:  # a placeholder cannot stand for a key
                    limit = limits.JSON_KEY_CHARS
                    raise RequestError(f"the body has a key longer than the limit of {limit} characters")
                at = end
            elif mark == '"':
                string, at = scanstring(text, at)
            elif mark == ",":
                expects_field = depth == 1
            elif mark == "[" and (self._has_id_lists or field == self._id_field) and (past := await self._take_ids(at)):
                kept += (text[kept_until : at - 1], f" {_PLACEHOLDER} ")
                at = kept_until = past
            else:
                depth += 1 if mark in "[{" else -1
            if mark == '"' and expects_field:
                field, expects_field = string[:100].encode(errors="replace").decode(), False
        return "".join([*kept, text[kept_until:]])

    def _content_end(self, at: int) -> int:
        content = _CONTENT.match(self._text, at, at + _WINDOW_CHARS)
        assert content
        return content.end()

    async def _long_string(self, at: int) -> tuple[str, int]:
        """The string whose content begins at `at`, and where it ends."""
        text, pieces = self._text, []
        while not text.startswith('"', at):
            if (end := self._content_end(at)) == at:
                raise ValueError("a string is never closed")
            try:
                piece = scanstring(f'{text[at:end]}"', 0)[0]
            except json.JSONDecodeError as error:
                raise ValueError(error.msg.removesuffix(" at")) from None
            if len(piece) > 1 and "\ud800" <= piece[-1] < "\udc00" and text[end - 1] != piece[-1]:
                piece, end = piece[:-1], end - _ESCAPE_CHARS  # the other half of the pair may follow
            pieces.append(piece)
            at = end
            await self._slice.renew()
        return "".join(pieces), at + 1

    async def _take_ids(self, at: int) -> int | None:
        """If the list whose items begin at `at` holds only token ids, parses it and returns where it ends."""
        text, ids, closes = self._text, array("i"), False
        while not closes:
            integers = _INTEGERS.match(text, at, at + _WINDOW_CHARS)
            assert integers
            closes = text.startswith("]", integers.end())
            end = integers.end() if closes else text.rfind(",", at, integers.end())
            try:
                piece = json.loads(f"[{text[at:end]}]") if end > at else []
                ids.fromlist(piece)
            except (ValueError, OverflowError):
                return None
            if not piece:
                return None
            at = end + 1
            await self._slice.renew()
        self._taken.append(await self._as_list(ids) if self._has_id_lists else ids)
        return at

    async def _as_list(self, ids: "array[int]") -> _Ids:
        listed = _Ids()
        for start in range(0, len(ids), _WINDOW_CHARS):
            listed += ids[start : start + _WINDOW_CHARS]
            await self._slice.renew()
        return listed


async def check_values(body: dict[str, Any], count: int = 0) -> int:
    """Refuses values that are valid JSON but too deep, too many, or impossible to send as msgpack.

    Returns how many there are, with the `count` of those that the request already has.
    """
    time_slice, checked = TimeSlice(), 0
    for name, whole in body.items():
        _check_text(name, "the body")
        field, level, count, has_wide_integers = name[:100], [whole], count + 2, False
        for depth in range(1, limits.JSON_DEPTH + 1):
            below: list[object] = []
            for value in level:
                if isinstance(value, str):
                    _check_text(value, field)
                elif isinstance(value, int) and not fits_in_64_bits(value):
                    has_wide_integers = True
                    if name not in _FIELDS_WITH_WIDE_INTEGERS or abs(value) >= 10**_DIGITS_IN_A_FLOAT:
                        check_integer(value, field)
                elif isinstance(value, list | dict | array):
                    if depth == limits.JSON_DEPTH:
                        raise RequestError(f"is nested deeper than the limit of {limits.JSON_DEPTH}", field)
                    below += _items(value)
                if not (checked := checked + 1) % _VALUES_PER_CLOCK_READ:
                    await time_slice.renew()
            if (count := count + len(below)) > limits.JSON_VALUES:
                raise _too_many_values(field)
            if not (level := below):
                break
        if has_wide_integers:
            body[name] = await _with_floats(whole, time_slice)
    return count


async def _with_floats(value: object, time_slice: TimeSlice) -> object:
    """Turns each integer that does not fit in 64 bits into a float, as JavaScript reads it."""
    await time_slice.renew()
    if isinstance(value, dict):
        return {key: await _with_floats(item, time_slice) for key, item in value.items()}
    if isinstance(value, list):
        return [await _with_floats(item, time_slice) for item in value]
    return float(value) if isinstance(value, int) and not fits_in_64_bits(value) else value


def _items(container: "list[Any] | dict[str, Any] | array[int]") -> list[Any]:
    """The items of a container that still need checking."""
    if isinstance(container, dict):
        return [*container, *container.values()]
    if isinstance(container, array | _Ids):
        return []
    if len(container) <= _WINDOW_CHARS and set(map(type, container)) == {int}:  # token ids that no scan has taken
        return [min(container), max(container)]
    return container


def _check_text(text: str, field: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise RequestError("holds half of a surrogate pair, which is not text", field) from None


def _too_many_values(field: str) -> RequestError:
    return RequestError(f"takes the body past its limit of {limits.JSON_VALUES} values besides token ids", field)
