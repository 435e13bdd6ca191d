"""Answers parsed as a client would see them, and the grammars of tool calls."""

from octavo.protocol.messages.requests import Options
from octavo.services.tokenizer.tools.definitions import allowed_tools
from octavo.services.tokenizer.tools.parser import OutputFormat, OutputParser
from support.grammars import grammar_of


def tool(name, properties=None, required=(), **more):
    parameters = {"type": "object", "properties": properties or {}, "required": [*required], **more}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]


def output_format(form, thought=None, tools=TOOLS, **options):
    return OutputFormat(thought, form and allowed_tools(Options(tools=tools, **options), form))


def call_grammar(form, thought=None, tools=TOOLS, json_schema=None, **options):
    return grammar_of(output_format(form, thought, tools, **options), tools=tools, json_schema=json_schema, **options)


def parse(pieces, form, thought=None, cut=False, plain_content=False, **options):
    """The content, the reasoning and the calls that a client rebuilds from the deltas."""
    parser = OutputParser(output_format(form, thought, **options), plain_content)
    content, reasoning, calls = "", "", []
    for place, piece in enumerate(pieces, 1):
        parts = parser.feed(piece, place == len(pieces), cut and place == len(pieces))
        content, reasoning = content + parts.content, reasoning + parts.reasoning
        for call in parts.calls:
            assert bool(call.name) == bool(call.id) == (call.index == len(calls))
            calls += [(call.name, "")] * bool(call.name)
            calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.arguments)
    return content, reasoning, calls


def in_every_split(text, *arguments, **options):
    whole = parse([text], *arguments, **options)
    for pieces in ([*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))):
        assert parse(pieces, *arguments, **options) == whole, pieces
    return whole
