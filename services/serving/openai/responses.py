"""Builds OpenAI's responses: whole, in chunks, and for errors."""

import secrets
import time
from collections.abc import Callable
from typing import ClassVar

import msgspec
from msgspec import UNSET, UnsetType

from octavo.protocol.errors import ServingError
from octavo.protocol.messages.logprobs import Logprobs, ScoredToken, TokenLogprobs
from octavo.protocol.messages.requests import Accepted, Delta, Finished, Reason, ToolCallDelta, Update
from octavo.services.serving.errors import MissingError, is_context_overflow
from octavo.services.serving.json_encoding import Json, LongArray
from octavo.services.serving.openai.requests import ChatCompletionRequest, OpenAIRequest, StreamOptions

_TYPES = {"invalid": "invalid_request_error", "unknown": "invalid_request_error", "overloaded": "rate_limit_error"}


def _name(token: ScoredToken) -> str:
    """A token's text. Part of a character is written as bytes, so that two such tokens never look the same."""
    try:
        return token.utf8.decode() or f"token_id:{token.id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)


def _chars_begun(entry: TokenLogprobs) -> int:
    """Counts the bytes that start a character, so that one spread over several tokens counts once."""
    return 0 if entry.skipped else sum(byte & 0xC0 != 0x80 for byte in entry.chosen.utf8)


class Choice(msgspec.Struct, gc=False):
    """It has one of `text`, `delta` and `message`. Unset fields are left out of the JSON."""

    index: int
    text: str | UnsetType = UNSET
    delta: Json | UnsetType = UNSET
    message: Json | UnsetType = UNSET
    logprobs: Json | None = None
    finish_reason: Reason | None = None
    token_ids: list[int] | UnsetType = UNSET
    score: float | UnsetType = UNSET
    truncated_tokens: int | UnsetType = UNSET


class Response(msgspec.Struct, gc=False):
    """A whole response, or one chunk of a stream."""

    id: str
    created: int
    model: str
    # TGI's own client cannot read a response without one.
    system_fingerprint: str
    object: str
    choices: list[Choice] | LongArray
    usage: Json | UnsetType | None


class ResponseBuilder:
    """Builds one request's response. A choice's index counts through the prompts, `n` to each."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAIRequest, model: str) -> None:
        self._body = body
        self.id = f"{self.id_prefix}-{body.request_id or secrets.token_hex(16)}"
        self._head = self.id, int(time.time()), model, "octavo", self.chunk_object if body.stream else self.whole_object
        stream_options = body.stream_options or StreamOptions()
        self._final_usage, self._continuous_usage = stream_options.include_usage, stream_options.continuous_usage_stats
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = self._reasoning_tokens = 0
        self._text_offsets: dict[int, int] = {}
        self._whole_choices: dict[int, Choice | msgspec.Raw] = {}

    def count(self, update: Update) -> None:
        if isinstance(update, Accepted):
            self._prompt_tokens += update.prompt_tokens
        elif isinstance(update, Finished):
            self._cached_tokens += update.cached_tokens

    def keep(self, prompt_index: int, delta: Delta) -> None:
        """Keeps a choice for `whole`. It is encoded now to save memory, unless its logprobs are still packed."""
        choice = self._choice(prompt_index, delta)
        is_packed = delta.logprobs.packed
        self._whole_choices[choice.index] = choice if is_packed else msgspec.Raw(msgspec.json.encode(choice))

    def whole(self) -> Response:
        choices = LongArray([self._whole_choices.pop(index)] for index in sorted(self._whole_choices))
        return Response(*self._head, choices, self._usage())

    def chunk(self, prompt_index: int, delta: Delta) -> Response:
        choices = [self._choice(prompt_index, delta)]
        if self._continuous_usage:
            return Response(*self._head, choices, self._usage())
        return Response(*self._head, choices, None if self._final_usage else UNSET)

    def usage_chunks(self) -> list[Response]:
        return [Response(*self._head, [], self._usage())] if self._final_usage else []

    def _choice(self, prompt_index: int, delta: Delta) -> Choice:
        body = self._body
        choice = self._content(index := prompt_index * body.num_return_sequences + delta.choice, delta)
        self._completion_tokens += len(delta.token_ids)
        if delta.finish_reason:
            choice.finish_reason = delta.short_reason
            self._reasoning_tokens += delta.reasoning_tokens
        if body.return_token_ids:
            choice.token_ids = delta.token_ids
        if delta.score is not None:
            choice.score = delta.score
        if body.truncate_prompt_tokens:
            choice.truncated_tokens = delta.truncated_tokens
        if (entries := delta.logprobs).latest or entries.packed:  # `if entries` would cost a call for each token
            choice.logprobs = self._logprobs(entries, offset_chars := self._text_offsets.get(index, 0))
            if body.stream:
                self._text_offsets[index] = offset_chars + sum(map(_chars_begun, entries))
        return choice

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        if self._reasoning_tokens:
            usage["completion_tokens_details"] = {"reasoning_tokens": self._reasoning_tokens}
        return usage

    def _listed(self, describe: Callable[[TokenLogprobs], object], entries: Logprobs) -> list[object] | LongArray:
        if entries.packed and not self._body.stream:
            return LongArray.mapping(describe, entries.batches())
        return list(map(describe, entries))

    def _content(self, index: int, delta: Delta) -> Choice:
        raise NotImplementedError

    def _logprobs(self, entries: Logprobs, offset_chars: int) -> Json:
        raise NotImplementedError


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, delta: Delta) -> Choice:
        return Choice(index, delta.text)

    def _logprobs(self, entries: Logprobs, offset_chars: int) -> Json:
        def next_offset(entry: TokenLogprobs) -> int:
            nonlocal offset_chars
            start, offset_chars = offset_chars, offset_chars + _chars_begun(entry)
            return start

        def by_name(entry: TokenLogprobs) -> dict[str, float] | None:
            return {_name(one): one.logprob for one in (*entry.top, entry.chosen)} if entry.scored else None

        return {
            "tokens": self._listed(lambda entry: _name(entry.chosen), entries),
            "token_logprobs": self._listed(lambda entry: entry.chosen.logprob if entry.scored else None, entries),
            "top_logprobs": self._listed(by_name, entries),
            "text_offset": self._listed(next_offset, entries),
        }


class ChatResponseBuilder(ResponseBuilder):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: OpenAIRequest, model: str) -> None:
        super().__init__(body, model)
        assert isinstance(body, ChatCompletionRequest)
        self._may_call, self._include_reasoning = body.stream and body.tools, body.include_reasoning
        self._started: set[int] = set()

    def _content(self, index: int, delta: Delta) -> Choice:
        if first := index not in self._started:
            self._started.add(index)
        message: Json = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
        if not delta.text and (delta.calls or self._may_call):  # an answer of tool calls alone has no content
            message = {"role": "assistant", "content": None} if first else {}
        if delta.reasoning and self._include_reasoning:  # clients know one name or the other
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = list(map(self._call, delta.calls))
        return Choice(index, delta=message) if self._body.stream else Choice(index, message=message)

    def _call(self, piece: ToolCallDelta) -> Json:
        call: Json = {"index": piece.index} if self._body.stream else {}
        if not piece.name:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": piece.id, "type": "function", "function": function}

    def _logprobs(self, entries: Logprobs, offset_chars: int) -> Json:
        def describe(token: ScoredToken) -> Json:
            return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.utf8)}

        def with_alternatives(entry: TokenLogprobs) -> Json:
            return describe(entry.chosen) | {"top_logprobs": list(map(describe, entry.top))}

        return {"content": self._listed(with_alternatives, entries)}


def error_body(error: ServingError) -> Json:
    code: str = "model_not_found" if error.kind == "unknown" else error.kind
    if isinstance(error, MissingError):
        code = error.code
    elif is_context_overflow(error):
        code = "context_length_exceeded"
    kind = _TYPES.get(error.kind, "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.field or None, "code": code}}
