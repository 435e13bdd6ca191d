"""Sends a reply of the Responses or Messages API, whole or as named events."""

import contextlib

from aiohttp import web

from octavo.services.gateway.http import sse
from octavo.services.gateway.http.bodies import json_response
from octavo.services.serving.agents.replies import Reply


async def send_reply(request: web.Request, reply: Reply) -> web.StreamResponse:
    if not reply.streams:
        return json_response(await reply.whole())
    async with contextlib.aclosing(reply.events()) as batches:
        # The headers wait for the first events, so that a refusal is a real 4xx.
        first = await anext(batches)
        response = await sse.start(request, keep_alive=lambda: sse.named_events(reply.keep_alive()))
        await response.write(sse.named_events(first))
        async for events in batches:
            if events:
                await response.write(sse.named_events(events))
    await response.write_eof()
    return response
