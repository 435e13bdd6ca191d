"""Normalises chat messages to the form that templates expect, and renders them."""

import contextlib
import json
from typing import Any

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.requests import Chat, Options
from octavo.services.tokenizer.control_tokens import Mask, mask_strings
from octavo.services.tokenizer.inputs.call_ids import shorten_ids
from octavo.services.tokenizer.inputs.reasoning_effort import template_variables
from octavo.services.tokenizer.inputs.tool_prompt import as_plain_text
from octavo.services.tokenizer.tools.definitions import Json, allowed_tools
from octavo.services.tokenizer.tools.formats import HERMES, call_format, reasoning_format
from octavo.services.tokenizer.tools.parser import OutputFormat
from octavo.services.tokenizer.vocabulary import Vocabulary

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TRUSTED_ROLES = ("system", "developer", "assistant")
_SPEECH_KEYS = ("content", "reasoning", "reasoning_content")


class Conversation:
    """A chat that has been checked, and rendered as `text`."""

    def __init__(self, chat: Chat, options: Options, vocabulary: Vocabulary) -> None:
        if (template := vocabulary.template_for(bool(options.tools))) is None:
            reason = "this model has no chat template. Send a plain prompt, or set --chat-template"
            raise RequestError(reason, "messages")
        messages, own_format = normalise_messages(chat.messages, template), call_format(template)
        calls = allowed_tools(options, own_format or HERMES)
        knows_results = "tool_calls" in template or _mentions(template, "tool")
        self._tools_as_text = own_format is None and (bool(options.tools) or not knows_results)
        if own_format and own_format.short_ids:
            shorten_ids(messages)
        self._vocabulary, self._template, self._chat = vocabulary, template, chat
        self._inputs = messages, options.tools if calls else [], template_variables(options, vocabulary, template)
        self.text = self._render(*self._inputs)
        self.form = OutputFormat(reasoning_format(template, self.text), calls)

    def masked(self, mask: Mask) -> str:
        """The text, with the mask applied to all but what the system and the assistant said."""
        messages, tools, variables = self._inputs
        try:
            tools, variables = mask_strings([tools, variables], mask)
            inputs = [_mask_message(message, mask) for message in messages], tools, variables
        except RecursionError:
            raise RequestError("are nested too deeply", "messages") from None
        return self.text if inputs == self._inputs else self._render(*inputs)

    def _render(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        if self._tools_as_text:
            messages, tools = as_plain_text(messages, tools), []
        opens, continues = self._chat.add_generation_prompt, self._chat.continue_final_message
        return self._vocabulary.render_chat(messages, self._template, tools or None, variables, opens, continues)


def _mask_message(message: Json, mask: Mask) -> Json:
    trusted = ("role", *(_SPEECH_KEYS if message["role"] in _TRUSTED_ROLES else ()))
    return {mask(key): value if key in trusted else mask_strings(value, mask) for key, value in message.items()}


def normalise_messages(messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
    if not 1 <= len(messages) <= limits.CHAT_MESSAGES:
        raise RequestError(f"must hold 1 to {limits.CHAT_MESSAGES} messages, not {len(messages)}", "messages")
    return [_normalise(message, f"messages[{place}]", template) for place, message in enumerate(messages)]


def _normalise(message: dict[str, Any], field: str, template: str) -> dict[str, Any]:
    # Templates test for a key's presence, and clients send null for whatever they lack.
    message = {key: value for key, value in message.items() if value is not None}
    role = message.get("role")
    # A template may know roles of its own. Most would print an unknown one, or skip its message, silently.
    if not isinstance(role, str) or not (role in _ROLES or _mentions(template, role)):
        raise RequestError(f"must be one of {', '.join(_ROLES)}, not {str(role)[:40]!r}", f"{field}.role")
    if role == "developer" and not _mentions(template, role):
        message["role"] = "system"
    if "reasoning" in message:  # templates know it by its older name
        message.setdefault("reasoning_content", message["reasoning"])
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _tool_calls(calls, f"{field}.tool_calls")
    elif "content" not in message and role != "assistant":
        raise RequestError("is required", f"{field}.content")
    message["content"] = _text(message.get("content", ""), f"{field}.content")
    return message


def _mentions(template: str, role: str) -> bool:
    return role.isidentifier() and (f"'{role}'" in template or f'"{role}"' in template)


def _text(content: object, field: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError("must be a string or a list of text parts", field)
    for place, part in enumerate(content):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            reason = 'only parts of the form {"type": "text", "text": ...} are supported'
            raise RequestError(reason, f"{field}[{place}]")
    return "\n".join(part["text"] for part in content)


def _tool_calls(calls: object, field: str) -> list[dict[str, Any]]:
    """Parses the calls' arguments. Clients send JSON text, and templates serialise them again, so need objects."""
    if not isinstance(calls, list) or not all(isinstance(c, dict) and type(c.get("function")) is dict for c in calls):
        raise RequestError("must be a list of calls, each with a function", field)
    for call in calls:
        if isinstance(arguments := call["function"].get("arguments"), str):
            with contextlib.suppress(ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(arguments or "{}")
    return calls
