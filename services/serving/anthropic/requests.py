"""The body of a Messages request, and its translation to a chat completion."""

import json
from typing import Any, ClassVar, Literal

from octavo.protocol.errors import RequestError
from octavo.services.serving.agents.fields import Fields, log_ignored, skip_hosted_tool
from octavo.services.serving.agents.translation import Translation, function_choice
from octavo.services.serving.anthropic.history import CACHE_HINT, add_history
from octavo.services.serving.json_encoding import Json

# The client runs the first five, whose schemas only Anthropic's models know. The others reach the caller's own data.
_UNSUPPORTED_TOOLS = ("bash", "text_editor", "computer", "browser", "memory", "code_execution", "mcp")
# A budget of thinking tokens below each of these asks for that effort, and a larger one for "high".
_EFFORTS = {4096: "low", 16_384: "medium"}


class _Body(Fields, kw_only=True):
    hints: ClassVar = CACHE_HINT | {
        *("metadata", "service_tier", "speed", "inference_geo", "diagnostics", "context_management"),
        *("betas", "anthropic_version", "anthropic_beta", "fallbacks", "user_profile_id", "workspace_id"),
    }
    unsupported: ClassVar = frozenset(
        {"container", "mcp_servers", "compaction", "thread"}
        # These belong to other APIs. They hold part of the prompt or a limit, so they are no hints.
        | {"input", "instructions", "prompt", "previous_response_id", "functions", "max_output_tokens"}
    )

    messages: list[Any]
    system: str | list[Any] = ""
    stop_sequences: list[str] | None = None
    tools: list[Any] = []
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: Json = {}
    # The earlier place of `output_config.format`.
    output_format: Json | None = None


class _Tool(Fields, kw_only=True):
    hints: ClassVar = CACHE_HINT | {"type", "defer_loading", "allowed_callers"}

    name: str
    description: str = ""
    input_schema: Json
    input_examples: list[Any] = []
    strict: bool = False
    eager_input_streaming: bool = False


class _ToolChoice(Fields, kw_only=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields, kw_only=True):
    type: str
    budget_tokens: int | None = None
    display: str = ""


class _OutputConfig(Fields, kw_only=True):
    hints: ClassVar = frozenset({"task_budget"})

    effort: str | None = None
    format: Json | None = None


class _Format(Fields, kw_only=True):
    type: Literal["json_schema"]
    schema: Json


class MessagesRequest:
    """A request as a chat completion, with the choices that shape only its reply."""

    def __init__(self, given: Json) -> None:
        self.chat = Translation(given, _Body.__struct_fields__, "messages")
        self.omits_thinking = False
        # The tools whose input is streamed as the model writes it, valid or not.
        self.eager_tools: set[str] = set()

    @classmethod
    async def parse(cls, given: Json) -> "MessagesRequest":
        request = cls(given)
        chat = request.chat
        body = _Body.read(chat.own)
        chat.set("stop", body.stop_sequences, "stop_sequences")
        config = _OutputConfig.read(body.output_config, "output_config")
        for path, form in (("output_format", body.output_format), ("output_config.format", config.format)):
            if form is not None:
                chat.set_schema(_Format.read(form, path).schema, path)
        request._set_thinking(body.thinking, config.effort)
        if body.tool_choice is not None:
            request._set_tool_choice(_ToolChoice.read(body.tool_choice, "tool_choice"))
        async for tool, path in chat.each(body.tools, "tools"):
            request._add_tool(tool, path)
        await add_history(chat, body.system, body.messages)
        return request

    def _set_thinking(self, given: Json | None, effort: str | None) -> None:
        """As at Anthropic, a model thinks only if asked to. Many callers read the first block as the text."""
        if given is None:
            default = self.chat.fields.get("reasoning_effort", "none")
        else:
            thinking = _Thinking.read(given, "thinking")
            self.omits_thinking, default = thinking.display == "omitted", "medium"
            if thinking.type == "disabled":
                effort = "none"
            elif (budget := thinking.budget_tokens) is not None:
                default = next((level for bound, level in _EFFORTS.items() if budget < bound), "high")
            elif thinking.type not in ("adaptive", "enabled", "between_tools"):
                log_ignored("the unknown kind of thinking", thinking.type)
        self.chat.set("reasoning_effort", effort or default, "output_config.effort")

    def _set_tool_choice(self, choice: _ToolChoice) -> None:
        if choice.type == "tool" and not choice.name:
            raise RequestError("is required", "tool_choice.name")
        forms = {"any": "required", "tool": function_choice(choice.name)}
        self.chat.set("tool_choice", forms.get(choice.type, choice.type), "tool_choice")
        if choice.disable_parallel_tool_use:
            self.chat.set("parallel_tool_calls", False, "tool_choice.disable_parallel_tool_use")

    def _add_tool(self, given: Json, path: str) -> None:
        if (kind := given.get("type") or "custom") != "custom":
            if kind == "function":
                raise RequestError("is OpenAI's form. Give name, description and input_schema", f"{path}.type")
            skip_hosted_tool(kind, path, _UNSUPPORTED_TOOLS)
            return
        tool = _Tool.read(given, path)
        examples = (f"Example input: {json.dumps(one, ensure_ascii=False)}" for one in tool.input_examples)
        description = "\n".join(filter(None, [tool.description, *examples]))
        self.chat.add_tool(tool.name, description, tool.input_schema, tool.strict, path, "input_schema")
        if tool.eager_input_streaming:
            self.eager_tools.add(tool.name)
