"""Describes one grammar for a request's whole answer, from its schema, regex, choices, grammar or tools."""

import contextlib
import json
from typing import Any, Literal

import msgspec

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.requests import Options
from octavo.services.tokenizer.grammar.frame import Frame
from octavo.services.tokenizer.params.defaults import ModelDefaults
from octavo.services.tokenizer.params.shared_options import cached_on_options
from octavo.services.tokenizer.tools.definitions import Function
from octavo.services.tokenizer.tools.parser import OutputFormat
from octavo.services.tokenizer.tools.syntax import ArgumentSyntax

Kind = Literal["json_schema", "regex", "choice", "grammar"]

_KINDS: tuple[Kind, ...] = ("json_schema", "regex", "choice", "grammar")
# Forcing would pick one way of cutting known text into tokens, for which a worker would need the whole tokenizer.
PREAMBLE = '%llguidance {"no_forcing": true}'
_COMPOSING = ("allOf", "anyOf", "oneOf", "$ref")


class Part(msgspec.Struct):
    """A schema or grammar that the user wrote. The outer grammar refers to these as `@part0` and so on."""

    field: str
    kind: Kind
    text: str
    # Whether to ignore the keywords that cannot be enforced.
    lenient: bool = False
    # For a tool's parameters: how its arguments are written.
    arguments: ArgumentSyntax | None = None


class GrammarSpec(msgspec.Struct):
    # The option to name in an error about the whole grammar.
    field: str
    frame: str
    parts: list[Part]


@cached_on_options
def content_part(options: Options) -> Part | None:
    kinds = [kind for kind in _KINDS if getattr(options, kind) is not None]
    if not kinds:
        return None
    if kinds[1:]:
        raise RequestError(f"cannot be combined with {kinds[0]}", kinds[1])
    if options.choice == []:
        raise RequestError("must hold at least one string", "choice")
    text = json.dumps(options.choice, ensure_ascii=False) if options.choice else getattr(options, kinds[0])
    if len(text) > limits.GRAMMAR_CHARS:
        raise RequestError(f"has {len(text)} characters, and the limit is {limits.GRAMMAR_CHARS}", kinds[0])
    return Part(kinds[0], kinds[0], text)


def build_grammar_spec(options: Options, form: OutputFormat, may_lead_with_space: bool) -> GrammarSpec | None:
    """Returns None if the answer is unconstrained. A leading space suits tokenizers that drop the first one."""
    content, (reasoning, calls) = content_part(options), form
    if content and calls and calls.required:
        raise RequestError("would have no effect, since tool_choice leaves only calls", content.field)
    if not (field := content.field if content else calls and calls.enforced_by):
        return None
    parts = [content] if content else []
    if calls:
        for place, function in calls.functions.items():
            own = f"tools[{place}].function.parameters"
            parts.append(Part(own, "json_schema", _parameters(function), not function.strict, calls.format.arguments))
    frame = Frame(calls, content.kind if content else None)
    return GrammarSpec(field, "\n".join([PREAMBLE, *frame.write(reasoning, may_lead_with_space)]), parts)


def _parameters(function: Function) -> str:
    """A tool's schema. Arguments that it does not name would break its caller, so they are banned by default."""
    schema: dict[str, Any] = {"type": "object"} | (function.parameters or {"properties": {}})
    with contextlib.suppress(KeyError, TypeError):  # it names none, or is a bad schema and will be refused as one
        if set(schema["properties"]).issuperset(schema.get("required", ())) and schema.keys().isdisjoint(_COMPOSING):
            schema.setdefault("additionalProperties", False)
    return json.dumps(schema)


def constrained_defaults(options: Options, model: ModelDefaults) -> ModelDefaults:
    """Refuses options that cannot work with a grammar, and drops the checkpoint's defaults that would conflict."""
    with_one = "cannot be combined with structured output or an enforced tool call"
    if (options.num_beams or 1) > 1:
        raise RequestError(f"beam search {with_one}", "num_beams")
    for field in ("ignore_eos", "min_new_tokens"):
        if getattr(options, field):
            raise RequestError(f"{with_one}, where the grammar decides when the answer may end", field)
    if not (model.eos_token_ids or options.stop_token_ids):
        raise RequestError("is needed to end a constrained answer, since the model has no EOS", "stop_token_ids")
    return model.under_grammar()
