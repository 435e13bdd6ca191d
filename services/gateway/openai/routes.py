"""`/v1/completions`, `/v1/chat/completions` and `/v1/models`."""

import contextlib
import time
from collections.abc import Iterator

from aiohttp import web

from octavo.connection import Exchange
from octavo.protocol import limits
from octavo.protocol.errors import RequestError, ServingError, UnknownModelError
from octavo.protocol.requests import Accepted, Delta, Finished, Update
from octavo.services.gateway.bodies import json_reply, read_object
from octavo.services.gateway.dialects import Dialect
from octavo.services.gateway.openai import adapters, tokens
from octavo.services.gateway.openai.errors import error_body, error_reply
from octavo.services.gateway.openai.replies import ChatReply, CompletionReply, Json, Reply
from octavo.services.gateway.openai.requests import Body, ChatBody, CompletionBody
from octavo.services.gateway.state import CLUSTER
from octavo.services.gateway.streams import event, start_events
from octavo.uploads import staged

routes = web.RouteTableDef()

_STARTED_AT_S = int(time.time())


async def _model_cards(request: web.Request) -> list[Json]:
    connection = request.app[CLUSTER].connection
    serving = connection.require_serving()
    card = {"object": "model", "created": _STARTED_AT_S, "owned_by": "octavo", "max_model_len": serving.max_length}
    bases = [{"id": name, **card} for name in (serving.model, *request.app[CLUSTER].actor.settings.model_alias)]
    return [*bases, *({"id": name, **card, "parent": serving.model} for name in await connection.adapters())]


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    return json_reply({"object": "list", "data": await _model_cards(request)})


@routes.get("/v1/models/{model:.+}")
async def get_model(request: web.Request) -> web.Response:
    name, cards = request.match_info["model"], await _model_cards(request)
    if card := next((card for card in cards if card["id"] == name), None):
        return json_reply(card)
    raise UnknownModelError(f"{name[:200]!r} is not served here: the model is {cards[0]['id']!r}", "model")


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    return await _generate(request, CompletionBody.parse(await read_object(request)), CompletionReply)


@routes.post("/v1/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    return await _generate(request, ChatBody.parse(await read_object(request)), ChatReply)


class _Answer:
    def __init__(self, exchange: Exchange, reply: Reply, choices: int) -> None:
        self._exchange, self._reply, self._choices_per_prompt = exchange, reply, choices

    async def whole(self) -> web.Response:
        choices: list[Json] = []
        while not self._exchange.over:
            choices += self._choices(await self._exchange.receive())
        return json_reply(self._reply.whole(choices))

    async def stream(self, request: web.Request) -> web.StreamResponse:
        # Headers wait until every prompt is accepted, so that a refusal is a real 4xx.
        updates = await self._exchange.accepted()
        response = await start_events(request)
        try:
            while True:
                if events := b"".join(event(self._reply.chunk(choice)) for choice in self._choices(updates)):
                    await response.write(events)
                if self._exchange.over:
                    break
                updates = await self._exchange.receive()
            ending = (event(self._reply.usage_chunk()) if self._reply.wants_usage else b"") + b"data: [DONE]\n\n"
        except ServingError as error:
            ending = event(error_body(error))
        await response.write_eof(ending)
        return response

    def _choices(self, updates: list[Update]) -> Iterator[Json]:
        for update in updates:
            if isinstance(update, Delta):
                first_index = self._exchange.places[update.id] * self._choices_per_prompt
                yield self._reply.choice(first_index + update.choice, update)
            elif isinstance(update, Accepted | Finished):
                self._reply.count(update)


async def _generate(request: web.Request, body: Body, reply_class: type[Reply]) -> web.StreamResponse:
    cluster = request.app[CLUSTER]
    serving = cluster.connection.require_serving()
    try:
        options, prompts = body.options(), body.prompts()
        options.adapter = None if body.model in cluster.actor.settings.model_names else body.model
        if len(prompts) > (most := min(limits.PROMPTS_PER_REQUEST, serving.max_waiting)):
            raise RequestError(f"has {len(prompts)} prompts, and the limit is {most}", "prompt")
        if body.lora and options.adapter is None:
            raise RequestError("needs model to be the id to keep it under", "lora")
        async with staged(cluster.store, body.lora.stage) if body.lora else contextlib.nullcontext() as upload:
            with Exchange(cluster.connection, len(prompts)) as exchange:
                for prompt in prompts:
                    exchange.submit(prompt, options, body.stream, upload)
                answer = _Answer(exchange, reply_class(body, body.model or serving.model), body.n)
                return await (answer.stream(request) if body.stream else answer.whole())
    except ServingError as error:
        raise error.respelled(body.field_names()) from None


DIALECT = Dialect([*routes, *adapters.routes, *tokens.routes], ("/v1", "/detokenize"), error_reply)
