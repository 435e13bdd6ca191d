"""Checks a request's tools and `tool_choice`."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from octavo.protocol import limits
from octavo.protocol.conversion import parse
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.requests import Options
from octavo.services.tokenizer.tools.syntax import ToolCallFormat

Json = dict[str, Any]

NAME_CHAR = r"[A-Za-z0-9_.:-]"
SHORT_ID_CHARS = 9


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _NamedChoice(msgspec.Struct, tag="function"):
    function: Function


class _AllowedChoice(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class _Given(msgspec.Struct):
    tools: list[_Tool]
    tool_choice: Literal["none", "auto", "required"] | _NamedChoice | _AllowedChoice


@dataclass(frozen=True)
class AllowedTools:
    """The calls that an answer may make."""

    format: ToolCallFormat
    # The functions, by their index in the request's list.
    functions: dict[int, Function]
    required: bool
    several: bool
    # The option that can only be honoured with a grammar, if there is one.
    enforced_by: str | None
    # How many calls the chat has already, for a format whose ids are numbered.
    earlier_calls: int = 0


def allowed_tools(options: Options, form: ToolCallFormat, earlier_calls: int = 0) -> AllowedTools | None:
    tool_choice = "auto" if options.tool_choice is None else options.tool_choice
    given = parse({"tools": options.tools, "tool_choice": tool_choice}, _Given)
    functions, choice = _check_functions(options.tools, [tool.function for tool in given.tools]), given.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if isinstance(choice, _AllowedChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        required = choice.allowed_tools.mode == "required"
    else:
        names, required = list(functions) if isinstance(choice, str) else [choice.function.name], choice != "auto"
    if not names:
        raise RequestError("needs at least one tool", "tool_choice")
    if unknown := [name for name in names if name not in functions]:
        raise RequestError(f"names {unknown[0][:200]!r}, which is not among the tools", "tool_choice")
    named = set(names)
    chosen = {place: one for place, one in enumerate(functions.values()) if one.name in named}
    causes = {
        "tool_choice": choice != "auto",
        "tools": any(one.strict for one in chosen.values()),
        "parallel_tool_calls": not options.parallel_tool_calls,
    }
    several = options.parallel_tool_calls and not isinstance(choice, _NamedChoice)
    enforced_by = next((field for field, holds in causes.items() if holds), None)
    return AllowedTools(form, chosen, required, several, enforced_by, earlier_calls)


def _check_functions(tools: list[Json], functions: list[Function]) -> dict[str, Function]:
    if len(tools) > limits.TOOLS:
        raise RequestError(f"has length {len(tools)}, and the limit is {limits.TOOLS}", "tools")
    if (chars := len(msgspec.json.encode(tools))) > limits.GRAMMAR_CHARS:
        raise RequestError(f"has {chars} characters as JSON, and the limit is {limits.GRAMMAR_CHARS}", "tools")
    by_name: dict[str, Function] = {}
    for place, function in enumerate(functions):
        field = f"tools[{place}].function"
        if not re.fullmatch(f"{NAME_CHAR}{{1,{limits.TOOL_NAME_CHARS}}}", function.name):
            reason = f"must be 1 to {limits.TOOL_NAME_CHARS} letters, digits or any of _ . : -"
            raise RequestError(reason, f"{field}.name")
        if by_name.setdefault(function.name, function) is not function:
            raise RequestError(f"is {function.name!r}, as an earlier tool's is", f"{field}.name")
        if (function.parameters or {}).get("type", "object") != "object":
            raise RequestError('must be a schema of the type "object"', f"{field}.parameters")
    return by_name
