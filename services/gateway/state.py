"""What every route can reach."""

from dataclasses import dataclass

from aiohttp import web

from octavo.connection import Connection
from octavo.protocol.actor import Actor


@dataclass(frozen=True)
class Cluster:
    actor: Actor
    connection: Connection


CLUSTER = web.AppKey("cluster", Cluster)
