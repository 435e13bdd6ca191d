"""Passes on arguments that are written in tags as a JSON object. Their values take their types from the schema."""

import contextlib
import json
import re

import msgspec

from octavo.services.tokenizer.tools.literals import SCALARS, WORD, escape, literal, scalar
from octavo.services.tokenizer.tools.reader import Reader, Sink, Waits, discard
from octavo.services.tokenizer.tools.schema_types import ArgumentTypes
from octavo.services.tokenizer.tools.syntax import TAG_KEY, Tag

CONTAINERS = {"object": "{", "array": "["}

_KEY = re.compile(f"{TAG_KEY}*")


def tagged_arguments(
    reader: Reader, sink: Sink, tags: list[Tag], ends: tuple[str, ...], schema: ArgumentTypes
) -> Waits[bool]:
    """Passes on one call's arguments, and returns whether they closed. `ends` is the markup that may follow them."""
    separator = ""
    sink("{")
    while (yield from reader.take(tags[0].before_key)):
        key = yield from reader.run(_KEY)
        for tag in tags:
            if (yield from reader.take_markup(tag.after_key)):
                break
        else:
            return False
        sink(f'{separator}"{escape(key)}": ')
        types = schema.of(key)
        if tags[1:]:  # the tag says whether the value is a string, which counts if the schema allows it
            types = (types & {"string"} if tag is tags[0] else types - {"string"}) or types
        yield from reader.take_here(tag.padding)
        if not (yield from _value(reader, sink, tag, (tag.before_key, *ends), types)):
            return False
        separator = ", "
    if (yield from reader.is_cut_here()):
        return False
    sink("}")
    return True


def _value(reader: Reader, sink: Sink, tag: Tag, followers: tuple[str, ...], types: frozenset[str]) -> Waits[bool]:
    """Passes on one value, and takes its closing tag. It is held back only while its type is in doubt."""
    if "string" not in types and (yield from reader.sees(*CONTAINERS.values())):
        return (yield from literal(reader, sink)) and (yield from _text(reader, discard, tag, followers))
    if "string" in types and not (yield from _may_be_other(reader, tag, types)):
        sink('"')
        if closed := (yield from _text(reader, lambda text: sink(escape(text)), tag, followers)):
            sink('"')
        return closed
    pieces: list[str] = []
    if closed := (yield from _text(reader, pieces.append, tag, followers)):
        sink(_as_json("".join(pieces), types))
    return closed


def _text(reader: Reader, sink: Sink, tag: Tag, followers: tuple[str, ...]) -> Waits[bool]:
    """Passes on a value's text. A closing tag is part of it, unless more of the call's markup follows."""
    while closer := (yield from reader.until((tag.padding + tag.closer, tag.closer), sink)):
        yield from reader.take_here(closer)
        if (yield from reader.sees(*followers)) or (yield from reader.is_over()):
            return True
        sink(closer)
    return False


def _may_be_other(reader: Reader, tag: Tag, types: frozenset[str]) -> Waits[bool]:
    """Whether the value begins like one of the types that is no string."""
    if len(types) == 1:
        return False
    first = yield from reader.peek()
    if any(first == opener for kind, opener in CONTAINERS.items() if kind in types):
        return True
    start = reader.position
    word = yield from reader.run(WORD)
    may_be = (yield from reader.is_over()) or (_is_scalar(word, types) and (yield from reader.sees(tag.closer)))
    reader.rewind(start)
    return may_be


def _is_scalar(text: str, types: frozenset[str]) -> bool:
    return any(re.fullmatch(pattern, text) for kind, pattern in SCALARS.items() if kind in types)


def _as_json(text: str, types: frozenset[str]) -> str:
    """A whole value as JSON. Text that fits none of the types stays a string, so that the tool can refuse it."""
    if "string" not in types:
        return scalar(text.strip())
    if _is_scalar(text, types):
        return scalar(text)
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith(tuple(CONTAINERS.values())):
            msgspec.json.decode(text, type=msgspec.Raw)
            return text
    return json.dumps(text, ensure_ascii=False)
