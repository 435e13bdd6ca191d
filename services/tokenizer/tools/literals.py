"""Passes on a value as JSON while it is being written: as JSON, as a Python literal, or in Gemma's notation."""

import json
import re
import sys

from octavo.services.tokenizer.tools.reader import SPACE, Reader, Sink, Waits, discard
from octavo.services.tokenizer.tools.syntax import BARE_KEY

# How each type but the string is written. Templates print some values with Python's `str`, and models learn that.
SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
WORD = re.compile(r"[\w.+-]*")

_FROM_PYTHON = {"None": "null", "True": "true", "False": "false"}
_SCALAR = re.compile("|".join(SCALARS.values()))
_BETWEEN_VALUES, _BARE_KEY, _BARE_VALUE = re.compile(r"[\s,]*"), re.compile(f"{BARE_KEY}*"), re.compile(r"[^,<)\]}]*")
_UNQUOTED = re.compile(r'[^"<\[\]{}]*')
_QUOTED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escape(text: str) -> str:
    """The text as the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def scalar(text: str) -> str:
    """A number, a boolean or null as JSON, with its digits unchanged. Anything else becomes a string."""
    return _FROM_PYTHON.get(text, text) if _SCALAR.fullmatch(text) else f'"{escape(text)}"'


def json_value(reader: Reader, sink: Sink) -> Waits[bool]:
    """Passes on one JSON value, unchecked, and returns whether it closed. A tag outside its strings ends it."""
    yield from reader.stream(SPACE, discard)
    if (yield from reader.peek()) not in ("{", "[", '"'):
        yield from reader.stream(WORD, sink)
        return True
    depth, quoted = 0, False
    while True:
        if (char := (yield from reader.peek())) in ("", "<"):
            return False
        sink((yield from reader.read(2 if char == "\\" else 1)))
        quoted, depth = quoted != (char == '"'), depth + (char in "{[") - (char in "}]")
        if not (quoted or depth):
            return True
        yield from reader.stream(_QUOTED['"'] if quoted else _UNQUOTED, sink)


def literal(reader: Reader, sink: Sink, raw_quote: str = "", keywords: bool = False) -> Waits[bool]:
    """Passes on an object or an array as JSON, and returns whether it closed.

    Strings may stand in either of Python's quotes, or unescaped between two of `raw_quote`. With `keywords`, the
    outermost parentheses hold keyword arguments.
    """
    closers: list[str] = []
    is_first = True
    while True:
        yield from reader.stream(_BETWEEN_VALUES, discard)
        if closers and (yield from reader.take_here("}", "]", ")")):
            sink(closers.pop())
            if not closers:
                return True
            is_first = False
            continue
        if not (char := (yield from reader.peek())) or (char == "<" and not (yield from reader.sees(raw_quote))):
            return False
        sink("" if is_first else ", ")
        if closers[-1:] == ["}"] and not (yield from _key(reader, sink, raw_quote)):
            return False
        if opener := (yield from reader.take_here("{", "[", "(")):
            is_object = opener == "{" or (keywords and not closers)
            sink("{" if is_object else "[")
            closers.append("}" if is_object else "]")
        elif quote := (yield from reader.take_here(raw_quote, '"', "'")):
            if not (yield from _string(reader, sink, quote, lenient=keywords and len(closers) == 1)):
                return False
        else:
            text = yield from reader.run(_BARE_VALUE)
            if not (yield from reader.peek()):
                return False
            sink(scalar(text.rstrip()))
        is_first = bool(opener)


def _key(reader: Reader, sink: Sink, raw_quote: str) -> Waits[bool]:
    pieces: list[str] = []
    if quote := (yield from reader.take_here(raw_quote, '"', "'")):
        yield from _string(reader, pieces.append, quote)
    else:
        pieces.append(f'"{escape((yield from reader.run(_BARE_KEY)).rstrip())}"')
    if not (yield from reader.take(":", "=")):
        return False
    sink("".join(pieces) + ": ")
    yield from reader.stream(SPACE, discard)
    return True


def _string(reader: Reader, sink: Sink, quote: str, lenient: bool = False) -> Waits[bool]:
    """Passes on a string whose first quote has been read, and returns whether it closed.

    Some templates do not escape a keyword argument's quotes. With `lenient`, only one that ends the argument counts.
    """

    def add(text: str) -> None:
        sink(escape(text))

    sink('"')
    if quote in _QUOTED:
        while True:
            yield from reader.stream(_QUOTED[quote], add)
            if (char := (yield from reader.read())) == "\\":
                sink((yield from _escape_sequence(reader)))
            elif not (char and lenient) or (yield from reader.sees(",", ")")) or (yield from reader.is_over()):
                break
            else:
                add(quote)
    else:
        char = (yield from reader.until((quote,), add)) and (yield from reader.take_here(quote))
    sink('"' if char else "")
    return bool(char)


def _escape_sequence(reader: Reader) -> Waits[str]:
    """JSON for what follows a backslash. As in Python, an unknown escape keeps its backslash."""
    if (letter := (yield from reader.read())) in ("", "'"):
        return letter
    if letter in '"\\/bfnrt':
        return "\\" + letter
    if count := _HEX_DIGITS.get(letter):
        digits = yield from reader.peek(count)
        if re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) and int(digits, 16) <= sys.maxunicode:
            yield from reader.read(count)
            return json.dumps(chr(int(digits, 16)))[1:-1]
        if reader.cut and len(digits) < count and re.fullmatch("[0-9a-fA-F]*", digits):
            yield from reader.read(count)
            return ""
    return escape("\\" + letter)
