"""`/v1/messages` and `/v1/messages/count_tokens`."""

from aiohttp import web

from octavo.services.gateway.http.apis import STATE, Api, read_chat
from octavo.services.gateway.http.bodies import json_response
from octavo.services.gateway.http.replies import send_reply
from octavo.services.serving.anthropic import completions
from octavo.services.serving.anthropic.events import error_body

routes = web.RouteTableDef()


@routes.post("/v1/messages")
async def create(request: web.Request) -> web.StreamResponse:
    return await send_reply(request, await completions.create(request.app[STATE].registry, await read_chat(request)))


@routes.post("/v1/messages/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    return json_response(await completions.count_tokens(request.app[STATE].registry, await read_chat(request)))


API = Api(routes, ("/v1/messages",), error_body)
