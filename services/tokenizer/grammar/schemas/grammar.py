r"""Writes a JSON schema as a Lark grammar that accepts every way of writing each value in JSON.

llguidance's own compiler knows one escaping of a key, of an enum's string and of a string with a pattern, and never
`\/`. A model that began another would be steered to a different value. So the common keywords are written here. A part
of a schema that uses any other goes to llguidance whole, through `%json`, which enforces it or says why it cannot.
"""

import itertools
import json
import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args

import msgspec

from octavo.protocol import limits
from octavo.services.tokenizer.grammar.schemas.characters import ANY, digits, json_char_pattern
from octavo.services.tokenizer.grammar.schemas.document import (
    Document,
    ForeignReferenceError,
    Schema,
    UnenforceableError,
    listed_values,
)
from octavo.services.tokenizer.grammar.schemas.lark import QUOTE, Lark, comma_list, repeat
from octavo.services.tokenizer.grammar.schemas.members import Member, in_any_order, in_order
from octavo.services.tokenizer.grammar.schemas.patterns import UnsupportedError, as_terminal

_Type = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

_WHITE_SPACE = rf" |\n[ \t]{{0,{limits.JSON_INDENT_CHARS}}}"
_OWN_OPTIONS = {"lenient", "whitespace_flexible"}
_STRING_KEYWORDS = {"minLength", "maxLength", "pattern"}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
# With more different characters than this, as in a long list of Chinese names, mixed escapes overload the lexer.
_MIXED_CHARACTERS = 256
# Beyond these, a double overflows or loses digits.
_EXPONENTS = range(-307, 308)


class Node(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """A schema that has only the keywords of single types, and of those only the ones that are written here."""

    type: _Type | list[_Type] = msgspec.field(default_factory=lambda: [*get_args(_Type)])
    properties: dict[str, Schema] = {}
    required: list[str] = []
    pattern_properties: dict[str, Schema] = {}
    additional_properties: Schema = True
    property_names: Schema = True
    min_properties: _Count = 0
    max_properties: _Count | None = None
    prefix_items: list[Schema] = []
    items: Schema = True
    min_items: _Count = 0
    max_items: _Count | None = None
    unique_items: bool = False
    min_length: _Count = 0
    max_length: _Count | None = None
    pattern: str | None = None
    format: str | None = None
    minimum: float | None = None
    maximum: float | None = None
    exclusive_minimum: float | None = None
    exclusive_maximum: float | None = None
    multiple_of: float | None = None


def schema_options(schema: dict[str, Any], lenient: bool) -> dict[str, Any]:
    """The options of llguidance's own compiler."""
    own = {"lenient": lenient, **schema.get("x-guidance", {})}
    spacing = {"whitespace_pattern": _WHITE_SPACE} if own.get("whitespace_flexible", True) else {}
    return {"json_allow_general_unicode_escapes": True, **spacing, **own}


def convert_schema(schema: dict[str, Any], lenient: bool, any_order: bool = False) -> dict[str, Any]:
    """One grammar, in the form that llguidance lists them. With `any_order`, keys need not be in the schema's order."""
    options = schema_options(schema, lenient)
    try:
        document = Document(schema, options)
    except ForeignReferenceError:
        return {"json_schema": schema | {"x-guidance": options}}
    if schema.get("x-guidance", {}).keys() <= _OWN_OPTIONS:
        return JsonWriter(document, any_order).convert(document.root)
    return {"json_schema": json.loads(document.standalone(document.root))}


def inline(converted: dict[str, Any]) -> str:
    """A grammar as the body of another's rule."""
    if "json_schema" in converted:
        return f"%json {json.dumps(converted['json_schema'])}"
    return f"%lark {{\n{converted['lark_grammar']}\n}}"


class JsonWriter:
    """Writes the grammar. Each method returns a rule's or a terminal's name, or None if no value fits the schema."""

    def __init__(self, document: Document, any_order: bool) -> None:
        self._document, self._any_order = document, any_order
        self._lark = Lark(mixes_escapes=document.distinct_characters <= _MIXED_CHARACTERS)
        self._values: dict[str, str | None] = {}
        # The rules that have been named, and are yet to be written. This is what lets a schema refer to itself.
        self._unwritten: list[tuple[str, Schema]] = []
        self._references: dict[str, str] = {}
        self._delegated: set[str] = set()

    def convert(self, schema: Schema) -> dict[str, Any]:
        """The grammar of a part of the document. llguidance may get all of it."""
        if self._value(schema) in self._delegated:
            return {"json_schema": json.loads(self._document.standalone(schema))}
        self._unwritten.append(("start", schema))
        return self._finish(self._document.allows_space)

    def _finish(self, ignores_space: bool) -> dict[str, Any]:
        while self._unwritten:
            name, schema = self._unwritten.pop()
            if (body := self._value(schema)) is None:
                raise UnenforceableError(self._document.fault(schema) or "Unsatisfiable schema: no value fits it")
            self._lark.lines.append(f"{name}: {body}")
        head = ['%llguidance {"ignore_once": true}', f"%ignore /{_WHITE_SPACE}/"] if ignores_space else []
        return {"lark_grammar": "\n".join([*head, *self._lark.lines])}

    def _later(self, key: str, schema: Schema) -> str:
        if key not in self._references:
            self._references[key] = f"d{len(self._references)}"
            self._unwritten.append((self._references[key], schema))
        return self._references[key]

    def _delegate(self, schema: Schema) -> str | None:
        if fault := self._document.fault(schema):
            if "Unsatisfiable" in fault:
                return None
            raise UnenforceableError(fault)
        self._delegated.add(name := self._lark.rule(f"%json {self._document.standalone(schema)}"))
        return name

    def _value(self, schema: Schema) -> str | None:
        if schema is True or schema == {}:
            return self._later("any", {"type": [kind for kind in get_args(_Type) if kind != "integer"]})
        if (key := json.dumps(schema)) not in self._values:
            self._values[key] = self._write_value(schema) if isinstance(schema, dict) else self._delegate(schema)
        return self._values[key]

    def _write_value(self, schema: dict[str, Any]) -> str | None:
        match [*schema.keys() - {"type"}], schema:
            case ["$ref"], {"$ref": name} if self._keep_type(schema, [{"$ref": name}]):
                target = self._document.definitions[name]
                return None if target is False else self._later(name, target)
            case (_, {"allOf": [_] as options}) | (_, {"anyOf": [*options]}) if self._keep_type(schema, options):
                return self._lark.either([self._value(option) for option in options])
            # llguidance takes a `oneOf` only if the options cannot overlap.
            case _, {"oneOf": [*options]} if self._keep_type(schema, options) and not self._document.fault(schema):
                return self._lark.either([self._value(option) for option in options])
            case ["enum"], {"enum": [*values]}:
                return self._enum(schema, values)
            case ["const"], {"const": value}:
                return self._enum(schema, [value])
            case _, {"type": "string", "allOf": _}:
                return self._string(schema)
        try:
            node = msgspec.convert(schema, Node)
        except msgspec.ValidationError:
            return self._delegate(schema)
        kinds = [node.type] if isinstance(node.type, str) else node.type
        return self._lark.either([self._of_type(schema | {"type": kind}, node) for kind in kinds])

    def _keep_type(self, schema: dict[str, Any], options: list[Schema]) -> bool:
        """Whether all that the schema adds to its options is a `type` that each of them has already."""
        if "type" not in schema:
            return len(schema) == 1
        resolved = map(self._document.resolve, options)
        return len(schema) == 2 and all(isinstance(one, dict) and one.get("type") == schema["type"] for one in resolved)

    def _of_type(self, schema: dict[str, Any], node: Node) -> str | None:
        match schema["type"]:
            case "object":
                return self._object(schema, node)
            case "array":
                return self._array(schema, node)
            case "string":
                keys = (*_STRING_KEYWORDS, "type", "format")
                return self._string({key: schema[key] for key in schema if key in keys})
            case "integer" | "number":
                return self._number({key: schema[key] for key in schema if key in (*_BOUNDS, "type", "multipleOf")})
        return self._lark.terminal('"null"' if schema["type"] == "null" else '"true" | "false"')

    def _enum(self, schema: dict[str, Any], values: list[Any]) -> str | None:
        kinds = schema.get("type", "string")
        takes_strings = kinds == "string" or (isinstance(kinds, list) and "string" in kinds)
        strings = [value for value in values if isinstance(value, str) and takes_strings]
        rest = {key: schema[key] for key in schema.keys() & {"type"}}
        rest["enum"] = [value for value in values if not isinstance(value, str)]
        return self._lark.either([self._strings(strings), self._delegate(rest) if rest["enum"] else None])

    def _strings(self, texts: list[str]) -> str | None:
        return self._lark.literals(texts)

    def _name(self, name: str) -> str:
        return self._lark.literals([name]) or ""

    def _string(self, schema: dict[str, Any]) -> str | None:
        parts = [{key: schema[key] for key in schema.keys() - {"type", "allOf"}}, *schema.get("allOf", ())]
        plain = all(isinstance(part, dict) and part.keys() <= _STRING_KEYWORDS for part in parts)
        if not plain or self._document.fault(schema):
            return self._delegate(schema)
        try:
            conditions = [as_terminal(part["pattern"], self._lark.character) for part in parts if "pattern" in part]
        except UnsupportedError:
            return self._delegate(schema)
        minimum = max(part.get("minLength", 0) for part in parts)
        maximum = min((part["maxLength"] for part in parts if "maxLength" in part), default=None)
        if minimum or maximum is not None or not conditions:
            any_char = self._lark.terminal(f"/{json_char_pattern(ANY, unescaped=())}/")
            conditions.append(repeat(any_char, minimum, maximum))
        return self._lark.terminal(f"{QUOTE} ({' & '.join(conditions)}) {QUOTE}")

    def _number(self, schema: dict[str, Any]) -> str | None:
        if len(schema) == 1:
            fraction = r"(\.[0-9]+)?([eE][+-]?[0-9]+)?" if schema["type"] == "number" else ""
            return self._lark.terminal(f"/-?(0|[1-9][0-9]*){fraction}/")
        plain = self._delegate(schema)
        bounds = [(holds, Decimal(str(schema[key]))) for key, holds in _BOUNDS.items() if key in schema]
        if schema["type"] == "integer" or "multipleOf" in schema or not plain:
            return plain
        patterns = _with_exponents(lambda number: all(holds(number, bound) for holds, bound in bounds))
        return self._lark.either([plain, *(self._lark.terminal(f"/{pattern}/") for pattern in patterns)])

    def _array(self, schema: dict[str, Any], node: Node) -> str | None:
        if node.unique_items:
            return self._set(schema, node)
        # Each item of the prefix, as far as the array can reach, and then the rule for all others.
        prefix = [*itertools.takewhile(bool, map(self._value, node.prefix_items[: node.max_items]))]
        other = self._value(node.items) if len(prefix) == len(node.prefix_items) else None
        maximum = node.max_items if other else len(prefix)
        if maximum is not None and maximum < node.min_items:
            return None
        if other and not prefix:
            return self._lark.rule(f'"[" {comma_list(other, node.min_items, maximum)} "]"')
        rest = '""'
        if other:
            more = None if maximum is None else maximum - len(prefix)
            rest = self._lark.rule(repeat(f'("," {other})', max(node.min_items - len(prefix), 0), more))
        for place, item in reversed([*enumerate(prefix)]):
            comma = '"," ' if place else ""
            rest = self._lark.rule(f"({comma}{item} {rest}){'' if place < node.min_items else '?'}")
        return self._lark.rule(f'"[" {rest} "]"')

    def _set(self, schema: dict[str, Any], node: Node) -> str | None:
        """Writes an array of unique items. The rule's parameter has a bit for each value that has been used."""
        items = self._document.resolve(node.items)
        if (values := listed_values(items)) is None or node.prefix_items:
            return self._delegate(schema)
        options = [*filter(None, (self._value(items | {"enum": [value]}) for value in values))]
        maximum = len(options) if node.max_items is None else min(node.max_items, len(options))
        if maximum < node.min_items:
            return None
        name = f"s{len(self._lark.lines)}"
        branches = [f'"]" %if bit_count_ge(_, {node.min_items})']
        for bit, option in enumerate(options):
            allowed = f"and(bit_clear({bit}), bit_count_lt(_, {maximum}))"
            branches.append(f'"," {option} {name}::set_bit({bit}) %if {allowed}')
        self._lark.lines.append(f"{name}::_ : {' | '.join(branches)}")
        firsts = [f"{option} {name}::{1 << bit:#x}" for bit, option in enumerate(options) if maximum]
        return self._lark.rule(f'"[" ({" | ".join(firsts + ([] if node.min_items else [json.dumps("]")]))})')

    def _object(self, schema: dict[str, Any], node: Node) -> str | None:
        unlisted = [name for name in node.required if name not in node.properties]
        named = node.properties | dict.fromkeys(unlisted, node.additional_properties)
        patterns = self._key_patterns(node, [*named])
        key = self._key(node.property_names, [*named])
        counts_named = named and (node.min_properties or node.max_properties is not None)
        # Only a terminal can be told apart from the other keys.
        if patterns is None or counts_named or (key and not key.isupper() and (named or patterns)):
            return self._delegate(schema)
        other = key and self._other_members(node, key, [*named], patterns)
        if not named:
            maximum = node.max_properties if other else 0
            if maximum is not None and maximum < node.min_properties:
                return None
            return self._lark.rule(f'"{{" {comma_list(other or "", node.min_properties, maximum)} "}}"')
        members, required = [], set(node.required)
        for name, inner in named.items():
            if (value := self._value(inner)) and self._may_name(node.property_names, name):
                members.append(Member(self._name(name), value, name in required))
            elif name in required:
                return None
        if self._any_order:
            listed = in_any_order(self._lark, members, other, colon='":"', comma='","')
            return self._lark.rule(f'"{{" {listed} "}}"')
        return in_order(self._lark, members, other)

    def _may_name(self, names: Schema, name: str) -> bool:
        return names is True or self._delegate({"allOf": [names, {"const": name}]}) is not None

    def _key_patterns(self, node: Node, named: list[str]) -> dict[str, Schema] | None:
        """`patternProperties` by their keys' terminals, or None if any key could fall under two schemas."""
        table = {}
        for pattern, inner in node.pattern_properties.items():
            key = {"type": "string", "pattern": pattern}
            if not (terminal := self._value(key) or "").isupper() or any(self._may_name(key, one) for one in named):
                return None
            table[terminal] = inner
        if len(table) > 1 and self._document.fault({"patternProperties": dict.fromkeys(node.pattern_properties, True)}):
            return None
        return table if len(table) == len(node.pattern_properties) else None

    def _other_members(self, node: Node, key: str, named: list[str], patterns: dict[str, Schema]) -> str | None:
        """A member whose key is none of the named ones, however it is escaped."""
        value = self._value(node.additional_properties)
        if not (value or patterns):
            return None
        if not (named or patterns):
            return self._lark.rule(f'{key} ":" {value}')
        # Otherwise `"\u0061"` would pass for another key than `"a"`.
        text = self._lark.terminal(f"{QUOTE} {self._lark.character(ANY)}* {QUOTE}")
        key = text if node.property_names is True else f"{key} & {text}"
        taken = " | ".join(filter(None, [self._lark.literals(named), *patterns]))
        members = [(f"{key} & {terminal}", self._value(inner)) for terminal, inner in patterns.items()]
        members.append((f"{key} & ~({taken})", value))
        lark = self._lark
        return lark.either([lark.rule(f'{lark.terminal(keys)} ":" {inner}') for keys, inner in members if inner])

    def _key(self, names: Schema, taken: list[str]) -> str | None:
        match names := self._document.resolve(names):
            case {"enum": [*values]}:
                free = [value for value in values if isinstance(value, str) and value not in taken]
                return self._value(names | {"enum": free})
            case {"const": value}:
                return self._value(names) if isinstance(value, str) and value not in taken else None
            case dict() if names.get("type", "string") == "string":
                return self._value(names | {"type": "string"})
        return self._value({"type": "string", **({} if names is True else {"allOf": [names]})})


def _with_exponents(in_range: Callable[[Decimal], bool]) -> list[str]:
    """Patterns for numbers in an interval that are written like `1e-05`. llguidance allows plain digits only.

    The digits before the `e` must be in range too. Otherwise a model that began `7.5` under a maximum of 5 could not
    be turned back, and would have to add an exponent that it never meant.
    """
    patterns = []
    for first in (*range(-9, 0), *range(1, 10)):
        last = first + Decimal("0.99999999999999999999").copy_sign(first)
        for fraction, ends in ((r"(\.0+)?", [Decimal(first)]), (r"\.[0-9]+", [Decimal(first), last])):
            if all(map(in_range, ends)):
                fitting = [power for power in _EXPONENTS if all(in_range(end.scaleb(power)) for end in ends)]
                up, down = _up_to(fitting[-1]), _up_to(-fitting[0])
                patterns.append(rf"{first}{fraction}[eE](\+?{up}|-{down})")
    return patterns


def _up_to(maximum: int) -> str:
    return "0*(" + "|".join(digits(((0, maximum),), width, 10) for width in (1, 2, 3)) + ")"
