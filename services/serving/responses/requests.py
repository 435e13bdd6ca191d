"""The body of a Responses request, and its translation to a chat completion."""

from typing import Any, ClassVar, Literal

from octavo.protocol.errors import RequestError
from octavo.services.serving.agents.fields import Fields
from octavo.services.serving.agents.translation import Translation
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.openai.requests import HINTS
from octavo.services.serving.responses.history import History
from octavo.services.serving.responses.stored import StoredResponses
from octavo.services.serving.responses.tools import Toolbox


class Body(Fields, kw_only=True):
    hints: ClassVar = HINTS | {
        *("client_metadata", "stream_options", "context_management", "max_tool_calls"),
        *("access_programs", "storage_routing", "image"),
    }
    unsupported: ClassVar = frozenset(
        {"background", "conversation", "prompt", "moderation"}
        # These belong to other APIs. They hold part of the prompt or a limit, so they are no hints.
        | {"messages", "system", "functions", "stop_sequences"}
    )

    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    cache_salt: str | None = None
    max_output_tokens: int | None = None
    tools: list[Any] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    reasoning: Json = {}
    text: Json = {}
    include: list[str] = []
    metadata: Json = {}
    # It matters only to a prompt that does not fit, whose refusal then says that nothing is dropped.
    truncation: Literal["auto", "disabled"] = "disabled"


class _Reasoning(Fields, kw_only=True):
    hints: ClassVar = frozenset({"summary", "generate_summary", "context", "mode"})

    effort: str | None = None


class _Text(Fields, kw_only=True):
    hints: ClassVar = frozenset({"verbosity"})

    format: Json | None = None


class _Format(Fields, kw_only=True):
    # A schema is always enforced, and the model sees neither its name nor its description.
    hints: ClassVar = frozenset({"name", "description", "strict"})

    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None


class ResponsesRequest:
    """A request as a chat completion, with what its response repeats and stores."""

    def __init__(self, given: Json) -> None:
        self.chat = chat = Translation(given, Body.__struct_fields__, "input")
        self.body = body = Body.read(chat.own)
        self.tools = Toolbox(chat)
        # The request's own input, with each reference replaced by its item.
        self.items: list[Json] = []
        if "message.output_text.logprobs" in body.include:
            raise RequestError("asks for logprobs, which are supported only in chat completions", "include")
        chat.set("cache_salt", body.cache_salt, "cache_salt")
        chat.set("max_tokens", body.max_output_tokens, "max_output_tokens")
        chat.set("reasoning_effort", _Reasoning.read(body.reasoning, "reasoning").effort, "reasoning.effort")
        if (form := _Text.read(body.text, "text").format) is not None:
            self._set_format(_Format.read(form, "text.format"))

    def _set_format(self, form: _Format) -> None:
        if form.type == "json_object":
            self.chat.set_schema({"type": "object"}, "text.format")
        elif form.type == "json_schema":
            if form.schema is None:
                raise RequestError("is required", "text.format.schema")
            self.chat.set_schema(form.schema, "text.format.schema")

    async def translate(self, stored: StoredResponses) -> None:
        """Adds the tools and the messages. An earlier response passes on neither its tools nor its instructions."""
        chat, body = self.chat, self.body
        history = History(chat, self.tools)
        await self.tools.add(body.tools, "tools")
        if body.instructions:
            chat.add_message("system", [body.instructions], "instructions")
        if body.previous_response_id is not None:
            async for item in stored.conversation(body.previous_response_id):
                await history.add(item, "previous_response_id")
        given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        async for item, path in chat.each(given, "input"):
            # Both a reference and a message may leave out their type.
            if (kind := item.get("type")) == "item_reference" or (kind is None and "role" not in item and "id" in item):
                item = await stored.item(item.get("id"), f"{path}.id")
            self.items.append(item)
            await history.add(item, path)
        history.finish()
        if not chat.messages:
            raise RequestError("must hold at least one message", "input")
        await self.tools.choose(body.tool_choice)
