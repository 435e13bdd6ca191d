"""Converts the items of a Responses conversation to chat messages."""

import json
from typing import Any, ClassVar, Literal

from octavo.services.serving.agents.blocks import unpack_reasoning
from octavo.services.serving.agents.fields import CHAT_CALL_FIELDS, Fields, unsupported_type
from octavo.services.serving.agents.translation import Image, Translation, tool_call
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.responses.tools import CUSTOM_ARGUMENT, TOOL_SEARCH, Toolbox, function_name

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class _Item(Fields, kw_only=True):
    hints: ClassVar = frozenset({"type", "id", "status", "phase", "caller", "execution", "parsed_arguments"})


class _Message(_Item, kw_only=True):
    unsupported: ClassVar = CHAT_CALL_FIELDS

    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Any]


class _Reasoning(_Item, kw_only=True):
    content: list[Any] = []
    summary: list[Any] = []
    encrypted_content: str = ""


class _Call(_Item, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""


class _Output(_Item, kw_only=True):
    hints: ClassVar = _Item.hints | {"name", "namespace"}

    call_id: str
    output: str | list[Any]


class _Tools(_Item, kw_only=True):
    hints: ClassVar = _Item.hints | {"role"}

    call_id: str = ""
    tools: list[Any]


class _Part(Fields, kw_only=True):
    hints: ClassVar = frozenset({"type", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    text: str


class _Image(Fields, kw_only=True):
    hints: ClassVar = _Part.hints
    unsupported: ClassVar = frozenset({"file_id"})

    image_url: str
    detail: str | None = None


class History:
    """Adds items to a chat. The reasoning, text and calls of one turn are separate items, but make one message."""

    def __init__(self, chat: Translation, tools: Toolbox) -> None:
        self._chat, self._tools = chat, tools
        # The assistant's turn so far, and the path of its first item.
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._calls: list[Json] = []
        self._turn_path = ""

    async def add(self, item: Json, path: str) -> None:
        match kind := item.get("type") or "message":
            case "message":
                message = _Message.read(item, path)
                if message.role == "assistant":
                    texts = await self._read_texts(message.content, f"{path}.content")
                    self._continue_turn(path)
                    self._texts.append("".join(texts))
                else:
                    self._add_message(message.role, await self._read_parts(message.content, f"{path}.content"), path)
            case "reasoning":
                self._continue_turn(path)
                self._thoughts.append(await self._read_reasoning(_Reasoning.read(item, path), path))
            case "function_call" | "custom_tool_call" | "tool_search_call":
                call = _Call.read(item | {"name": TOOL_SEARCH} if kind == "tool_search_call" else item, path)
                arguments = {CUSTOM_ARGUMENT: call.input} if kind == "custom_tool_call" else call.arguments
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                self._calls.append(tool_call(call.call_id, function_name(call.name, call.namespace), text))
                self._turn_path = self._turn_path or path
            case "function_call_output" | "custom_tool_call_output":
                result = _Output.read(item, path)
                parts = await self._read_parts(result.output, f"{path}.output")
                self._add_message("tool", parts, path, tool_call_id=result.call_id)
            case "tool_search_output" | "additional_tools":
                found = _Tools.read(item, path)
                names = await self._tools.add(found.tools, f"{path}.tools", may_repeat=True)
                if found.call_id:
                    self._add_message("tool", [json.dumps({"tools": names})], path, tool_call_id=found.call_id)
            case _:
                raise unsupported_type(kind, path)

    def finish(self) -> None:
        """Ends the assistant's turn, if one is open."""
        if self._turn_path:
            self._chat.add_assistant(self._thoughts, self._texts, self._calls, self._turn_path)
        self._thoughts, self._texts, self._calls, self._turn_path = [], [], [], ""

    def _continue_turn(self, path: str) -> None:
        """Starts a new turn if the open one has text and no calls. A turn with calls lasts until their results."""
        if self._texts and not self._calls:
            self.finish()
        self._turn_path = self._turn_path or path

    def _add_message(self, role: str, parts: list[str | Image], path: str, **more: object) -> None:
        self.finish()
        self._chat.add_message(role, parts, path, **more)

    async def _read_reasoning(self, item: _Reasoning, path: str) -> str:
        text = "".join(await self._read_texts(item.content, f"{path}.content"))
        summary = await self._read_texts(item.summary, f"{path}.summary")
        return text or unpack_reasoning(item.encrypted_content) or "\n\n".join(summary)

    async def _read_texts(self, content: str | list[Any], path: str) -> list[str]:
        return [content] if isinstance(content, str) else [_text(*one) async for one in self._chat.each(content, path)]

    async def _read_parts(self, content: str | list[Any], path: str) -> list[str | Image]:
        return [content] if isinstance(content, str) else [_part(*one) async for one in self._chat.each(content, path)]


def _part(part: Json, path: str) -> str | Image:
    if part.get("type") != "input_image":
        return _text(part, path)
    image = _Image.read(part, path)
    return Image(image.image_url, image.detail, path)


def _text(part: Json, path: str) -> str:
    if (kind := part.get("type")) == "refusal":
        return _Part.read({"text": part.get("refusal")}, path).text
    if kind not in _TEXT_PARTS:
        raise unsupported_type(kind, path)
    return _Part.read(part, path).text
