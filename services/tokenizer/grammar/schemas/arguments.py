"""Writes a tool's schema as a grammar of its arguments, in its format's syntax.

Arguments may come in any order. A model that is held to the schema's would lose each optional one that it had passed.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from octavo.services.tokenizer.grammar.schemas.document import (
    Document,
    ForeignReferenceError,
    Schema,
    UnenforceableError,
)
from octavo.services.tokenizer.grammar.schemas.grammar import JsonWriter, Node, convert_schema, inline, schema_options
from octavo.services.tokenizer.grammar.schemas.lark import any_of, markup, without
from octavo.services.tokenizer.grammar.schemas.members import Member, in_any_order
from octavo.services.tokenizer.grammar.schemas.texts import ANY_TEXT, Texts
from octavo.services.tokenizer.tools.literals import SCALARS
from octavo.services.tokenizer.tools.schema_types import COMBINERS, TYPES, ArgumentTypes, own_types
from octavo.services.tokenizer.tools.syntax import BARE_KEY, JSON, TAG_KEY, ArgumentSyntax, Tag
from octavo.services.tokenizer.tools.tags import CONTAINERS

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
# A key without quotes has no white space at either end, since the parser would strip it.
_BARE_KEY = rf"(/{BARE_KEY}+/ & /(?s:\S(.*\S)?)/)"


def convert_arguments(schema: dict[str, Any], lenient: bool, syntax: ArgumentSyntax) -> dict[str, Any]:
    if syntax == JSON:
        return convert_schema(schema, lenient, any_order=True)
    try:
        document = Document(schema, schema_options(schema, lenient))
    except ForeignReferenceError as error:
        raise UnenforceableError(f"this model's calls need each $ref to be a local pointer, unlike {error}") from None
    if syntax.quote:
        return _LiteralWriter(document, syntax.quote).convert(document.root)
    return _ArgumentWriter(document, syntax, ArgumentTypes(schema)).convert_arguments()


class _LiteralWriter(JsonWriter):
    """Writes values as JSON, and also as Python does, or with `raw_quote` as Gemma does. The parser reads all three."""

    def __init__(self, document: Document, raw_quote: str = "") -> None:
        super().__init__(document, any_order=True)
        self._raw_quote = raw_quote
        self._texts = Texts(self._lark, is_raw=bool(raw_quote))

    def _quoted(self, text: str | None) -> str | None:
        if text is None:
            return None
        quote = json.dumps(self._raw_quote or "'")
        return self._lark.terminal(f"{quote} ({text}{without(self._raw_quote) if self._raw_quote else ''}) {quote}")

    def _either_quote(self, own: str | None, as_json: str | None) -> str | None:
        # JSON's quotes would only lead a model astray that was never trained on them.
        return own if own and as_json and self._raw_quote else as_json and self._lark.either([own, as_json])

    def _string(self, schema: dict[str, Any]) -> str | None:
        return self._either_quote(self._quoted(self._texts.of_schema(schema)), super()._string(schema))

    def _strings(self, texts: list[str]) -> str | None:
        return self._either_quote(self._quoted(self._texts.one_of(texts)), super()._strings(texts))

    def _name(self, name: str) -> str:
        is_bare = self._raw_quote and _is_bare(name)
        return self._lark.terminal(any_of([name])) if is_bare else self._strings([name]) or ""

    def _of_type(self, schema: dict[str, Any], node: Node) -> str | None:
        if schema["type"] in ("null", "boolean"):
            return self._lark.terminal(f"/{SCALARS[schema['type']]}/")
        return super()._of_type(schema, node)

    def _other_members(self, node: Node, key: str, named: list[str], patterns: dict[str, Schema]) -> str | None:
        members = super()._other_members(node, key, named, patterns)
        if not (members and self._raw_quote and node.property_names is True and not patterns):
            return members
        bare = self._lark.terminal(_BARE_KEY + _none_of(named))
        return self._lark.either([members, self._lark.rule(f'{bare} ":" {self._value(node.additional_properties)}')])


class _ArgumentWriter(_LiteralWriter):
    """Writes arguments that are no object: tags, or Python's keyword arguments."""

    def __init__(self, document: Document, syntax: ArgumentSyntax, types: ArgumentTypes) -> None:
        super().__init__(document)
        self._tags, self._types = syntax.tags, types
        self._raw_texts = Texts(self._lark, is_raw=True)

    def convert_arguments(self) -> dict[str, Any]:
        objects = (one for one in self._alternatives(self._document.root) if one["type"] == "object")
        if not (rule := self._lark.either([self._arguments(one) for one in objects])):
            raise UnenforceableError("Unsatisfiable schema: no arguments fit it")
        self._lark.lines.append(f"start: {rule}" if self._tags else f'start: "(" {rule} ")"')
        # White space in a tag is part of its value.
        return self._finish(ignores_space=not self._tags)

    def _alternatives(self, schema: Schema, shared: Schema = True) -> Iterator[dict[str, Any]]:
        """The schema as options that each have one type and combine no others. `shared` holds for each as well."""
        if (schema := self._merge(shared, self._document.resolve(schema))) is False:
            return
        if (key := next((key for key in ("$ref", *COMBINERS) if key in schema), None)) is None:
            yield from (schema | {"type": kind} for kind in sorted(own_types(schema) or TYPES - {"integer"}))
            return
        rest = {name: value for name, value in schema.items() if name != key}
        if key == "oneOf" and not self._document.lenient and (fault := self._document.fault({key: schema[key]})):
            raise UnenforceableError(fault)
        if key == "allOf":
            for one in schema[key][1:]:
                rest = self._merge(rest, self._document.resolve(one))
        for option in [{key: schema[key]}] if key == "$ref" else schema[key][: 1 if key == "allOf" else None]:
            yield from self._alternatives(option, rest)

    def _merge(self, first: Schema, second: Schema) -> Any:
        """One schema for what both allow, or False if their types differ."""
        if first is False or second is False:
            return False
        merged = {} if first is True else dict(first)
        for key, value in {} if second is True else second.items():
            if key == "type" and key in merged:
                both = [own_types({key: one}) for one in (merged[key], value)]
                first_types, second_types = (one | {"integer"} if "number" in one else one for one in both)
                if not (value := sorted(first_types & second_types)):
                    return False
            elif key in ("required", "allOf"):
                value = [*merged.get(key, ()), *value]
            elif key == "properties":
                own = merged.get(key, {})
                value = own | {name: {"allOf": [own[name], one]} if name in own else one for name, one in value.items()}
            elif merged.get(key, value) != value:
                self._refuse(f"{key} in two schemas that are combined")
            merged[key] = value
        return merged

    def _refuse(self, what: str) -> None:
        if not self._document.lenient:
            raise UnenforceableError(f"{what} is not supported in this model's format of calls")

    def _arguments(self, schema: dict[str, Any]) -> str | None:
        for keyword in sorted(schema.keys() - _OBJECT_KEYWORDS):
            self._refuse(f"{keyword} on the arguments as a whole")
        required, additional = set(schema.get("required", ())), schema.get("additionalProperties", True)
        additional = True if "patternProperties" in schema else additional
        named = dict.fromkeys(schema.get("required", ()), additional) | schema.get("properties", {})
        members = []
        for name, inner in named.items():
            if not (_is_tag_key(name) if self._tags else _is_bare(name)):
                raise UnenforceableError(f"this model's format of calls cannot hold the key {name[:100]!r}")
            if member := self._member(any_of([name]), inner, self._types.of(name)):
                members.append(Member(*member, name in required))
            elif name in required:
                return None
        key = f"(/{TAG_KEY}+/{_none_of([*named])})" if self._tags else f"({_BARE_KEY}{_none_of([*named])})"
        other = self._member(key, additional, self._types.of(None))
        colon, comma = ("", "") if self._tags else ('"="', '","')
        rule = self._lark.rule(f" {colon} ".join(other)) if other else None
        return in_any_order(self._lark, members, rule, colon, comma)

    def _member(self, key: str, schema: Schema, types: frozenset[str]) -> tuple[str, str] | None:
        """One argument's key, and what follows that. `types` are those that the parser tells apart."""
        if self._tags:
            before = markup(f"\n{self._tags[0].before_key}")
            head, value = self._lark.terminal(f"{before} {key}"), self._tagged(schema, types)
        else:
            head, value = self._lark.terminal(key), None if schema is False else self._value(schema)
        return (head, value) if value else None

    def _tagged(self, schema: Schema, types: frozenset[str]) -> str | None:
        """The rest of the opening tag, a value, and the closing tag."""
        lark = self._lark
        options, string_tag, json_tag = [*self._alternatives(schema)], self._tags[0], self._tags[-1]
        if string_tag is not json_tag:
            types = frozenset()
        elif self._document.resolve(schema) in (True, {}):  # whatever the parser makes of the text is valid
            options, types = [{"type": "string"}], frozenset()
        # A string may not look like a value of another type, as which the parser would read it.
        unlike = {kind: f" & ~/{pattern}/" for kind, pattern in SCALARS.items() if kind in types}
        unlike |= {kind: rf" & /([^\{opener}](?s:.*))?/" for kind, opener in CONTAINERS.items() if kind in types}
        values, closer = [], json_tag.padding + json_tag.closer
        for option in options:
            if (kind := option["type"]) == "string" or not (value := self._json(option, "string" in types)):
                continue
            # The lexer never goes back. So a value must end with its tag, or no string may go on from where it ends.
            if value.isupper():
                values.append((json_tag, lark.terminal(f"{value} {json.dumps(closer)}")))
            else:
                values.append((json_tag, f"{value} {json.dumps(closer)}"))
                if kind in unlike and kind in SCALARS:
                    unlike[kind] = rf" & ~/({SCALARS[kind]})([<\n](?s:.*))?/"
        texts = (self._text(one, string_tag, "".join(unlike.values())) for one in options if one["type"] == "string")
        values += [(string_tag, text) for text in texts if text]
        return lark.either([lark.rule(f"{self._after_key(tag)} {value}") for tag, value in values])

    def _after_key(self, tag: Tag) -> str:
        return self._lark.terminal(f"{markup(tag.after_key)} {json.dumps(tag.padding)}")

    def _json(self, schema: dict[str, Any], may_be_string: bool) -> str | None:
        """A value that is no string. An object or an array is a grammar of its own, which ignores white space."""
        if not (value := self._value(schema)) or schema["type"] not in CONTAINERS:
            return value
        # Where the parser must tell it from a string, it takes only JSON for an object or an array.
        writer = JsonWriter(self._document, any_order=True) if may_be_string else _LiteralWriter(self._document)
        return self._lark.rule(inline(writer.convert(schema)))

    def _text(self, schema: dict[str, Any], tag: Tag, conditions: str) -> str | None:
        """A string that meets the further conditions, and its closing tag."""
        if (listed := schema.get("enum", [schema["const"]] if "const" in schema else None)) is not None:
            texts = [value for value in listed if isinstance(value, str)]
            if schema.keys() - {"type", "enum", "const"}:
                texts = [one for one in texts if not self._document.fault({"allOf": [schema, {"const": one}]})]
            text = self._raw_texts.one_of(texts)
        elif (text := self._raw_texts.of_schema(schema)) is None:
            self._refuse(f"the string {json.dumps(schema)[:200]}")
            text = ANY_TEXT
        if text is None:
            return None
        padding = json.dumps(tag.padding) + ("?" if text == ANY_TEXT and not conditions else "")
        return self._lark.terminal(f"({text}{without(tag.closer)}{conditions}) {padding} {json.dumps(tag.closer)}")


def _is_bare(name: str) -> bool:
    return name == name.strip() and re.fullmatch(f"{BARE_KEY}+", name) is not None


def _is_tag_key(name: str) -> bool:
    return re.fullmatch(f"{TAG_KEY}*", name) is not None


def _none_of(names: list[str]) -> str:
    return f" & ~{any_of(names)}" if names else ""
