"""Normalises a schema: references point into one table, and keywords become their enforceable equivalents."""

import contextlib
import json
from functools import cached_property
from typing import Any

from llguidance import LLMatcher

from octavo.protocol import limits
from octavo.services.tokenizer.grammar.schemas.patterns import UnsupportedError, as_rust
from octavo.services.tokenizer.tools.schema_types import follow_pointer

Schema = Any

# The keywords that constrain a value, in any draft of JSON Schema.
KEYWORDS = frozenset(
    """type enum const $ref $dynamicRef $recursiveRef allOf anyOf oneOf not if then else
    properties required additionalProperties patternProperties propertyNames minProperties maxProperties
    dependencies dependentRequired dependentSchemas unevaluatedProperties
    items prefixItems additionalItems minItems maxItems uniqueItems contains minContains maxContains unevaluatedItems
    minLength maxLength pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf""".split()  # noqa: SIM905
)
_HOLD_ONE = ("items", "additionalItems", "additionalProperties", "propertyNames")
_HOLD_LIST = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_HOLD_TABLE = ("properties", "patternProperties")
_REFERENCE = "#/$defs/"

_HEX = "[0-9a-fA-F]"
_ENFORCED_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri")
# These formats say what a string is for, and allow any value.
_FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
_FORMAT_PATTERNS = {
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$" for n in range(1, 9)},
    **{
        name: f"^({char}{{4}})*({char}{{2}}==|{char}{{3}}=)?$"
        for name, char in (("base64", "[A-Za-z0-9+/]"), ("base64url", "[A-Za-z0-9_-]"))
    },
}


class UnenforceableError(Exception):
    """No grammar can enforce the schema. The message says why."""


class ForeignReferenceError(Exception):
    """A reference is more than a JSON pointer into the schema, so llguidance must resolve it."""


class Document:
    """A normalised schema. `options` are llguidance's; with `lenient`, unenforceable keywords are ignored."""

    def __init__(self, schema: dict[str, Any], options: dict[str, Any]) -> None:
        self._given, self._options, self.lenient = schema, options, options["lenient"]
        self._pointers: list[str] = []
        self._faults: dict[str, str] = {}
        self.root = self._simplify(schema)
        # The list grows as its targets' own references are met.
        self.definitions = {
            f"{_REFERENCE}{place}": self._simplify(self._look_up(pointer))
            for place, pointer in enumerate(self._pointers)
        }

    @cached_property
    def distinct_characters(self) -> int:
        return len(set(json.dumps([self.root, self.definitions], ensure_ascii=False)))

    @property
    def allows_space(self) -> bool:
        return "whitespace_pattern" in self._options

    def resolve(self, schema: Schema) -> Schema:
        """Follows a schema that is nothing but a reference."""
        for _ in self.definitions:
            if not (isinstance(schema, dict) and schema.keys() == {"$ref"}):
                break
            schema = self.definitions[schema["$ref"]]
        return schema

    def standalone(self, schema: Schema) -> str:
        """A part of the document, with the definitions that it needs, as llguidance takes it."""
        needed: dict[str, Schema] = {}
        unread = [schema]
        while unread:
            if isinstance(value := unread.pop(), dict):
                if isinstance(name := value.get("$ref"), str) and name in self.definitions and name not in needed:
                    needed[name] = self.definitions[name]
                    unread.append(needed[name])
                unread += value.values()
            elif isinstance(value, list):
                unread += value
        table = {name.removeprefix(_REFERENCE): target for name, target in needed.items()}
        draft = {key: self._given[key] for key in ("$schema",) if key in self._given}
        return json.dumps({**draft, "allOf": [schema], "$defs": table, "x-guidance": self._options})

    def fault(self, schema: Schema) -> str:
        """Why llguidance cannot enforce it, if it cannot."""
        if (text := self.standalone(schema)) not in self._faults:
            self._faults[text] = LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {text}}}]}}')
        return self._faults[text]

    def _look_up(self, pointer: str) -> Schema:
        try:
            return follow_pointer(self._given, pointer)
        except (LookupError, TypeError, ValueError):
            raise ForeignReferenceError(pointer) from None

    def _simplify(self, given: Schema) -> Schema:
        """Normalises one subschema. Whatever is malformed is kept, so that llguidance refuses it."""
        if not isinstance(given, dict):
            return given
        # An id gives the references under it a new base.
        base = given.get("$id", given.get("id"))
        if given is not self._given and isinstance(base, str) and base[:1] != "#" and '"$ref"' in json.dumps(given):
            raise ForeignReferenceError(base)
        if given.get("not") in ({}, True):
            return False
        schema = {key: self._simplify_inside(key, value) for key, value in given.items() if key in KEYWORDS}
        if "$ref" in schema:
            if not (isinstance(pointer := schema["$ref"], str) and (pointer == "#" or pointer.startswith("#/"))):
                raise ForeignReferenceError(pointer)
            if pointer not in self._pointers:
                self._pointers.append(pointer)
            schema["$ref"] = f"{_REFERENCE}{self._pointers.index(pointer)}"
        if isinstance(schema.get("items"), list):  # a tuple, before the draft of 2020
            schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", True)
        if schema.get("propertyNames") in (True, {}, {"type": "string"}):
            del schema["propertyNames"]
        _check_width(schema)
        self._simplify_uniqueness(schema, given)
        self._simplify_patterns(schema)
        self._simplify_format(schema)
        if self.lenient:
            self._loosen_string(schema)
        return schema

    def _simplify_inside(self, key: str, value: Any) -> Any:
        if key in _HOLD_LIST and isinstance(value, list):
            return [self._simplify(one) for one in value]
        if key in _HOLD_TABLE and isinstance(value, dict):
            return {name: self._simplify(one) for name, one in value.items()}
        return self._simplify(value) if key in _HOLD_ONE else value

    def _simplify_uniqueness(self, schema: dict[str, Any], given: dict[str, Any]) -> None:
        """Keeps `uniqueItems` only for a short enum, or where `minItems` makes it matter. Other items may repeat."""
        if schema.get("uniqueItems") is True:
            items = given.get("items")
            if isinstance(items, dict) and isinstance(items.get("$ref"), str):
                items = self._look_up(items["$ref"])
            if listed_values(items) is not None or schema.get("minItems", 0) not in (0, 1):
                return
        schema.pop("uniqueItems", None)

    def _simplify_patterns(self, schema: dict[str, Any]) -> None:
        if isinstance(schema.get("pattern"), str):
            if (pattern := self._enforceable(schema["pattern"])) is None:
                del schema["pattern"]
            else:
                schema["pattern"] = pattern
        if isinstance(table := schema.get("patternProperties"), dict):
            schema["patternProperties"] = {self._enforceable(pattern): one for pattern, one in table.items()}
            if None in schema["patternProperties"]:  # without the pattern, there is no telling which keys are others
                del schema["patternProperties"][None]
                schema.pop("additionalProperties", None)

    def _enforceable(self, pattern: str) -> str | None:
        """The pattern in a syntax that llguidance reads, or None if it is to be ignored."""
        if not self.fault({"type": "string", "pattern": pattern}):
            return pattern
        with contextlib.suppress(UnsupportedError):
            if not self.fault({"type": "string", "pattern": (translated := as_rust(pattern))}):
                return translated
        return None if self.lenient else pattern

    def _simplify_format(self, schema: dict[str, Any]) -> None:
        if not isinstance(name := schema.get("format"), str) or name in _ENFORCED_FORMATS:
            return
        if name in _FORMAT_PATTERNS and "pattern" in schema:
            schema["allOf"] = [*schema.get("allOf", ()), {"pattern": _FORMAT_PATTERNS[name]}]
        elif name in _FORMAT_PATTERNS:
            schema["pattern"] = _FORMAT_PATTERNS[name]
        # zod names a format of its own, such as `cuid2`, beside the patterns that define it.
        elif not (name in _FREE_FORMATS or self.lenient or schema.keys() & {"pattern", "allOf"}):
            return
        del schema["format"]

    def _loosen_string(self, schema: dict[str, Any]) -> None:
        """Drops a format or a pattern that is too complex in combination with the other, or with a length."""
        for key in ("format", "pattern"):
            text = {name: schema[name] for name in ("pattern", "format", "minLength", "maxLength") if name in schema}
            if key in text and len(text) > 1 and self.fault({"type": "string", **text}):
                del schema[key]


def _check_width(schema: dict[str, Any]) -> None:
    match schema.get("properties"), schema.get("required", []):
        case dict(properties), list(required):
            if (count := len(properties) - len(required)) > limits.OPTIONAL_PROPERTIES:
                reason = f"an object has {count} optional properties, and the limit is {limits.OPTIONAL_PROPERTIES}"
                raise UnenforceableError(reason)


def listed_values(schema: Schema) -> list[Any] | None:
    """The distinct values of an `enum`, if they are few enough for a grammar to tell which have been used."""
    if not (isinstance(schema, dict) and isinstance(values := schema.get("enum"), list)):
        return None
    if len(values) > limits.UNIQUE_ITEM_VALUES:
        return None
    # To Python, True equals 1.
    kinds = [(isinstance(value, bool), value) for value in values]
    return [value for place, value in enumerate(values) if kinds[place] not in kinds[:place]]
