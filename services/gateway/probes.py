"""`/health`, `/live` and `/status`."""

import asyncio

from aiohttp import web

from octavo.protocol.control import Load, Status
from octavo.protocol.errors import UnavailableError
from octavo.services.gateway.bodies import json_reply
from octavo.services.gateway.state import CLUSTER, Cluster

routes = web.RouteTableDef()

_ANSWER_TIMEOUT_S = 5


async def _ask_status(cluster: Cluster) -> Status | None:
    """It travels as a request does, through the tokenizer and the scheduler, so an answer shows that both work."""
    try:
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            return await cluster.connection.status()
    except (UnavailableError, TimeoutError):
        return None


@routes.get("/live")
async def live(request: web.Request) -> web.Response:
    return json_reply({"status": "live"})


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    status = await _ask_status(request.app[CLUSTER])
    if status and status.load.kv_pages:
        return json_reply({"status": "ready"})
    return json_reply({"status": "unavailable"}, 503)


@routes.get("/status")
async def status(request: web.Request) -> web.Response:
    cluster = request.app[CLUSTER]
    return json_reply((await _ask_status(cluster) or Status(0, Load(), cluster.actor.roster)).as_json())
