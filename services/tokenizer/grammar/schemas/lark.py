"""Collects the rules and terminals of a Lark grammar, and writes the expressions that they have in common."""

import json
import re
from collections.abc import Iterable

from octavo.services.tokenizer.grammar.schemas.characters import PLAIN, Ranges, json_char_pattern, single

QUOTE = r'"\""'
_PLAIN_RUN = re.compile("([" + "".join(rf"\x{low:x}-\x{high:x}" for low, high in PLAIN) + "]+)|(.)", re.DOTALL)
_ESCAPE = re.compile(r"\\u(\w{4})|\\.")


class Lark:
    """A grammar being built. Each method returns a name, which equal bodies share. Terminals are in upper case.

    With `mixes_escapes`, each character of a literal may be escaped or not, whatever the others are.
    """

    def __init__(self, mixes_escapes: bool) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._mixes_escapes = mixes_escapes

    def rule(self, body: str, prefix: str = "r") -> str:
        if (key := prefix + body) not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self.lines.append(f"{self._names[key]}: {body}")
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def either(self, options: list[str | None]) -> str | None:
        """Any one of the options. Terminals are merged, since each that may come next costs the parser an item."""
        names = [*dict.fromkeys(filter(None, options))]
        if len(terminals := [name for name in names if name.isupper()]) > 1:
            names = [self.terminal(" | ".join(terminals)), *(name for name in names if not name.isupper())]
        return self.rule(" | ".join(names)) if names[1:] else next(iter(names), None)

    def character(self, ranges: Ranges) -> str:
        return self.terminal(f"/{json_char_pattern(ranges)}/")

    def literals(self, texts: list[str]) -> str | None:
        """A JSON string whose value is one of the texts."""
        if not texts:
            return None
        if self._mixes_escapes:
            return self.terminal(f"{QUOTE} ({' | '.join(map(self._literal, texts))}) {QUOTE}")
        return self.terminal(" | ".join(json.dumps(one) for text in texts for one in _uniform_escapings(text)))

    def _literal(self, text: str) -> str:
        pieces = _PLAIN_RUN.findall(text)
        return " ".join(f'"{run}"' if run else self.character(single(char)) for run, char in pieces) or '""'


def _uniform_escapings(text: str) -> list[str]:
    """The usual ways to escape a whole string: minimally, or as ASCII in either case, each also with `\\/`."""
    lower = json.dumps(text)
    upper = _ESCAPE.sub(lambda found: rf"\u{found[1].upper()}" if found[1] else found[0], lower)
    usual = [json.dumps(text, ensure_ascii=False), lower, upper]
    return [*dict.fromkeys([*usual, *(one.replace("/", r"\/") for one in usual)])]


def repeat(item: str, minimum: int, maximum: int | None) -> str:
    return '""' if maximum == 0 else f"{item}{{{minimum},{'' if maximum is None else maximum}}}"


def comma_list(item: str, minimum: int, maximum: int | None) -> str:
    if maximum == 0:
        return ""
    more = repeat(f'("," {item})', max(minimum - 1, 0), maximum and maximum - 1)
    return f"({item} {more}){'' if minimum else '?'}"


def any_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)})"


def markup(text: str) -> str:
    """A terminal's body for the markup of a format's description, in which line breaks are optional."""
    pieces = filter(None, re.split(r"(\n+)", text))
    return " ".join(r"/\n{0,2}/" if piece[0] == "\n" else json.dumps(piece) for piece in pieces) or '""'


def escape(marker: str) -> str:
    return re.escape(marker).replace("/", r"\/")


def without(*markers: str) -> str:
    """Conditions on a terminal: that it holds none of the markers, in each of which the first character comes once.

    `~` would be shorter, but beside a `maxLength` of some hundreds it exhausts llguidance's lexer.
    """
    conditions = []
    for marker in markers:
        first, *others = (rf"\x{{{ord(char):X}}}" for char in marker)
        # What may follow the first character, up to the next one like it: anything but all the rest of the marker.
        rest = ""
        for char in reversed(others):
            rest = f"([^{first}{char}][^{first}]*{f'|{char}{rest}' if rest else ''})?"
        conditions.append(f" & /[^{first}]*({first}{rest})*/")
    return "".join(conditions)
