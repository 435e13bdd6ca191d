"""Presents each kind of Responses tool to the model as a function, and remembers what each function stands for."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

from octavo.protocol import limits
from octavo.services.serving.agents.fields import Fields, skip_hosted_tool, unsupported_type
from octavo.services.serving.agents.translation import Translation, function_choice
from octavo.services.serving.json_encoding import Json

# A custom tool takes free text, which the model writes as this one argument.
CUSTOM_ARGUMENT = "input"
TOOL_SEARCH = "tool_search"
# The client runs the first four, whose schemas only OpenAI's models know. The others reach the caller's own data.
_UNSUPPORTED_TOOLS = ("shell", "local_shell", "apply_patch", "computer", "file_search", "code_interpreter", "mcp")


class _Tool(Fields, kw_only=True):
    # A deferred tool is listed like any other.
    hints: ClassVar = frozenset({"type", "defer_loading", "allowed_callers", "output_schema", "async", "execution"})

    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json | None = None


class _Namespace(Fields, kw_only=True):
    hints: ClassVar = frozenset({"type", "defer_loading"})

    # It is checked at once, since every tool in it repeats it.
    name: Annotated[str, msgspec.Meta(max_length=limits.TOOL_NAME_CHARS)]
    description: str = ""
    tools: list[Any]


class _InputFormat(Fields, kw_only=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _NamedChoice(Fields, kw_only=True):
    type: str
    name: str
    namespace: str | None = None


class _AllowedChoice(Fields, kw_only=True):
    type: str
    mode: Literal["auto", "required"] = "auto"
    tools: list[Any]


class Target(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    """The name that the model sees. Some call formats give a meaning to dots and colons, and none to underscores."""
    return name if namespace in (None, "", "functions") else f"{namespace}__{name}"


class Toolbox:
    def __init__(self, chat: Translation) -> None:
        self._chat = chat
        self._targets: dict[str, Target] = {}
        # The types of the hosted tools that were left out.
        self._skipped: set[str] = set()

    def target(self, name: str) -> Target:
        """The tool that a call means. A name that the model made up is passed on, for the client to refuse."""
        return self._targets.get(name) or Target("function", name)

    async def add(self, tools: object, path: str, may_repeat: bool = False) -> list[str]:
        """Adds tools, and returns their functions' names. With `may_repeat`, a tool that is known is skipped."""
        names = []
        async for given, own_path in self._chat.each(tools, path):
            if given.get("type") != "namespace":
                names.append(self._add(given, own_path, None, "", may_repeat))
                continue
            namespace = _Namespace.read(given, own_path)
            preface = namespace.description
            async for inner, inner_path in self._chat.each(namespace.tools, f"{own_path}.tools"):
                names.append(self._add(inner, inner_path, namespace.name, preface, may_repeat))
                preface = ""  # it may be long, so only the first tool has it
        return list(filter(None, names))

    def _add(self, given: Json, path: str, namespace: str | None, preface: str, may_repeat: bool) -> str:
        kind = given.get("type") or "function"
        if kind == TOOL_SEARCH and given.get("execution") == "client":
            given = given | {"name": TOOL_SEARCH}
        elif kind not in ("function", "custom"):
            skip_hosted_tool(kind, path, _UNSUPPORTED_TOOLS)
            self._skipped.add(kind)
            return ""
        tool = _Tool.read(given, path)
        name = function_name(tool.name, namespace)
        if not (may_repeat and name in self._targets):
            self._targets[name] = Target(kind, tool.name, namespace)
            schema, strict = _custom_schema(tool.format, path) if kind == "custom" else (tool.parameters, tool.strict)
            description = "\n\n".join(filter(None, (preface, tool.description)))
            self._chat.add_tool(name, description, schema, strict, path, "format" if kind == "custom" else "parameters")
        return name

    async def choose(self, given: str | Json) -> None:
        choice = given
        if isinstance(given, dict) and given.get("type") == "allowed_tools":
            allowed = _AllowedChoice.read(given, "tool_choice")
            listed = self._chat.each(allowed.tools, "tool_choice.tools")
            tools = [self._named(one, path) async for one, path in listed if str(one.get("type")) not in self._skipped]
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}
            if allowed.mode == "auto" and allowed.tools and not tools:
                choice = "none"
        elif isinstance(given, dict):
            choice = self._named(given, "tool_choice")
        self._chat.set("tool_choice", choice, "tool_choice")

    def _named(self, given: Json, path: str) -> Json:
        if given.get("type") not in ("function", "custom"):
            raise unsupported_type(given.get("type"), path)
        choice = _NamedChoice.read(given, path)
        return function_choice(function_name(choice.name, choice.namespace))


def _custom_schema(given: Json | None, path: str) -> tuple[Json, bool]:
    """A custom tool's parameters, and whether to enforce them. A Lark grammar cannot be enforced inside a string."""
    form = _InputFormat.read(given or {"type": "text"}, f"{path}.format")
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if form.type == "grammar" and form.syntax == "regex":
        text["pattern"] = f"^(?:{form.definition})$"
    elif form.type == "grammar":
        text["description"] += f" It must follow this Lark grammar:\n{form.definition}"
    return {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}, "pattern" in text
