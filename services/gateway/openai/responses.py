"""`/v1/responses`, and the routes that read and delete a stored response."""

from aiohttp import web

from octavo.protocol.errors import RequestError
from octavo.services.gateway.http.apis import STATE, read_chat
from octavo.services.gateway.http.bodies import json_response
from octavo.services.gateway.http.replies import send_reply
from octavo.services.serving.responses import completions, input_items
from octavo.services.serving.responses.stored import StoredResponses

routes = web.RouteTableDef()


@routes.post("/v1/responses")
async def create(request: web.Request) -> web.StreamResponse:
    state = request.app[STATE]
    reply = await completions.create(state.registry, state.responses, await read_chat(request))
    return await send_reply(request, reply)


def _stored(request: web.Request) -> StoredResponses:
    return StoredResponses(request.app[STATE].responses, request.query.get("cache_salt"))


@routes.get("/v1/responses/{id}")
async def retrieve(request: web.Request) -> web.Response:
    if request.query.get("stream") == "true":
        raise RequestError("is not supported for a stored response", "stream")
    return json_response(await _stored(request).retrieve(request.match_info["id"]))


@routes.get("/v1/responses/{id}/input_items")
async def list_input_items(request: web.Request) -> web.Response:
    return json_response(await input_items.list_page(_stored(request), request.match_info["id"], request.query))


@routes.delete("/v1/responses/{id}")
async def delete(request: web.Request) -> web.Response:
    return json_response(await _stored(request).delete(request.match_info["id"]))
