"""What every route can reach."""

from dataclasses import dataclass

from aiohttp import web

from octavo.connection import Connection
from octavo.protocol.actor import Actor
from octavo.protocol.adapter_store import AdapterStore


@dataclass(frozen=True)
class Cluster:
    actor: Actor
    connection: Connection
    store: AdapterStore


CLUSTER = web.AppKey("cluster", Cluster)
