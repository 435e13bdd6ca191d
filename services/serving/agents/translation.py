"""Restates another API's request as a chat completion, and names the fields of its errors in that API's words."""

import re
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from octavo.protocol.errors import RequestError, ServingError
from octavo.protocol.time_slices import TimeSlice
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.openai.requests import ChatCompletionRequest

# A chat completion's fields, such as `seed`, work in both APIs, unless the API has its own field of that name.
_CHAT_FIELDS = frozenset(ChatCompletionRequest.__struct_encode_fields__) - {"messages", "stream_options"}
# Neither API's reply can hold what these fields ask for, so each is refused unless it has this value.
_NEUTRAL = {"n": 1, "logprobs": False, "top_logprobs": 0, "return_token_ids": False, "include_reasoning": True}
_FIELD_OR_ITEM = re.compile(r"\w*(\[\d+\])?")


class Image(NamedTuple):
    """An image in a message, and its path in the original request."""

    url: str
    detail: str | None
    path: str


class Translation:
    """Builds a chat completion. Each part is added with its `path` in the original request, for error messages."""

    def __init__(self, given: Json, own_fields: tuple[str, ...], messages_path: str) -> None:
        shared = (given.keys() & _CHAT_FIELDS).difference(own_fields)
        self.fields = {name: given[name] for name in shared if given[name] is not None}
        # The rest of the request, for the API itself to read.
        self.own = {name: value for name, value in given.items() if name not in shared}
        self.messages: list[Json] = []
        self._tools: list[Json] = []
        self._paths, self._time_slice = {"messages": messages_path}, TimeSlice()
        for name, neutral in _NEUTRAL.items():
            if self.fields.pop(name, neutral) != neutral:
                raise RequestError("is supported only in chat completions", name)

    async def each(self, items: object, path: str) -> AsyncIterator[tuple[Json, str]]:
        """Yields each object of a list with its path, and lets other tasks run during a long one."""
        if not isinstance(items, list):
            raise RequestError("must be a list", path)
        for place, item in enumerate(items):
            if not isinstance(item, dict):
                raise RequestError("must be an object", f"{path}[{place}]")
            await self._time_slice.renew()
            yield item, f"{path}[{place}]"

    def set(self, name: str, value: object, path: str) -> None:
        if value is not None:
            self.fields[name], self._paths[name] = value, path

    def set_schema(self, schema: Json, path: str) -> None:
        self.set("response_format", {"type": "json_schema", "json_schema": {"schema": schema}}, path)

    def add_message(self, role: str, parts: Sequence[str | Image], path: str, **more: object) -> None:
        self._paths[own := f"messages[{len(self.messages)}]"] = path
        images = {f"{own}.content[{place}]": part.path for place, part in enumerate(parts) if isinstance(part, Image)}
        self._paths |= images
        content = list(map(_chat_part, parts)) if images or len(parts) > 1 else "".join(map(str, parts))
        self.messages.append({"role": role, "content": content, **more})

    def add_assistant(self, thoughts: list[str], texts: list[str], calls: list[Json], path: str) -> None:
        """Adds one turn of the assistant. Its pieces are joined just as the model wrote them."""
        more = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
        self.add_message("assistant", ["".join(texts)], path, **{key: value for key, value in more.items() if value})

    def add_tool(self, name: str, description: str, schema: Json | None, strict: bool, path: str, key: str) -> None:
        """Adds a function. The original has its schema under `key`."""
        place = f"tools[{len(self._tools)}]"
        self._paths |= {place: path, f"{place}.function.name": f"{path}.name"}
        self._paths[f"{place}.function.parameters"] = f"{path}.{key}"
        # A template would print an empty or false value in the prompt, so those are left out.
        more = {"description": description, "parameters": schema, "strict": strict}
        function = {"name": name} | {key: value for key, value in more.items() if value}
        self._tools.append({"type": "function", "function": function})

    def request(self) -> ChatCompletionRequest:
        fields = self.fields | {"messages": self.messages, "tools": self._tools}
        choice = fields.get("tool_choice")
        if isinstance(choice, dict):
            choice = choice["allowed_tools"]["mode"] if "allowed_tools" in choice else "required"
        # Agents send their final answer's format with every turn. Chat completions refuse it beside a forced call.
        if choice == "required":
            fields.pop("response_format", None)
        try:
            return ChatCompletionRequest.parse(fields)
        except RequestError as error:
            raise self.rename(error) from None

    def rename(self, error: ServingError) -> ServingError:
        """The same error, with a chat completion's field named by its path in the original request."""
        head = _FIELD_OR_ITEM.match(error.field)
        assert head
        path = self._paths.get(error.field) or self._paths.get(head[0], error.field)
        return error.with_field_names({error.field: path})


def _chat_part(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.url, "detail": part.detail}}


def function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
