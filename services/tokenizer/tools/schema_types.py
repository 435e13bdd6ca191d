"""Finds the types that a tool's arguments may have. The schema is unchecked, and may be malformed or circular."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"string", "null", "boolean", "integer", "number", "object", "array"})
COMBINERS = ("anyOf", "oneOf", "allOf")

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class ArgumentTypes:
    """The types of one tool's arguments. Where the schema does not say, an argument may have any."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._root = parameters
        self._found: dict[str | None, frozenset[str]] = {}

    def of(self, key: str | None) -> frozenset[str]:
        name = key if key in self._schemas else None
        if name not in self._found:
            self._found[name] = frozenset().union(*map(own_types, self._subschemas(self._schemas[name]))) or TYPES
        return self._found[name]

    @cached_property
    def _schemas(self) -> dict[str | None, list[Any]]:
        """The schemas of each named argument, and under None those of all others."""
        schemas: dict[str | None, list[Any]] = {None: []}
        for one in self._subschemas([self._root]):
            schemas[None].append(one.get("additionalProperties"))
            table = one.get("properties")
            for key, schema in table.items() if isinstance(table, dict) else ():
                schemas.setdefault(key, []).append(schema)
        return schemas

    def _subschemas(self, schemas: list[Any]) -> Iterator[dict[str, Any]]:
        """The schemas, and all that they combine or refer to."""
        unread, seen = [*schemas], set()
        while unread:
            if not isinstance(one := unread.pop(), dict) or id(one) in seen:
                continue
            seen.add(id(one))
            yield one
            unread += [option for key in COMBINERS if isinstance(one.get(key), list) for option in one[key]]
            if isinstance(pointer := one.get("$ref"), str):
                with contextlib.suppress(LookupError, TypeError, ValueError):
                    unread.append(follow_pointer(self._root, pointer))


def own_types(schema: dict[str, Any]) -> frozenset[str]:
    """The types that a schema's `type`, `enum` or `const` allows. It is empty if the schema has none of them."""
    match schema:
        case {"type": str(kind)}:
            return TYPES & {kind}
        case {"type": list(kinds)}:
            return TYPES & {*map(str, kinds)}
        case {"enum": list(values)}:
            return frozenset(_TYPE_NAMES.get(type(value), "null") for value in values)
        case {"const": value}:
            return own_types({"enum": [value]})
    return frozenset()


def follow_pointer(root: Any, pointer: str) -> Any:
    """The part of a schema that a local `$ref` names."""
    for step in unquote(pointer).split("/")[1:]:
        root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    return root
