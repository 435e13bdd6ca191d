"""Describes tools, calls and results in plain text, for a model whose template cannot."""

import json

from octavo.services.tokenizer.inputs.messages import ARGUMENTS_TEXT, INSTRUCTION_ROLES, PARTS, join_texts
from octavo.services.tokenizer.tools import writer
from octavo.services.tokenizer.tools.definitions import Json
from octavo.services.tokenizer.tools.syntax import ToolCallFormat

_TOOL_PROMPT = """You can call these tools:
{tools}
To call one, write:
{example}
Its result will come inside <tool_response> tags."""
_EXAMPLE = {"function": {"name": "tool_name", "arguments": {"parameter": "value"}}}


def with_tool_prompt(messages: list[Json], tools: list[Json], form: ToolCallFormat) -> list[Json]:
    """Adds the tools, and how to call them, to the opening system message."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    prompt, first = _TOOL_PROMPT.format(tools=listed, example=write_calls([_EXAMPLE], form)), messages[0]
    if first["role"] not in INSTRUCTION_ROLES:
        return [{"role": "system", "content": prompt}, *messages]
    return [first | {"content": join_texts(first["content"], prompt), PARTS: None}, *messages[1:]]


def write_calls(calls: list[Json], form: ToolCallFormat) -> str:
    made = [
        writer.Call(one["function"]["name"], one["function"]["arguments"], arguments_text(one), one.get("id", ""))
        for one in calls
    ]
    return writer.write_calls(made, form)


def write_result(content: str) -> str:
    return f"<tool_response>\n{content}\n</tool_response>"


def arguments_text(call: Json) -> str:
    text: str = call.get(ARGUMENTS_TEXT) or json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return text
