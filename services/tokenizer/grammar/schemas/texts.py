"""Writes the strings of a schema as terminals, for formats in which a string is not written as JSON."""

from typing import Any

from octavo.services.tokenizer.grammar.schemas.characters import ANY, Ranges, char_class, complement, single
from octavo.services.tokenizer.grammar.schemas.grammar import Node
from octavo.services.tokenizer.grammar.schemas.lark import Lark, any_of, repeat
from octavo.services.tokenizer.grammar.schemas.patterns import UnsupportedError, as_terminal

ANY_TEXT = "/(?s:.*)/"

# Those of the other types do not apply to a string.
_KEYWORDS = set(Node.__struct_encode_fields__)
_PYTHON_ESCAPES = {"'": "'", '"': '"', "\\": r"\\", "\n": "n", "\r": "r", "\t": "t"}
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"


def _groups(most: int) -> str:
    """Up to `most` groups of an IPv6 address."""
    more = f"(:{_GROUP}){{0,{most - 1}}}" if most > 1 else ""
    return f"({_GROUP}{more})?" if most else ""


# llguidance enforces these formats only inside JSON's quotes.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?|{_CLOCK_SPAN}|\d+W)",
    "hostname": _HOST,
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_HOST}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8))]),
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}


def _python_character(ranges: Ranges) -> str:
    """Matches one of the characters between single quotes. Some templates leave line breaks unescaped."""
    bare = complement([*complement(ranges), *single("'"), *single("\\")])
    held = (letter for char, letter in _PYTHON_ESCAPES.items() if any(low <= ord(char) <= high for low, high in ranges))
    escapes = [rf"\\{letter}" for letter in held] + ([r"\\x[0-9a-f]{2}|\\u[0-9a-fA-F]{4}"] if ranges == ANY else [])
    return "|".join([*([char_class(bare)] if bare else []), *escapes])


class Texts:
    """Writes the insides of strings. They stand as they are if `is_raw`, and else between Python's single quotes."""

    def __init__(self, lark: Lark, is_raw: bool) -> None:
        self._lark, self._is_raw = lark, is_raw

    def _character(self, ranges: Ranges) -> str:
        return self._lark.terminal(f"/{char_class(ranges) if self._is_raw else _python_character(ranges)}/")

    def one_of(self, texts: list[str]) -> str | None:
        if not self._is_raw:
            texts = [repr(f'"{text}')[2:-1] for text in texts]  # the double quote makes `repr` use single ones
        return any_of(texts) if texts else None

    def of_schema(self, schema: dict[str, Any]) -> str | None:
        """A string's schema as a terminal's body, or None if it has a keyword that cannot be written here."""
        parts = [{key: schema[key] for key in schema.keys() - {"allOf"}}, *schema.get("allOf", ())]
        if not all(isinstance(part, dict) and part.keys() <= _KEYWORDS for part in parts):
            return None
        try:
            patterns = [part["pattern"] for part in parts if "pattern" in part]
            patterns += [f"^({_FORMATS[part['format']]})$" for part in parts if "format" in part]
            conditions = [as_terminal(pattern, self._character) for pattern in patterns]
        except (KeyError, UnsupportedError):
            return None
        minimum = max(part.get("minLength", 0) for part in parts)
        maximum = min((part["maxLength"] for part in parts if "maxLength" in part), default=None)
        if minimum or maximum is not None or not (conditions or self._is_raw):
            conditions.append(repeat(self._character(ANY), minimum, maximum))
        return f"({' & '.join(conditions)})" if conditions else ANY_TEXT
