"""Gets one row's answer from a deployment."""

import asyncio
import json
import logging
import random
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from octavo.protocol import limits
from octavo.protocol.client.keywords import Keywords, make_options
from octavo.protocol.conversion import without_nulls
from octavo.protocol.errors import GenerationError, OverloadedError, RequestError, ServingError, UnavailableError
from octavo.protocol.messages.requests import Chat, Delta, Finished
from octavo.services.batch.inputs import PRIORITY, RESPONSES_URL, Row
from octavo.services.batch.pooling import Pooler
from octavo.services.serving import json_encoding
from octavo.services.serving.errors import check_body_size
from octavo.services.serving.generation import GenerationRequest, generate
from octavo.services.serving.images import chat_body_bytes
from octavo.services.serving.json_parsing import parse_object
from octavo.services.serving.models import ModelRegistry, ServedModel, generates
from octavo.services.serving.openai import completions
from octavo.services.serving.openai.requests import OpenAIRequest
from octavo.services.serving.pooling import answers as pooling
from octavo.services.serving.responses import completions as responses
from octavo.services.serving.responses.store import MemoryStore

log = logging.getLogger(__name__)

_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "choice": "choice"}
_RETRY_S = 0.5
_UNAVAILABLE_TIMEOUT_S = 120


@dataclass
class Choice:
    text: str = ""
    finish_reason: str | None = None
    # Whatever else an OpenAI choice has, such as its scores.
    details: dict[str, Any] = field(default_factory=dict)
    reasoning: str = ""


@dataclass
class Answer:
    choices: list[Choice] = field(default_factory=lambda: [Choice()])
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # The reply to an OpenAI request.
    body: dict[str, Any] | None = None
    error: ServingError | None = None
    # What a plain row has in place of a choice, if the model embeds or classifies.
    pooled: dict[str, Any] | None = None


class Answerer:
    def __init__(
        self,
        registry: ModelRegistry,
        model: ServedModel,
        keywords: Keywords,
        system: str | None,
        raw: bool,
        pooler: Pooler,
    ) -> None:
        """`model` answers the rows that name none."""
        self._model, self._registry, self._pooler = model, registry, pooler
        self._keywords: Keywords = {"priority": PRIORITY, **keywords}
        self._chats = model.info.has_chat_template and not raw
        self._opening = [] if system is None else [{"role": "system", "content": system}]

    async def answer(self, row: Row) -> Answer:
        answer = await self._retry(row)
        answer.pooled = answer.pooled or self._pooler.blank
        return answer

    async def _retry(self, row: Row) -> Answer:
        """A full queue or a restart is not the row's fault, so it is retried and never recorded."""
        if row.fault:
            return Answer(error=row.fault)
        deadline_s = None
        while True:
            try:
                if row.body is None:
                    return await (self._pool(row) if self._pooler.blank else self._generate(row))
                return await (self._post_pooling if row.url in pooling.ENDPOINTS else self._post)(row.url, row.body)
            except OverloadedError:
                deadline_s = None
            except UnavailableError:
                if time.monotonic() > (deadline_s := deadline_s or time.monotonic() + _UNAVAILABLE_TIMEOUT_S):
                    raise
            except ServingError as error:
                return Answer(error=error)
            except Exception as error:  # or the same row would end every attempt to resume
                log.exception("line %d failed", row.line)
                return Answer(error=GenerationError(f"internal error: {type(error).__name__}"))
            await asyncio.sleep(random.uniform(0.1, 1) * _RETRY_S)  # or rows that were refused together collide again

    async def _generate(self, row: Row) -> Answer:
        prompt = Chat([*self._opening, {"role": "user", "content": row.prompt}]) if self._chats else row.prompt
        options = make_options({**self._keywords, "untrusted_spans": None if self._chats else row.cell_spans})
        answer = Answer()
        async with generate(self._model, GenerationRequest([prompt], options)) as group:
            for event in [event async for events in group for event in events]:
                if isinstance(event, Delta):
                    answer.choices = [Choice(event.text, event.short_reason, reasoning=event.reasoning)]
                    answer.completion_tokens = len(event.token_ids)
                elif isinstance(event, Finished):
                    answer.prompt_tokens = event.prompt_tokens
        return answer

    async def _pool(self, row: Row) -> Answer:
        result, tokens = await self._pooler.answer(row.prompt)
        return Answer(prompt_tokens=tokens, pooled=result)

    async def _post_pooling(self, url: str, given: dict[str, Any]) -> Answer:
        kind = pooling.ENDPOINTS[url]
        request = kind.parse(await _checked(self._pooler.with_flags(kind.task, without_nulls(given)), kind.id_field))
        content, result = await pooling.answer(self._registry, request)
        reply = msgspec.json.decode(await json_encoding.encode(content))
        details = {name: reply[name] for name in ("data", "results") if name in reply}
        return Answer([Choice(details=details)], result.prompt_tokens, body=reply)

    async def _post(self, url: str, given: dict[str, Any]) -> Answer:
        """Answers an OpenAI request. The command's flags supply what the body leaves out."""
        body = without_nulls(given)
        flags = {OpenAIRequest.api_names.get(name, name): value for name, value in self._keywords.items()}
        constraint = {theirs: flags.pop(ours) for ours, theirs in _CONSTRAINTS.items() if ours in flags}
        has_format = "response_format" in body or (isinstance(text := body.get("text"), dict) and text.get("format"))
        if constraint and not (has_format or any(name.startswith("guided_") for name in body)):
            flags["structured_outputs"] = constraint
        if "max_completion_tokens" in body:
            flags.pop("max_tokens", None)
        if not self._registry.is_single and generates(self._model.info):
            flags["model"] = ":".join(filter(None, (self._model.name, self._keywords.get("adapter"))))
        if "model" in flags and body.get("model") in [*self._model.settings.model_names]:
            del body["model"]
        given = await _checked(flags | body, max_bytes=chat_body_bytes(self._registry))
        if url == RESPONSES_URL:
            return await self._respond(given)
        request = completions.ENDPOINTS[url].parse(given)
        async with completions.start(self._registry, request) as completion:
            reply = msgspec.json.decode(await json_encoding.encode(await completion.whole()))
        usage = reply["usage"]
        return Answer([*map(_choice, reply["choices"])], usage["prompt_tokens"], usage["completion_tokens"], reply)

    async def _respond(self, given: dict[str, Any]) -> Answer:
        """Answers a Responses request. Rows run in any order, so none is stored for another to follow."""
        reply = await responses.create(self._registry, MemoryStore(max_bytes=0, lifetime_s=0), given)
        response = msgspec.json.decode(await json_encoding.encode(await reply.whole()))
        usage = response["usage"]
        return Answer([_response_choice(response)], usage["input_tokens"], usage["output_tokens"], response)


async def _checked(
    body: dict[str, Any], id_field: str = "prompt", max_bytes: int = limits.BODY_BYTES
) -> dict[str, Any]:
    """Holds a body to the limits of one that comes over HTTP, such as its size, its depth and valid Unicode."""
    try:
        content = json.dumps(body, ensure_ascii=False).encode(errors="surrogatepass")
    except RecursionError:
        raise RequestError("is nested too deeply", "body") from None
    check_body_size(len(content), max_bytes)
    return await parse_object(content, id_field=id_field)


def _choice(given: dict[str, Any]) -> Choice:
    parts = given | given.get("message", {})
    default = ("index", "message", "role", "text", "content", "finish_reason", "reasoning", "reasoning_content")
    details = {name: value for name, value in parts.items() if name not in default and value is not None}
    text = parts.get("text") or parts.get("content") or ""
    return Choice(text, parts["finish_reason"], details, parts.get("reasoning", ""))


def _response_choice(response: dict[str, Any]) -> Choice:
    parts = [part for item in response["output"] for part in item.get("content", ())]
    text = "".join(part["text"] for part in parts if part["type"] == "output_text")
    reasoning = "".join(part["text"] for part in parts if part["type"] == "reasoning_text")
    calls = [item for item in response["output"] if "call_id" in item]
    reason = "length" if response["status"] == "incomplete" else "tool_calls" if calls else "stop"
    return Choice(text, reason, {"tool_calls": calls} if calls else {}, reasoning)
