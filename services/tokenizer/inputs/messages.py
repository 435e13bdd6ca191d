"""Checks chat messages, and brings the many forms that clients send to one.

Afterwards every message has a string as its `content`, reasoning is under `reasoning_content` alone, and a call's
arguments are an object, unless they are text that holds none. An image is a mark in that string, so that whatever
moves or joins texts takes their images along.
"""

import contextlib
import itertools
import json
import re
import secrets
from typing import Any

import msgspec

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.services.tokenizer.tools.definitions import Json

INSTRUCTION_ROLES = ("system", "developer")
# These two keys keep what the client sent, for templates that want it so: a message's text parts, which are none if it
# left its content out beside calls, and a call's arguments as JSON text. No template sees the keys themselves.
PARTS = "_parts"
ARGUMENTS_TEXT = "_arguments"
# No client can guess how an image's mark opens. Its index follows.
IMAGE_OPENING = f"zi{secrets.randbits(128)}i"
IMAGE_MARK = re.compile(rf"{IMAGE_OPENING}(\d+)iz")

_ROLES = (*INSTRUCTION_ROLES, "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def normalise_messages(messages: list[Json], template: str, images: int = 0) -> list[Json]:
    """`images` is how many the chat comes with."""
    if not 1 <= len(messages) <= limits.CHAT_MESSAGES:
        raise RequestError(f"must hold 1 to {limits.CHAT_MESSAGES} messages, not {len(messages)}", "messages")
    return [_normalise(message, f"messages[{place}]", template, images) for place, message in enumerate(messages)]


def knows_role(template: str, role: str) -> bool:
    """Whether the template names the role. Many print any role at all, though their model never saw it."""
    return role.isidentifier() and (f"'{role}'" in template or f'"{role}"' in template)


def join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def split_opening(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """Returns the opening system and developer messages, and the rest."""
    opening = list(itertools.takewhile(lambda one: one["role"] in INSTRUCTION_ROLES, messages))
    return opening, messages[len(opening) :]


def _normalise(given: Json, field: str, template: str, images: int) -> Json:
    # Templates test for a key's presence, and clients send null for whatever they lack.
    message = {key: value for key, value in given.items() if value is not None and key != PARTS}
    if message.get("role") == "function":  # OpenAI's older form, like `function_call` below
        message["role"] = "tool"
    role = message.get("role")
    if not isinstance(role, str) or not (role in _ROLES or knows_role(template, role)):
        raise RequestError(f"must be one of {', '.join(_ROLES)}, not {str(role)[:40]!r}", f"{field}.role")
    if "content" not in message and role != "assistant":
        raise RequestError("is required", f"{field}.content")
    texts, thoughts = _split_content(message.get("content", ""), role, f"{field}.content", images)
    if role == "assistant":
        if refusal := _string(message.pop("refusal", ""), f"{field}.refusal"):
            texts = [*filter(None, texts), refusal]
        named = [_string(message.pop(key), f"{field}.{key}") for key in _REASONING_KEYS if key in message]
        if named or thoughts:
            message["reasoning_content"] = join_texts(*dict.fromkeys([*named, *thoughts]))
    message["content"] = "\n".join(texts)
    if texts and isinstance(given.get("content"), list):
        message[PARTS] = texts
    older = message.pop("function_call", None)
    if calls := message.pop("tool_calls", None) or (older and [{"function": older}]):
        if role != "assistant" or not isinstance(calls, list):
            raise RequestError("must be a list of calls, in a message of the assistant", f"{field}.tool_calls")
        message["tool_calls"] = [_call(call, f"{field}.tool_calls[{place}]") for place, call in enumerate(calls)]
        if given.get("content") is None and not message["content"]:
            message[PARTS] = []
    for key in ("name", "tool_call_id"):
        _string(message.get(key, ""), f"{field}.{key}")
    return message


def _string(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise RequestError("must be a string", field)
    return value


def _split_content(content: object, role: str, field: str, images: int = 0) -> tuple[list[str], list[str]]:
    """Returns the texts of a message's content, and the reasoning in it."""
    if isinstance(content, str):
        return [content], []
    if not isinstance(content, list):
        raise RequestError("must be a string or a list of parts", field)
    texts, thoughts = [], []
    for place, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "image", "index": int(index)} if 0 <= index < images:
                texts.append(f"{IMAGE_OPENING}{index}iz")
            case {"type": "thinking", "thinking": list() | str() as inner} if role == "assistant":
                thoughts += _split_content(inner, "", f"{field}[{place}].thinking")[0]  # Mistral nests text parts
            case {"type": "reasoning", "text": str(text)} if role == "assistant":
                thoughts.append(text)
            case {"type": "redacted_thinking"} if role == "assistant":
                pass  # only the server that encrypted it can read it
            case _:
                reason = 'only parts of the form {"type": "text", "text": ...} are supported, images'
                raise RequestError(f"{reason}, and the assistant's refusal and thinking parts", f"{field}[{place}]")
    return texts, thoughts


def _call(given: object, field: str) -> Json:
    if not isinstance(given, dict) or not isinstance(function := given.get("function"), dict):
        raise RequestError("must be a call with a function", field)
    _string(function.get("name"), f"{field}.function.name")
    call = {key: value for key, value in given.items() if value is not None and key != ARGUMENTS_TEXT}
    _string(call.get("id", ""), f"{field}.id")
    call.setdefault("type", "function")
    arguments = function.get("arguments")
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        arguments = {}
    elif not isinstance(arguments, dict):
        call[ARGUMENTS_TEXT] = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        arguments = _parse_arguments(call[ARGUMENTS_TEXT])
    return call | {"function": function | {"arguments": arguments}}


def _parse_arguments(text: str) -> Json | str:
    """Parses arguments, since most templates serialise them again. A model may have written anything at all."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        arguments = msgspec.json.decode(text, type=dict[str, Any])
        if _is_shallow(arguments):
            return arguments
    return text


def _is_shallow(value: Json) -> bool:
    level: list[Any] = [value]
    for _ in range(limits.JSON_DEPTH):
        members = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        if not (level := [item for item in members if isinstance(item, dict | list)]):
            return True
    return False
