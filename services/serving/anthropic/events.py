"""Writes an answer as the Messages API's events and message, and an error in its shape."""

import secrets

from octavo.protocol.errors import RequestError, ServingError
from octavo.protocol.logs import TRACE
from octavo.services.serving.agents.arguments import MemberStream
from octavo.services.serving.agents.blocks import Block, BlockWriter, pack_reasoning
from octavo.services.serving.anthropic.requests import MessagesRequest
from octavo.services.serving.errors import status_code
from octavo.services.serving.json_encoding import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# The type of each kind of block's deltas, and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ServingError) -> Json:
    details = {"type": _ERROR_TYPES.get(status_code(error), "invalid_request_error"), "message": str(error)}
    trace = TRACE.get(None)
    return {"type": "error", "error": details, "request_id": trace and trace.request_id}


class MessageWriter(BlockWriter):
    def __init__(self, request: MessagesRequest, model_name: str, max_length: int) -> None:
        super().__init__(f"msg_{secrets.token_hex(16)}")
        self._request, self._max_length = request, max_length
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model_name}
        self._content: list[Json] = []
        self._input = MemberStream()

    def begin(self) -> None:
        """The share of the prompt that is cached is not known yet, so `message_delta` corrects the usage."""
        start: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        self._events.append({"type": "message_start", "message": self._head | start})

    def keep_alive(self) -> None:
        self._events.append({"type": "ping"})
        if self._block:  # Anthropic's clients hide pings from the agent, so an empty delta resets its idle timer
            self._delta(self._block, "")

    def fail(self, error: ServingError) -> None:
        self._events.append(error_body(error))

    def describe_overflow(self, error: ServingError, max_prompt_tokens: int) -> ServingError:
        if error.prompt_tokens <= max_prompt_tokens:
            return RequestError(f"prompt is too long: it {error.reason}")
        return RequestError(f"prompt is too long: {error.prompt_tokens} tokens > {max_prompt_tokens} maximum")

    def _open(self, block: Block) -> None:
        empty: Json = {"type": "text", "text": ""}
        if block.kind == "reasoning":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "call":
            empty = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
            self._input = MemberStream()
        self._content.append(dict(empty))
        self._events.append({"type": "content_block_start", "index": block.index, "content_block": empty})

    def _extend(self, block: Block, text: str) -> None:
        if block.kind == "call":
            members = self._input.feed(text)
            text = text if block.name in self._request.eager_tools else members
        if text and not (block.kind == "reasoning" and self._request.omits_thinking):
            self._delta(block, text)

    def _delta(self, block: Block, text: str) -> None:
        kind, key = _DELTAS[block.kind]
        self._events.append({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}})

    def _close(self, block: Block, is_cut: bool) -> None:
        content, text = self._content[-1], block.text
        if block.kind == "text":
            content["text"] = text
        elif block.kind == "reasoning":
            content |= {"thinking": "" if self._request.omits_thinking else text, "signature": pack_reasoning(text)}
            signed = {"type": "signature_delta", "signature": content["signature"]}
            self._events.append({"type": "content_block_delta", "index": block.index, "delta": signed})
        else:
            rest, content["input"] = self._input.close(text), self._input.value
            if block.name not in self._request.eager_tools:
                self._delta(block, rest)
        self._events.append({"type": "content_block_stop", "index": block.index})

    async def _finish(self) -> None:
        reason = self._stop_reason()
        ending = {
            "stop_reason": reason,
            "stop_sequence": self.outcome.stop_string if reason == "stop_sequence" else None,
        }
        self.whole = self._head | {"content": self._content, **ending, "usage": self._usage()}
        self._events += [{"type": "message_delta", "delta": ending, "usage": self._usage()}, {"type": "message_stop"}]

    def _stop_reason(self) -> str:
        outcome, fields = self.outcome, self._request.chat.fields
        if outcome.finish_reason == "length":
            is_full = outcome.prompt_tokens + outcome.output_tokens >= self._max_length
            was_asked = outcome.output_tokens == fields.get("max_tokens")
            return "model_context_window_exceeded" if is_full and not was_asked else "max_tokens"
        # The model's own stop strings end its turn.
        if outcome.stop_string and outcome.stop_string in fields.get("stop", ()):
            return "stop_sequence"
        return "tool_use" if outcome.finish_reason == "tool_calls" else "end_turn"

    def _usage(self) -> Json:
        """Here, unlike in OpenAI's APIs, `input_tokens` leaves out the cached ones."""
        outcome = self.outcome
        return {
            "input_tokens": outcome.prompt_tokens - outcome.cached_tokens,
            "cache_read_input_tokens": outcome.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": outcome.output_tokens,
            "output_tokens_details": {"thinking_tokens": outcome.reasoning_tokens},
        }
