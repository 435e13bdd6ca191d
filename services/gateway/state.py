"""What every route can reach."""

import asyncio
from dataclasses import dataclass

from aiohttp import web

from octavo.connection import Connection
from octavo.protocol.actor import Actor
from octavo.protocol.adapter_store import AdapterStore
from octavo.protocol.control import Status
from octavo.protocol.errors import UnavailableError

_ANSWER_TIMEOUT_S = 5


@dataclass(frozen=True)
class Cluster:
    actor: Actor
    connection: Connection
    store: AdapterStore

    async def status(self) -> Status | None:
        """It travels as a request does, through the tokenizer and the scheduler, so an answer shows that both work."""
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                return await self.connection.status()
        except (UnavailableError, TimeoutError):
            return None

    async def is_healthy(self) -> bool:
        """Whether a request could be served now."""
        status = await self.status()
        return bool(status and status.load.kv_pages)


CLUSTER = web.AppKey("cluster", Cluster)
