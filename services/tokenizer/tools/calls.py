"""Parses tool calls in any described format. It is more lenient than the grammar, since models stray from formats."""

import contextlib
import json
import re
import secrets
import string

from octavo.protocol.messages.requests import ToolCallDelta
from octavo.services.tokenizer.tools.definitions import NAME_CHAR, SHORT_ID_CHARS, AllowedTools
from octavo.services.tokenizer.tools.literals import json_value, literal
from octavo.services.tokenizer.tools.reader import SPACE, Reader, Waits, discard
from octavo.services.tokenizer.tools.schema_types import ArgumentTypes
from octavo.services.tokenizer.tools.syntax import words
from octavo.services.tokenizer.tools.tags import tagged_arguments

NAME = re.compile(f"{NAME_CHAR}*")
ARGUMENT_KEYS = ("arguments", "parameters")

_CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)
_NAMED_ID = re.compile(r"^functions\.|:\d+$")


class CallParser:
    """Parses one choice's calls. `enforced` says that a grammar constrains the answer."""

    def __init__(self, reader: Reader, tools: AllowedTools, enforced: bool) -> None:
        self.tools, self.form, self.enforced, self.made = tools, tools.format, enforced, 0
        self._reader = reader
        self._schemas = {one.name: ArgumentTypes(one.parameters or {}) for one in tools.functions.values()}
        # Whether the text being read is surely a call's markup, and so no content if it is cut short.
        self._is_markup = False
        # The calls that have grown since `take_deltas`, each with its new pieces of arguments.
        self._deltas: list[tuple[ToolCallDelta, list[str]]] = []

    def take_deltas(self) -> list[ToolCallDelta]:
        if not self._deltas:
            return []
        deltas, self._deltas = self._deltas, []
        for delta, pieces in deltas:
            delta.arguments = "".join(pieces)
        return [delta for delta, _ in deltas]

    def forget(self) -> None:
        """Drops the calls, none of which may have been taken."""
        self._deltas, self.made = [], 0

    def section(self) -> Waits[str]:
        """Parses the calls that follow one opener. Returns the text that turned out to be no call."""
        reader, form, start = self._reader, self.form, self._reader.position
        opened = bool((yield from reader.take(form.opener)))
        self._is_markup = opened or not form.is_json or self.tools.required or self.made > 0
        if not form.closer:  # the opener is a special token, and no part of any text
            start = reader.position
        if (yield from reader.take("[")) and (yield from reader.take("]")):
            yield from reader.take(form.closer)
            return ""
        may_be_named = not form.is_json
        while True:
            if (yield from reader.sees("{")):
                is_call = yield from self._json_call(opened)
            else:
                is_call = may_be_named and (yield from self._named_call(opened))
            if not is_call:
                return "" if self._is_markup and (yield from reader.is_cut_here()) else reader.since(start)
            while (yield from reader.take(",", ";", "}", "]")):
                pass
            if (yield from reader.take(form.closer)):
                return ""
            start, self._is_markup = reader.position, True
            may_be_named = may_be_named and (bool(form.parts[0]) or form.between is not None)

    def addressed(self, recipient: str, ends: tuple[str, ...]) -> Waits[None]:
        """Parses a message whose header names a tool, and whose body is the arguments."""
        reader = self._reader
        if (yield from reader.is_cut_here()):
            return
        self._start_call(recipient.removeprefix("functions.") or recipient)  # a call must have a name
        if (yield from reader.sees("{")):
            yield from json_value(reader, self._add_arguments)
        elif (yield from reader.is_over()) or (yield from reader.sees(*ends)):
            self._add_arguments("{}")
        else:
            yield from reader.until(ends, self._add_arguments)

    def sees_call(self) -> Waits[bool]:
        """Whether the opener that comes next is followed by the start of a call, and is not merely mentioned."""
        reader, start = self._reader, self._reader.position
        yield from reader.take(self.form.opener)
        yield from reader.take("[")
        found = (yield from reader.sees("{", *words(self.form.parts[0])[:1])) or (yield from reader.is_cut_here())
        if not found:
            yield from reader.stream(SPACE, discard)
            found = (yield from reader.run(NAME)) in self._schemas or (yield from reader.is_cut_here())
        reader.rewind(start)
        return found

    def sees_bare_json(self) -> Waits[bool]:
        """Whether a JSON call without an opener may come next. Under a grammar, only one that it checks counts."""
        reader, start = self._reader, self._reader.position
        if not (self.form.bare and self.form.is_json and (yield from reader.take("{"))):
            return False
        found = True
        if self.enforced:
            yield from reader.take_markup('"type"\n:\n"function"\n,')
            found = (
                (yield from reader.take_markup('"name"\n:'))
                and bool((yield from reader.take(*(f'"{name}"' for name in self._schemas))))
                and (yield from reader.take_markup(","))
                and (yield from reader.sees(*(f'"{key}"' for key in ARGUMENT_KEYS)))
            ) or (self.tools.required and reader.cut)
        reader.rewind(start)
        return found

    def _named_call(self, opened: bool) -> Waits[bool]:
        """Parses a call whose name comes before its arguments, and returns whether it is one."""
        reader, form = self._reader, self.form
        before_name, before_arguments, after = form.parts
        if not (yield from reader.take_markup(before_name)):
            return False
        yield from reader.stream(SPACE, discard)
        name = yield from reader.run(NAME)
        name = _NAMED_ID.sub("", name) if form.named_ids else name
        if not name or not (opened or name in self._schemas):
            return False
        if (yield from reader.take(form.id_marker)):
            yield from reader.run(NAME)
        marked = bool(words(before_arguments)) and (yield from reader.take_markup(before_arguments))
        if (yield from reader.is_cut_here()):
            return False
        syntax, ends = form.arguments, (*words(after)[:1], *filter(None, [form.closer]))
        first = syntax.tags[0].before_key if syntax.tags else "(" if syntax.python else "{"
        has_arguments = yield from reader.sees(first)
        if not (has_arguments or marked):
            is_bare_name = name in self._schemas and (yield from reader.is_over())
            if not (is_bare_name or (yield from reader.sees(*ends))):
                return False
        self._start_call(name)
        if not has_arguments:
            self._add_arguments("{}")
        elif not (yield from self._arguments(name, ends)):
            # What is left of broken arguments is markup, and no content.
            yield from reader.skip_to((*ends, form.opener))
        for word in words(after):
            yield from reader.take(word)
        return True

    def _arguments(self, name: str, ends: tuple[str, ...]) -> Waits[bool]:
        reader, syntax, sink = self._reader, self.form.arguments, self._add_arguments
        if syntax.tags:
            return tagged_arguments(reader, sink, syntax.tags, ends, self._schemas.get(name) or ArgumentTypes({}))
        if syntax.quote or syntax.python:
            return literal(reader, sink, syntax.quote, keywords=syntax.python)
        return json_value(reader, sink)

    def _json_call(self, opened: bool) -> Waits[bool]:
        """Parses a JSON object, and returns whether it is a call. With no opener, it must look like nothing else."""
        reader, name, arguments, started = self._reader, "", "", False
        yield from reader.take("{")
        while (yield from reader.sees('"')):
            key = _string((yield from self._whole_value()))
            if not (yield from reader.take(":")) or not (opened or started or key in _CALL_KEYS):
                return started
            if key in ARGUMENT_KEYS and name and not started and (yield from reader.sees("{")):
                self._start_call(name)
                yield from json_value(reader, self._add_arguments)
                started = True
            else:
                value = yield from self._whole_value()
                if key == "name" and not started:
                    name = _string(value)
                    if not (opened or name in self._schemas):
                        return False
                    self._is_markup = True
                elif key in ARGUMENT_KEYS:
                    arguments = _string(value) if value.startswith('"') else "" if value == "null" else value
            yield from reader.take(",")
        closed = yield from reader.take("}")
        if name and not started and (closed or (opened and not (yield from reader.is_cut_here()))):
            self._start_call(name)
            self._add_arguments(arguments or "{}")
            return True
        return started

    def _whole_value(self) -> Waits[str]:
        pieces: list[str] = []
        yield from json_value(self._reader, pieces.append)
        return "".join(pieces)

    def _start_call(self, name: str) -> None:
        if self.form.named_ids:
            call_id = f"functions.{name}:{self.tools.earlier_calls + self.made}"
        else:
            prefix, chars = ("", SHORT_ID_CHARS) if self.form.short_ids else ("call_", 24)
            call_id = prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(chars))
        self._deltas.append((ToolCallDelta(self.made, "", call_id, name), []))
        self.made += 1

    def _add_arguments(self, text: str) -> None:
        if self._deltas:
            self._deltas[-1][1].append(text)
        elif text:
            self._deltas.append((ToolCallDelta(self.made - 1, ""), [text]))


def _string(text: str) -> str:
    """Decodes a JSON string. Anything else gives "", as does half of a surrogate pair, which could not be sent."""
    with contextlib.suppress(ValueError):
        if text.startswith('"'):
            return str(json.loads(text, strict=False)).encode().decode()
    return ""
