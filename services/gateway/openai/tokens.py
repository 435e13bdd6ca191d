"""vLLM's `/tokenize` and `/detokenize`. TGI has the first path too, and hands over the bodies that are not its own."""

from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from octavo.protocol import limits
from octavo.protocol.conversion import parse, without_nulls
from octavo.protocol.errors import RequestError, ServingError
from octavo.protocol.logs import TRACE, loggable_reason
from octavo.protocol.messages.requests import Chat, Options
from octavo.services.gateway.http.apis import STATE, error_response
from octavo.services.gateway.http.bodies import json_response, read_object
from octavo.services.serving.errors import status_code
from octavo.services.serving.images import with_images
from octavo.services.serving.json_encoding import LongArray
from octavo.services.serving.models import ServedModel
from octavo.services.serving.openai.responses import error_body

routes = web.RouteTableDef()


class _Text(msgspec.Struct, kw_only=True):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _Messages(msgspec.Struct, kw_only=True):
    model: str | None = None
    messages: list[dict[str, Any]]
    add_special_tokens: bool = False
    return_token_strs: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}


class _Tokens(msgspec.Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


B = TypeVar("B", bound=msgspec.Struct)


def _use_model(request: web.Request, name: object) -> AbstractAsyncContextManager[ServedModel]:
    """The model that a request names. `_parse` checks the name's type."""
    return request.app[STATE].registry.use_base(name if isinstance(name, str) else None)


def _parse(given: dict[str, Any], kind: type[B]) -> B:
    given = without_nulls(given)
    if unknown := sorted(given.keys() - set(kind.__struct_fields__)):
        raise RequestError("is not a field that Octavo supports here", unknown[0][:100])
    return parse(given, kind)


def is_for_vllm(given: dict[str, Any]) -> bool:
    return "inputs" not in given and ("prompt" in given or "messages" in given)


async def tokenize(request: web.Request, given: dict[str, Any]) -> web.Response:
    try:
        body: _Text | _Messages
        if given.get("messages") is None:
            body = _parse(given, _Text)
            texts, more = [body.prompt], {}
        else:
            body = _parse(given, _Messages)
            options = Options(tools=body.tools, chat_template_kwargs=body.chat_template_kwargs)
            options.reasoning_effort = body.reasoning_effort
            chat = Chat(body.messages, body.add_generation_prompt, body.continue_final_message)
            texts, more = [], {"chat": chat, "options": options}
        async with _use_model(request, body.model) as model:
            if "chat" in more:
                more["chat"] = await with_images(more["chat"], model)
            max_length, with_names = model.info.max_length, body.return_token_strs
            [found] = await model.connection.tokenize(texts, body.add_special_tokens, with_names=with_names, **more)
    except ServingError as error:  # the path's errors would otherwise take TGI's shape
        TRACE.get().fail(error.kind, loggable_reason(error.info()))
        return error_response(error_body(error), status_code(error))
    names = LongArray.of(found.names) if body.return_token_strs else None
    counted = {"count": len(found.token_ids), "max_model_len": max_length}
    return json_response(counted | {"tokens": LongArray.of(found.token_ids), "token_strs": names})


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    given = await read_object(request, has_id_lists=True)
    async with _use_model(request, given.get("model")) as model:
        limit = max(limits.TOKENS_TO_DECODE_FLOOR, model.info.max_length)
        # This comes before millions of ids are copied.
        if isinstance(tokens := given.get("tokens"), list) and len(tokens) > limit:
            raise RequestError(f"has length {len(tokens)}, and the limit is {limit}", "tokens")
        return json_response({"prompt": await model.connection.detokenize(_parse(given, _Tokens).tokens)})
