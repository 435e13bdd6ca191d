"""DeepSpeed-MII's REST routes."""

import asyncio

from aiohttp import web

from octavo.protocol import limits
from octavo.protocol.client.mii import Call
from octavo.protocol.errors import RequestError, UnknownModelError
from octavo.protocol.messages.control import CloseHttp
from octavo.services.gateway.http.apis import STATE, Api, is_healthy
from octavo.services.gateway.http.bodies import json_response, read_object
from octavo.services.gateway.security.origins import refuse_links
from octavo.services.serving.errors import StatusError

routes = web.RouteTableDef()

_TERMINATE_DELAY_S = 1.0


@routes.post("/mii/{name:.+}")
async def generate(request: web.Request) -> web.Response:
    """The path names one of the models, or else the deployment, which means its first."""
    state, name = request.app[STATE], request.match_info["name"]
    settings, named = state.actor.settings, state.registry.get(name)
    if name != settings.name and not named:
        raise UnknownModelError(f"the deployment here is {settings.name!r}, and not {name[:200]!r}")
    keywords = await read_object(request)
    call = Call(keywords.pop("prompts", None), keywords, settings.mii)
    if len(call.prompts) > limits.PROMPTS_PER_REQUEST:
        raise RequestError(f"has {len(call.prompts)} prompts, and the limit is {limits.PROMPTS_PER_REQUEST}", "prompts")
    async with state.registry.use(named.name if named else None) as (model, _):
        return json_response([response.to_msg_dict() for response in await call.generate(model.connection)])


@routes.get("/healthz")
async def health(request: web.Request) -> web.Response:
    healthy = await is_healthy(request)
    return web.Response(text="ok" if healthy else "unavailable", status=200 if healthy else 503)


@routes.get("/terminate", allow_head=False)
async def terminate(request: web.Request) -> web.Response:
    """Closes the HTTP port. Only `mii.serve` enables this, since any client could otherwise close it for all."""
    actor = request.app[STATE].actor
    if not actor.settings.mii.terminate_route:
        raise StatusError("only a deployment started by mii.serve has this route. Use `octavo stop`", 403)
    refuse_links(request)
    asyncio.get_running_loop().call_later(_TERMINATE_DELAY_S, actor.control.send, CloseHttp())
    return web.Response(text="Shutting down RESTful API gateway server")


API = Api(routes, ("/mii", "/healthz", "/terminate"), lambda error: {"message": str(error)})
