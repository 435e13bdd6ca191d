"""Converts a Messages request's system prompt and content blocks to chat messages."""

import json
import re
from typing import Any, ClassVar, Literal

from octavo.protocol.errors import RequestError
from octavo.services.serving.agents.blocks import unpack_reasoning
from octavo.services.serving.agents.fields import CHAT_CALL_FIELDS, Fields, unsupported_type
from octavo.services.serving.agents.translation import Image, Translation, tool_call
from octavo.services.serving.json_encoding import Json

CACHE_HINT = frozenset({"cache_control"})
# Claude Code begins its system prompt with this. It differs in every request, so no prefix would ever be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: ?[\w-]{1,64}=[^;\n]{0,256};?){0,32}+\s{0,8}")


class _Message(Fields, kw_only=True):
    # A client may send back a whole reply.
    hints: ClassVar = frozenset({"id", "type", "model", "stop_reason", "stop_sequence", "usage"})
    unsupported: ClassVar = CHAT_CALL_FIELDS

    role: Literal["user", "assistant", "system"]
    content: str | list[Any] = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Json = {}


class _Block(Fields, kw_only=True):
    hints: ClassVar = CACHE_HINT | {"type", "citations", "caller", "status", "parsed_output"}


class _Text(_Block, kw_only=True):
    text: str


class _Thinking(_Block, kw_only=True):
    thinking: str = ""
    signature: str = ""


class _ToolUse(_Block, kw_only=True):
    id: str
    name: str
    input: Json = {}


class _ToolResult(_Block, kw_only=True):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


class _ToolReference(_Block, kw_only=True):
    tool_name: str


class _Image(_Block, kw_only=True):
    source: Json


class _Document(_Block, kw_only=True):
    source: Json
    title: str = ""
    context: str = ""
    citations: Json = {}


async def add_history(chat: Translation, system: str | list[Any], given: list[Any]) -> None:
    await _add_system(chat, system, "system")
    messages = [(_Message.read(one, path), path) async for one, path in chat.each(given, "messages")]
    if not messages:
        raise RequestError("must hold at least one message", "messages")
    last_user = max((place for place, (one, _) in enumerate(messages) if one.role == "user"), default=-1)
    for place, (message, path) in enumerate(messages):
        if message.role == "user":
            await _add_user(chat, message.content, path)
        elif message.role == "assistant":
            await _add_assistant(chat, message.content, path)
        elif message.clear_at == "never" or place > last_user:
            await _add_system(chat, message.content, f"{path}.content")
            if chat.fields["reasoning_effort"] != "none":
                chat.set("reasoning_effort", message.output_config.get("effort"), f"{path}.output_config.effort")
    # A last message from the assistant is a prefill, which the answer continues.
    if messages[-1][0].role == "assistant" and "tool_calls" not in (last := chat.messages[-1]):
        if last["content"]:
            chat.set("continue_final_message", True, "messages")
        else:
            chat.messages.pop()


def _blocks(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


async def _add_system(chat: Translation, content: str | list[Any], path: str) -> None:
    texts = [_BILLING_HEADER.sub("", _text(*block)) async for block in chat.each(_blocks(content), path)]
    if any(texts):
        chat.add_message("system", list(filter(None, texts)), path)


async def _add_user(chat: Translation, content: str | list[Any], path: str) -> None:
    parts: list[str | Image] = []
    async for block, block_path in chat.each(_blocks(content), f"{path}.content"):
        if block.get("type") != "tool_result":
            parts.append(_part(block, block_path))
            continue
        result = _ToolResult.read(block, block_path)
        output = [_part(*one) async for one in chat.each(_blocks(result.content), f"{block_path}.content")] or [""]
        if result.is_error:  # chat templates have no such flag
            if isinstance(first := output[0], Image):
                output.insert(0, "Error:")
            elif not first.lower().startswith("error"):
                output[0] = f"Error: {first}"
        chat.add_message("tool", output, block_path, tool_call_id=result.tool_use_id)
    # The results come first, since they belong next to their calls.
    if parts or not content:
        chat.add_message("user", parts, path)


async def _add_assistant(chat: Translation, content: str | list[Any], path: str) -> None:
    texts, thoughts, calls = [], [], []
    async for block, block_path in chat.each(_blocks(content), f"{path}.content"):
        if (kind := block.get("type")) == "thinking":
            thinking = _Thinking.read(block, block_path)
            thoughts.append(thinking.thinking or unpack_reasoning(thinking.signature))
        elif kind == "tool_use":
            use = _ToolUse.read(block, block_path)
            calls.append(tool_call(use.id, use.name, json.dumps(use.input, ensure_ascii=False)))
        elif kind != "redacted_thinking":  # only Anthropic can read it
            texts.append(_text(block, block_path))
    chat.add_assistant(thoughts, texts, calls, path)


def _part(block: Json, path: str) -> str | Image:
    if block.get("type") != "image":
        return _text(block, path)
    match _Image.read(block, path).source:
        case {"type": "base64", "data": str(data)}:  # its content tells its format, and more reliably than `media_type`
            return Image(f"data:;base64,{data}", None, path)
        case {"type": "url", "url": str(url)}:
            return Image(url, None, path)
    reason = 'is supported only as {"type": "base64", "data": ...} or {"type": "url", "url": ...}'
    raise RequestError(reason, f"{path}.source")


def _text(block: Json, path: str) -> str:
    if (kind := block.get("type")) == "text":
        return _Text.read(block, path).text
    if kind == "tool_reference":
        return _ToolReference.read(block, path).tool_name
    if kind != "document":
        raise unsupported_type(kind, path)
    document = _Document.read(block, path)
    if document.source.get("type") != "text" or not isinstance(data := document.source.get("data"), str):
        raise RequestError('is supported only as {"type": "text", "data": ...}', f"{path}.source")
    if document.citations.get("enabled"):
        raise RequestError("is not supported", f"{path}.citations")
    return "\n".join(filter(None, (document.title, document.context, data)))
