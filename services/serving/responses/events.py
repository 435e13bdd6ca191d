"""Writes an answer as the Responses API's events, items and response."""

import itertools
import secrets
import time

import msgspec

from octavo.protocol.errors import TRUNCATION_HINT, RequestError, ServingError
from octavo.services.serving.agents.arguments import INVALID_KEY, as_object
from octavo.services.serving.agents.blocks import Block, BlockWriter, pack_reasoning
from octavo.services.serving.errors import is_context_overflow
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.openai.responses import error_body
from octavo.services.serving.responses.requests import ResponsesRequest
from octavo.services.serving.responses.stored import StoredResponses, item_id
from octavo.services.serving.responses.tools import CUSTOM_ARGUMENT, TOOL_SEARCH

# For each kind of item: its type, how its id begins, and the event that adds to it.
_ITEMS = {
    "text": ("message", "msg", "response.output_text.delta"),
    "reasoning": ("reasoning", "rs", "response.reasoning_text.delta"),
    "function": ("function_call", "fc", "response.function_call_arguments.delta"),
    # The input of these two is known only once the call's arguments are whole.
    "custom": ("custom_tool_call", "ctc", ""),
    TOOL_SEARCH: ("tool_search_call", "tsc", ""),
}


class ResponseWriter(BlockWriter):
    # OpenAI reports an overlong prompt in the stream, and some releases of the Codex CLI look for it only there.
    streams_overflow = True

    def __init__(self, request: ResponsesRequest, model_name: str, stored: StoredResponses) -> None:
        super().__init__(f"resp_{secrets.token_hex(16)}")
        self._request, self._stored, self._numbers = request, stored, itertools.count()
        self._output: list[Json] = []
        # The open item's kind, and the fields by which an event names it.
        self._kind = ""
        self._place: Json = {}
        body, fields = request.body, request.chat.fields
        self._head: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "store": body.store,
            "background": False,
            "max_output_tokens": body.max_output_tokens,
            "temperature": fields.get("temperature"),
            "top_p": fields.get("top_p"),
            "tools": msgspec.Raw(msgspec.json.encode(body.tools)),
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": fields.get("parallel_tool_calls", True),
            "reasoning": {"effort": fields.get("reasoning_effort"), "summary": None},
            "text": body.text | {"format": body.text.get("format") or {"type": "text"}},
            "truncation": "disabled",
            "metadata": body.metadata,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        }

    def begin(self) -> None:
        self._emit("response.created", response=self._response("in_progress"))
        self.keep_alive()

    def keep_alive(self) -> None:
        self._emit("response.in_progress", response=self._response("in_progress"))

    def fail(self, error: ServingError) -> None:
        details = error_body(error)["error"]
        if not is_context_overflow(error):
            details["code"] = "rate_limit_exceeded" if error.kind == "overloaded" else "server_error"
        # The reference has the error's fields in the event itself, but OpenAI's clients raise only on `error`.
        self._emit("error", code=details["code"], message=details["message"], param=details["param"], error=details)
        self._emit("response.failed", response=self._response("failed") | {"error": details})

    def describe_overflow(self, error: ServingError, max_prompt_tokens: int) -> ServingError:
        reason = f"exceeds the context window: it {error.reason.removesuffix(TRUNCATION_HINT)}"
        if self._request.body.truncation == "auto":
            reason += '. truncation: "auto" is not supported, so shorten it yourself'
        return RequestError(reason, "input", error.prompt_tokens)

    def _emit(self, kind: str, **fields: object) -> None:
        self._events.append({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _response(self, status: str) -> Json:
        """The response so far. Some clients replace their own copy with it, so it has the open item too."""
        own_status = "in_progress" if status == "in_progress" else "incomplete"
        unfinished = [self._item(self._block, own_status)] if self._block else []
        return self._head | {"status": status, "output": [*self._output, *unfinished]}

    def _item(self, block: Block, status: str) -> Json:
        text, is_open = block.text, status == "in_progress"
        item: Json = {"type": _ITEMS[self._kind][0], "id": self._place["item_id"], "status": status}
        if block.kind == "text":
            return item | {"role": "assistant", "content": [_part(block)] if text else []}
        if block.kind == "reasoning":
            packed = None if is_open else pack_reasoning(text)
            return item | {"summary": [], "content": [_part(block)] if text else [], "encrypted_content": packed}
        item["call_id"] = block.call_id
        if self._kind == TOOL_SEARCH:
            arguments = {} if is_open else as_object(text)
            return item | {"execution": "client", "arguments": {INVALID_KEY: text} if arguments is None else arguments}
        target = self._request.tools.target(block.name)
        item |= {"name": target.name} | ({"namespace": target.namespace} if target.namespace else {})
        if self._kind == "custom":
            return item | {"input": "" if is_open else _custom_input(text)}
        return item | {"arguments": text}

    def _open(self, block: Block) -> None:
        self._kind = self._request.tools.target(block.name).type if block.kind == "call" else block.kind
        self._place = {"item_id": item_id(_ITEMS[self._kind][1], self.id, block.index), "output_index": block.index}
        self._emit("response.output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            self._place["content_index"] = 0
            self._emit("response.content_part.added", **self._place, part=_part(block))

    def _extend(self, block: Block, text: str) -> None:
        if kind := _ITEMS[self._kind][2]:
            event = {"type": kind, "sequence_number": next(self._numbers), **self._place, "delta": text}
            if block.kind == "text":
                event["logprobs"] = ()
            self._events.append(event)

    def _close(self, block: Block, is_cut: bool) -> None:
        item, place = self._item(block, "incomplete" if is_cut else "completed"), self._place
        if self._kind == "text":
            self._emit("response.output_text.done", **place, text=block.text, logprobs=())
        elif self._kind == "reasoning":
            self._emit("response.reasoning_text.done", **place, text=block.text)
        elif self._kind == "function":
            self._emit("response.function_call_arguments.done", **place, name=item["name"], arguments=block.text)
        elif self._kind == "custom":
            self._emit("response.custom_tool_call_input.delta", **place, delta=item["input"])
            self._emit("response.custom_tool_call_input.done", **place, input=item["input"])
        if block.kind != "call":
            self._emit("response.content_part.done", **place, part=_part(block))
        self._output.append(item)
        self._emit("response.output_item.done", output_index=block.index, item=item)

    async def _finish(self) -> None:
        outcome = self.outcome
        status = "incomplete" if outcome.finish_reason == "length" else "completed"
        self.whole = response = self._response(status)
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        response["usage"] = {
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": outcome.output_tokens,
            "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": outcome.prompt_tokens + outcome.output_tokens,
        }
        # It is saved before the client hears of its end, since the next request may follow at once.
        response["store"] = response["store"] and await self._stored.save(self._request.items, response)
        self._emit(f"response.{status}", response=response)


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """A custom tool's text. Arguments that hold none, or were cut short, are passed on for the tool to refuse."""
    text = (as_object(arguments) or {}).get(CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else arguments
