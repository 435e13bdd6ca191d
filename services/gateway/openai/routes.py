"""`/v1/completions`, `/v1/chat/completions` and `/v1/models`."""

import asyncio
import itertools
import time
from collections import Counter

from aiohttp import web

from octavo.protocol.errors import ServingError, UnknownModelError
from octavo.services.gateway.http import sse
from octavo.services.gateway.http.apis import STATE, Api, read_chat
from octavo.services.gateway.http.bodies import json_response, read_object
from octavo.services.gateway.openai import adapters, audio, responses, tokens
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.openai import completions
from octavo.services.serving.openai.responses import error_body

routes = web.RouteTableDef()
_STARTED_AT_S = int(time.time())


async def _model_cards(request: web.Request) -> list[Json]:
    """Lists the models and their adapters, and loads none. Where there are several, each card has the model's state."""
    registry, cards = request.app[STATE].registry, []
    models = registry.models
    if registry.is_single:
        registry.default.connection.require_serving()
        adapters = [await registry.default.connection.adapters()]
    else:
        adapters = await asyncio.gather(*(model.adapters() for model in models))
    uses = Counter(itertools.chain(*adapters, *(model.settings.model_names for model in models)))
    for model, names in zip(models, adapters, strict=True):
        max_length = model.last_info.max_length if model.last_info else model.settings.max_length
        card: Json = {"object": "model", "created": _STARTED_AT_S, "owned_by": "octavo", "max_model_len": max_length}
        card |= {} if registry.is_single else {"state": model.entry.state}
        cards += [{"id": name, **card} for name in (model.name, *model.settings.model_alias)]
        for name in names:
            cards.append({"id": name if uses[name] == 1 else f"{model.name}:{name}", **card, "parent": model.name})
    return cards


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    return json_response({"object": "list", "data": await _model_cards(request)})


@routes.get("/v1/models/{model:.+}")
async def get_model(request: web.Request) -> web.Response:
    name, cards = request.match_info["model"], await _model_cards(request)
    if card := next((card for card in cards if card["id"] == name), None):
        return json_response(card)
    if not (registry := request.app[STATE].registry).is_single:
        raise registry.unknown(name)
    raise UnknownModelError(f"{name[:200]!r} is not served here: the model is {cards[0]['id']!r}", "model")


@routes.post("/v1/completions")
@routes.post("/v1/chat/completions")
async def complete(request: web.Request) -> web.StreamResponse:
    read = read_object if request.path == "/v1/completions" else read_chat
    body = completions.ENDPOINTS[request.path].parse(await read(request))
    async with completions.start(request.app[STATE].registry, body) as completion:
        if not body.stream:
            return json_response(await completion.whole())
        # The headers wait until every prompt is accepted, so that a refusal is a real 4xx.
        await completion.group.wait_until_accepted()
        response = await sse.start(request)
        try:
            async for chunks in completion.chunks():
                await response.write(sse.events(chunks))
            ending = sse.events(completion.last_chunks) + b"data: [DONE]\n\n"
        except ServingError as error:
            ending = sse.events([error_body(error)])
        await response.write_eof(ending)
        return response


_ALL_ROUTES = [*routes, *responses.routes, *adapters.routes, *audio.routes, *tokens.routes]
API = Api(_ALL_ROUTES, ("/v1", "/detokenize"), error_body)
