"""Renders normalised messages, and tells whether a template would drop any part of them.

Searching a prompt for a message's text cannot tell that, since a result such as "1" is in most prompts. So the history
is rendered with a numbered marker in place of each text. That depends only on the history's shape.
"""

import hashlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from octavo.protocol.errors import RequestError
from octavo.services.tokenizer.inputs.messages import ARGUMENTS_TEXT, IMAGE_MARK, IMAGE_OPENING, PARTS
from octavo.services.tokenizer.inputs.reshaping.repairs import Messages, Repair, reshape
from octavo.services.tokenizer.inputs.time_limit import time_limit
from octavo.services.tokenizer.tools.definitions import Json
from octavo.services.tokenizer.tools.syntax import ToolCallFormat
from octavo.services.tokenizer.vocabulary import Vocabulary

T = TypeVar("T")

MARKER = re.compile(r"zq\d+qz")
# As a `reasoning_key`, this stands for a part of the content, as Mistral's templates want it.
THINKING_PART = "content"
# Arguments or parts that come out as a dump of their objects are not what the model was trained on.
_DUMP = re.compile(r"""\{'at': 'zq|['"](text|thinking)['"]: ['"]zq""")
_REMEMBERED = 4096
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Looks.",
        "parameters": {
            "type": "object",
            "properties": {"at": {"type": "string", "description": "Where."}},
            "required": ["at"],
        },
    },
}


@dataclass(frozen=True)
class RenderOptions:
    """All that a template is given besides the messages and the tools."""

    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # What the template should write for each image, if there are any.
    image_placeholder: str = ""


@dataclass
class ChatTemplate:
    """A template, with the form in which it wants messages. The probes fill in the fields that have defaults."""

    vocabulary: Vocabulary
    source: str
    # The format of calls that are written as text.
    form: ToolCallFormat
    has_tools: bool
    # False if not even a user's message comes through, as when it needs variables. No reshaping can then help.
    is_understood: bool = False
    # The repairs that every history gets, and those for a history that the template refuses or drops part of.
    always: Repair = Repair.NONE
    needed: Repair = Repair.NONE
    reasoning_key: str = "reasoning_content"
    # Whose content may be a list of text parts: a role, and whether the message is the first.
    takes_parts: frozenset[tuple[str, bool]] = frozenset()
    # Whether it treats the text beside calls as reasoning, and so drops it when the turn is over.
    forgets_preambles: bool = False
    _answers: dict[bytes, Any] = field(default_factory=dict, init=False)

    def render(self, messages: Messages, tools: list[Json], repairs: Repair, settings: RenderOptions) -> str:
        given = [
            self._present(one, not place, repairs) for place, one in enumerate(reshape(messages, repairs, self.form))
        ]
        opens, continues = settings.add_generation_prompt, settings.continue_final_message
        listed = tools if tools or Repair.EMPTY_TOOLS in repairs else None
        with time_limit(len(given)):
            return self.vocabulary.render_chat(given, self.source, listed, settings.variables, opens, continues)

    def try_render(self, marked: Messages, repairs: Repair, settings: RenderOptions) -> str:
        """Renders a history with a sample tool. A refusal gives an empty prompt."""
        try:
            return self.render(marked, [_SAMPLE_TOOL] * self.has_tools, repairs, settings)
        except RequestError:
            return ""

    def shows(self, marked: Messages, repairs: Repair, settings: RenderOptions) -> bool:
        """Whether the template takes a marked history, and every marker in it reaches the prompt."""
        text, wanted = self.try_render(marked, repairs, settings), MARKER.findall(str(marked))
        if settings.image_placeholder:
            images = sum(one["content"].count(IMAGE_OPENING) for one in marked)
            if text.count(settings.image_placeholder) != images:
                return False
        return bool(text) and not _DUMP.search(text) and set(MARKER.findall(text)).issuperset(wanted)

    def keeps(self, messages: Messages, repairs: Repair, settings: RenderOptions) -> bool:
        """Whether all but the reasoning would reach the prompt. Templates drop old reasoning by design."""
        marked = mark(messages, preambles=not self.forgets_preambles)
        return self.remember((marked, repairs.value, settings), lambda: self.shows(marked, repairs, settings))

    def remember(self, question: object, answer: Callable[[], T]) -> T:
        """Caches a small answer under a digest of the question, which may be large."""
        key = hashlib.sha256(msgspec.msgpack.encode(question)).digest()
        known: T | None = self._answers.get(key)
        if known is None:
            if len(self._answers) >= _REMEMBERED:
                self._answers.clear()
            known = self._answers[key] = answer()
        return known

    def _present(self, message: Json, is_first: bool, repairs: Repair) -> Json:
        """The message as the template is given it."""
        given = {key: value for key, value in message.items() if key != PARTS and value is not None}
        if calls := message.get("tool_calls"):
            given["tool_calls"] = [{key: call[key] for key in call if key != ARGUMENTS_TEXT} for call in calls]
        texts = message.get(PARTS) if (message["role"], is_first) in self.takes_parts and not calls else None
        thoughts = []
        if reasoning := message.get("reasoning_content"):
            if self.reasoning_key == THINKING_PART:
                thoughts = [{"type": "thinking", "thinking": given.pop("reasoning_content")}]
            else:
                given[self.reasoning_key] = reasoning
        if IMAGE_OPENING in message["content"]:
            given["content"] = [
                part for one in message.get(PARTS) or [message["content"]] for part in _with_images(one)
            ]
        elif texts or thoughts or Repair.CONTENT_AS_PARTS in repairs:
            given["content"] = thoughts + [{"type": "text", "text": one} for one in texts or [message["content"]]]
        elif message.get(PARTS) == [] and Repair.ADD_CONTENT not in repairs:
            del given["content"]
        return given


def _with_images(text: str) -> list[Json]:
    """The parts of a text that may hold the marks of images."""
    pieces = enumerate(IMAGE_MARK.split(text))
    return [{"type": "image"} if place % 2 else {"type": "text", "text": piece} for place, piece in pieces if piece]


def markers() -> Callable[[], str]:
    """Returns a function that gives a new marker each time."""
    return map("zq{}qz".format, itertools.count()).__next__


def mark(messages: Messages, preambles: bool) -> Messages:
    """Replaces each text that must reach the prompt with a marker, and other texts with a word."""
    marker, marked = markers(), []
    for message in messages:
        copy = dict(message)
        if not message["content"].strip():
            copy["content"] = message["content"][:1]
        elif "tool_calls" in message:
            copy |= {"content": marker() if preambles else "text", PARTS: None}
        elif parts := message.get(PARTS):
            copy[PARTS] = [part if part.startswith(IMAGE_OPENING) else marker() for part in parts]
            copy["content"] = "\n".join(copy[PARTS])
        else:
            copy["content"] = marker()
        if message.get("reasoning_content"):
            copy["reasoning_content"] = "thought"
        if "tool_calls" in message:
            copy["tool_calls"] = [_mark_call(call, marker()) for call in message["tool_calls"]]
        marked.append(copy)
    return marked


def _mark_call(call: Json, marker: str) -> Json:
    function = call["function"]
    if isinstance(function["arguments"], str):
        return call | {"function": function | {"arguments": marker}, ARGUMENTS_TEXT: marker}
    return call | {"function": function | {"arguments": {"at": marker}}, ARGUMENTS_TEXT: None}
