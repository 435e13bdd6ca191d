"""Renders a chat as a prompt in which nothing is lost.

A history that the template takes whole is rendered as `transformers` would render it. Any other is reshaped first.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.requests import Chat, Options
from octavo.services.tokenizer.control_tokens import Mask, mask_strings
from octavo.services.tokenizer.inputs.call_ids import fit_ids
from octavo.services.tokenizer.inputs.messages import IMAGE_MARK, INSTRUCTION_ROLES, PARTS, normalise_messages
from octavo.services.tokenizer.inputs.reasoning_effort import end_of_reasoning, template_variables
from octavo.services.tokenizer.inputs.reshaping.probes import TOOLS_AS_TEXT, probe
from octavo.services.tokenizer.inputs.reshaping.repairs import Messages, Repair, reshape
from octavo.services.tokenizer.inputs.reshaping.schemas import choose_forms, in_forms
from octavo.services.tokenizer.inputs.reshaping.template import ChatTemplate, RenderOptions
from octavo.services.tokenizer.inputs.time_limit import TemplateTimeout
from octavo.services.tokenizer.inputs.tool_prompt import FALLBACK_FORMAT, with_tool_prompt
from octavo.services.tokenizer.tools.definitions import Json, allowed_tools
from octavo.services.tokenizer.tools.parser import OutputFormat
from octavo.services.tokenizer.vocabulary import Vocabulary

_TRUSTED_ROLES = (*INSTRUCTION_ROLES, "assistant")
_SPEECH_KEYS = ("content", PARTS, "reasoning_content")
# The last resort. These leave a system message at most, and then the user and the assistant in turns.
_PLAIN_TURNS = (
    TOOLS_AS_TEXT
    | Repair.DEVELOPER_AS_SYSTEM
    | Repair.SYSTEM_AFTER_USER
    | Repair.SYSTEM_AFTER_ASSISTANT
    | Repair.SYSTEM_AFTER_RESULT
    | Repair.MERGE_SYSTEM
    | Repair.MERGE_USERS
    | Repair.MERGE_ASSISTANTS
    | Repair.OPEN_WITH_USER
    | Repair.JOIN_PARTS
)


class Conversation:
    """A chat that has been checked, and rendered as `text`."""

    def __init__(self, chat: Chat, options: Options, vocabulary: Vocabulary, image_placeholder: str = "") -> None:
        """`image_placeholder` is what the template should write for each of the chat's images."""
        images = len(chat.images) if image_placeholder else 0
        for_images = vocabulary.processor_template if images else None
        if (source := for_images or vocabulary.template_for(bool(options.tools))) is None:
            reason = "this model has no chat template. Send a plain prompt, or set --chat-template"
            raise RequestError(reason, "messages")
        if (own_format := vocabulary.parsers.calls(source)) is None:
            source = for_images or vocabulary.chat_template or source  # one for tools would teach a second syntax
        self._messages, form = normalise_messages(chat.messages, source, images), own_format or FALLBACK_FORMAT
        if chat.continue_final_message and ("tool_calls" in (last := self._messages[-1]) or last["role"] == "tool"):
            raise RequestError("cannot continue a tool call or its result", "continue_final_message")
        calls = allowed_tools(options, form, fit_ids(self._messages, form))
        variables = template_variables(options, vocabulary, source)
        self._settings = RenderOptions(
            variables, chat.add_generation_prompt, chat.continue_final_message, image_placeholder
        )
        self._tools = options.tools if calls else []
        # The template's own syntax for calls is of no use if the parser cannot read it.
        as_text = own_format is None and bool(options.tools)
        # The form in which the template is given each tool. None if it is given no tools.
        self._tool_forms: list[int] | None = None
        with _within_limits():
            self._template = probe(vocabulary, source, form, has_tools=False, as_text=as_text)
            if self._tools and not as_text:
                self._offer_tools(probe(vocabulary, source, form, has_tools=True, as_text=False))
            self.repairs, self.text = self._fit()
        self._ending = "" if chat.continue_final_message else end_of_reasoning(options, vocabulary, source, self.text)
        self.text += self._ending
        prefill = self._messages[-1]["content"] if chat.continue_final_message else ""
        self.form = OutputFormat(vocabulary.parsers.reasoning(source, self.text, prefill), calls)

    def masked(self, mask: Mask, trusted_mask: Mask | None = None) -> str:
        """The text, with the mask applied to all but what the system and the assistant said. That gets `trusted_mask`.

        The mask comes before any reshaping, so text is trusted by the role that it came with.
        """
        with _within_limits():
            tools, variables = mask_strings([self._tools, self._settings.variables], mask)
            messages = [_mask_message(message, mask, trusted_mask) for message in self._messages]
            if (messages, tools, variables) == (self._messages, self._tools, self._settings.variables):
                return self.text
            settings = replace(self._settings, variables=variables)
            return self._template.render(*self._place_tools(messages, tools), self.repairs, settings) + self._ending

    def image_order(self) -> list[int]:
        """The index of each image, in the order in which the template is given them."""
        messages = reshape(self._messages, self.repairs, self._template.form)
        return [int(index) for message in messages for index in IMAGE_MARK.findall(message["content"])]

    def _offer_tools(self, template: ChatTemplate) -> None:
        """Lets the template show the tools if it can. Otherwise they go in the system message."""
        if template.is_understood:
            self._tool_forms = choose_forms(template, self._tools)
        elif not self._template.is_understood:
            self._tool_forms = [0] * len(self._tools)
        if self._tool_forms is not None:
            self._template = template

    def _place_tools(self, messages: Messages, tools: list[Json]) -> tuple[Messages, list[Json]]:
        if self._tool_forms is not None:
            return messages, in_forms(tools, self._tool_forms)
        return (with_tool_prompt(messages, tools, self._template.form) if tools else messages), []

    def _fit(self) -> tuple[Repair, str]:
        """Renders the history with the fewest repairs that keep all of it."""
        template, settings = self._template, self._settings
        messages, tools = self._place_tools(self._messages, self._tools)
        if not template.is_understood:
            return template.always, template.render(messages, tools, template.always, settings)
        choices = [template.always, template.needed, template.needed | _PLAIN_TURNS]
        if settings.image_placeholder:
            choices = [one | more for one in choices for more in (Repair.NONE, Repair.IMAGES_AFTER_RESULTS)]
        for repairs in dict.fromkeys(choices):
            if template.keeps(messages, repairs, settings):
                with contextlib.suppress(RequestError):
                    return repairs, template.render(messages, tools, repairs, settings)
        template.render(messages, tools, template.always, settings)  # raises the template's objection, if it has one
        lost = "some of them, or of their images," if settings.image_placeholder else "some of them"
        raise RequestError(f"the chat template would leave {lost} out of the prompt", "messages")


@contextlib.contextmanager
def _within_limits() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise RequestError("are nested too deeply", "messages") from None
    except TemplateTimeout:
        reason = f"are too many for this chat template, which may run for {limits.TEMPLATE_TIME_S} s"
        raise RequestError(reason, "messages") from None


def _mask_message(message: Json, mask: Mask, trusted_mask: Mask | None) -> Json:
    message = mask_strings(message, trusted_mask) if trusted_mask else message
    trusted = ("role", *(_SPEECH_KEYS if message["role"] in _TRUSTED_ROLES else ()))
    return {mask(key): value if key in trusted else mask_strings(value, mask) for key, value in message.items()}
