"""Fits tools to a template that crashes on their schemas, or prints too little of them.

Only the prompt is affected. The parser and the grammar keep the schemas as they were given.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from octavo.protocol.errors import RequestError
from octavo.services.tokenizer.inputs.messages import join_texts
from octavo.services.tokenizer.inputs.reshaping.template import MARKER, ChatTemplate, RenderOptions, markers
from octavo.services.tokenizer.tools.definitions import Json

_QUESTION = [{"role": "user", "content": "Hi"}]
_DEFINITIONS = ("$defs", "definitions")
# Keywords that hold a schema or a list of them, and those that hold schemas by name.
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", *_DEFINITIONS)
_SIMPLE_TYPES = ("string", "integer", "number", "boolean", "array", "object")
# Definitions that refer to each other can grow exponentially when they are written in place.
_INLINED_GROWTH = 4
_INLINED_DEPTH = 16


def choose_forms(template: ChatTemplate, tools: list[Json]) -> list[int] | None:
    """For each tool, the place in `_FORMS` of the first form that the template shows. None if a tool has none."""

    def choose() -> list[int]:
        if _shows(template, tools, whole=True):
            return [0] * len(tools)
        return [template.remember(("tool", tool), partial(_first_form, template, tool)) for tool in tools]

    forms = template.remember(("tools", tools), choose)
    return None if len(_FORMS) in forms else forms


def in_forms(tools: list[Json], forms: list[int]) -> list[Json]:
    return [tool | {"function": _FORMS[form](tool["function"])} for tool, form in zip(tools, forms, strict=True)]


def _first_form(template: ChatTemplate, tool: Json) -> int:
    fitting = (form for form in range(len(_FORMS)) if _shows(template, in_forms([tool], [form]), whole=form < 2))
    return next(fitting, len(_FORMS))


def _shows(template: ChatTemplate, tools: list[Json], whole: bool) -> bool:
    """Whether the tools' names and descriptions reach the prompt and, if `whole`, what `_mark_schema` marks."""
    marker = markers()
    marked = [tool | {"function": _mark_function(tool["function"], marker, whole)} for tool in tools]
    try:
        text, with_markers = (
            template.render(_QUESTION, one, template.always, RenderOptions()) for one in (tools, marked)
        )
    except RequestError:
        return False
    # A marker also hides a name that the template skips, as Gemma 4's skips a parameter that is called "type".
    skips_names = len(MARKER.sub("", with_markers)) > len(text)
    return not skips_names and set(MARKER.findall(with_markers)).issuperset(MARKER.findall(str(marked)))


def _mark_function(function: Json, marker: Callable[[], str], whole: bool) -> Json:
    marked: Json = _mark_description(function, marker) | {"name": function["name"] + marker()}
    if whole and (schema := function.get("parameters")):
        marked["parameters"] = schema = _mark_schema(schema, marker)
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {name: _mark_description(one, marker) for name, one in properties.items()}
    return marked


def _mark_description(holder: Any, marker: Callable[[], str]) -> Any:
    if isinstance(holder, dict) and isinstance(text := holder.get("description"), str) and text.strip():
        return holder | {"description": text.replace(text.strip(), marker() + text.strip())}
    return holder


def _mark_schema(schema: Json, marker: Callable[[], str]) -> Json:
    """Marks what a caller cannot do without: the names of properties, and the strings of an `enum`."""
    marked = _map_subschemas(schema, lambda one: _mark_schema(one, marker))
    if isinstance(properties := marked.get("properties"), dict):
        names = {name: name + marker() for name in properties}
        marked["properties"] = {names[name]: one for name, one in properties.items()}
        if isinstance(required := marked.get("required"), list):
            marked["required"] = [names.get(name, name) if isinstance(name, str) else name for name in required]
    if isinstance(values := marked.get("enum"), list):
        marked["enum"] = [value + marker() if isinstance(value, str) and value else value for value in values]
    return marked


def _map_subschemas(schema: Json, change: Callable[[Json], Json]) -> Json:
    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(visit, value))
        return change(value) if isinstance(value, dict) else value

    changed = dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMAS:
            changed[key] = visit(value)
        elif key in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            changed[key] = {name: visit(one) for name, one in value.items()}
    return changed


def _inline_references(root: Json) -> Json:
    """Writes each definition where it is used. A schema that is recursive, or would grow too large, is left alone."""
    groups = {key: group for key in _DEFINITIONS if isinstance(group := root.get(key), dict)}
    definitions = {f"#/{key}/{name}": one for key, group in groups.items() for name, one in group.items()}
    sizes = {reference: len(str(one)) for reference, one in definitions.items()}
    room = _INLINED_GROWTH * len(str(root))

    def inline(schema: Json, within: tuple[str, ...]) -> Json:
        nonlocal room
        if not isinstance(reference := schema.get("$ref"), str):
            return _map_subschemas(schema, lambda one: inline(one, within))
        room -= sizes.get(reference, 0)
        if (
            reference in within
            or room < 0
            or len(within) == _INLINED_DEPTH
            or not isinstance(definitions.get(reference), dict)
        ):
            raise LookupError(reference)
        beside = {key: value for key, value in schema.items() if key != "$ref"}
        return inline(definitions[reference] | beside, (*within, reference))

    try:
        return inline({key: value for key, value in root.items() if key not in groups}, ())
    except LookupError:
        return root


def _complete_schema(schema: Json) -> Json:
    """Adds what templates take for granted, with values that change no meaning."""
    schema = _map_subschemas(schema, _complete_schema)
    if isinstance(properties := schema.get("properties"), dict):
        described = {name: {"description": ""} | one for name, one in properties.items() if isinstance(one, dict)}
        schema["properties"] = properties | described
    return schema


def _completed(function: Json) -> Json:
    schema = {"type": "object", "properties": {}, "required": []} | _inline_references(function.get("parameters") or {})
    return function | {"description": function.get("description") or "", "parameters": _complete_schema(schema)}


def _described(function: Json) -> Json:
    """Adds the whole schema to the description, which every template prints."""
    schema = json.dumps(function.get("parameters") or {}, ensure_ascii=False)
    description = join_texts(function.get("description") or "", f"The parameters' JSON schema: {schema}")
    return _completed(function) | {"description": description}


def _flattened(function: Json) -> Json:
    """Keeps only a simple type and a description for each parameter."""
    function = _described(function)
    properties, required = (function["parameters"][key] for key in ("properties", "required"))
    flat = {name: _simple(one) for name, one in properties.items()} if isinstance(properties, dict) else {}
    required = [name for name in required if isinstance(name, str) and name in flat] if type(required) is list else []
    return function | {"parameters": {"type": "object", "properties": flat, "required": required}}


def _simple(schema: Any) -> Json:
    schema = schema if isinstance(schema, dict) else {}
    branches = [one for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for one in schema[key]]
    named = (one.get("type") for one in (schema, *branches) if isinstance(one, dict))
    types = (name for one in named for name in (one if isinstance(one, list) else [one]) if name in _SIMPLE_TYPES)
    return {"type": next(types, "string"), "description": str(schema.get("description") or "")}


def _bare(function: Json) -> Json:
    return _described(function) | {"parameters": {"type": "object", "properties": {}, "required": []}}


# The forms of a function, mildest first. From the third on, the description holds the whole schema.
_FORMS: list[Callable[[Json], Json]] = [dict, _completed, _described, _flattened, _bare]
