"""Writes tool calls in a format, for a chat template that cannot."""

import json
from typing import Any, NamedTuple

from octavo.services.tokenizer.tools.formats import HERMES
from octavo.services.tokenizer.tools.syntax import ArgumentSyntax, ToolCallFormat


class Call(NamedTuple):
    name: str
    # An object, or text that holds none.
    arguments: dict[str, Any] | str
    # The same as JSON, as the model wrote it.
    text: str
    id: str = ""


def write_calls(calls: list[Call], form: ToolCallFormat) -> str:
    """The calls as one message's text. Those of a format that has them only in headers are written as Hermes has."""
    form = form if form.opener else HERMES
    before_name, before_arguments, after = form.parts
    written = []
    for place, call in enumerate(calls):
        name = json.dumps(call.name, ensure_ascii=False)[1:-1]
        name = (call.id or f"functions.{name}:{place}") if form.named_ids else name
        written.append(before_name + name + before_arguments + _arguments(call, form.arguments) + after)
    opener = "" if form.bare and form.is_json else form.opener
    return opener + form.before + form.separator.join(written) + form.after + form.closer


def _arguments(call: Call, syntax: ArgumentSyntax) -> str:
    if isinstance(call.arguments, str) or not (syntax.tag or syntax.quote or syntax.python):
        return call.text
    if syntax.quote:
        return _with_raw_strings(call.arguments, syntax.quote)
    if syntax.python:
        return f"({', '.join(f'{key}={_as_json(value)}' for key, value in call.arguments.items())})"
    written = []
    for key, value in call.arguments.items():
        markup, text = (syntax.tag, value) if isinstance(value, str) else (syntax.json_tag, _as_json(value))
        before, _, after = (markup or syntax.tag).partition("VALUE")
        written.append(before.replace("KEY", key) + text + after)
    return "".join(written)


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_raw_strings(value: object, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_with_raw_strings(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_with_raw_strings(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _as_json(value)
