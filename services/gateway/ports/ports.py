"""A gateway's HTTP and gRPC ports, which it has to itself or shares with the other gateways."""

import asyncio
import socket
import ssl
import sys
from collections.abc import Callable
from typing import Any

from octavo.protocol import limits
from octavo.protocol.actor import Actor
from octavo.protocol.errors import StartupError
from octavo.protocol.transport.addresses import make_address
from octavo.services.gateway.http.apis import GatewayState
from octavo.services.gateway.monitoring.tracker import RequestTracker, send_timeout_ms
from octavo.services.gateway.ports.balancer import Balancer
from octavo.services.gateway.ports.relay import Relay
from octavo.services.gateway.security.auth import ApiKey


class Ports:
    def __init__(self, actor: Actor) -> None:
        self._actor, self._memory, settings = actor, actor.shared_memory, actor.settings
        self._listener: socket.socket | None = None
        if actor.listen_fd is not None:
            self._listener = socket.socket(fileno=actor.listen_fd)
        elif settings.port is not None:
            self._listener = socket.create_server((settings.host, settings.port))
        self.host: str = self._listener.getsockname()[0] if self._listener else settings.host
        self._balancers: list[Balancer] = []
        self._http: asyncio.Server | None = None
        self._grpc: Any = None
        self._relay: Relay | None = None

    async def open_http(
        self, make_protocol: Callable[[], asyncio.Protocol], count_open: Callable[[], int], tls: ssl.SSLContext | None
    ) -> None:
        if (listener := self._listener) is None:
            return
        self._limit_sending(listener)
        if self._memory.processes > 1:
            loads = self._memory.gauge("http_connections")
            self._balancers.append(Balancer(listener, loads, self._memory.number, make_protocol, count_open, tls))
        else:
            loop = asyncio.get_running_loop()
            self._http = await loop.create_server(make_protocol, sock=listener, backlog=limits.LISTEN_BACKLOG, ssl=tls)

    async def open_grpc(self, state: GatewayState, key: ApiKey, tracker: RequestTracker) -> None:
        actor = self._actor
        if (port := actor.settings.grpc_port) is None:
            return
        try:
            from octavo.services.gateway.triton import grpc_server
        except ImportError as error:
            raise StartupError(f"--grpc-port needs the extra [grpc] ({error})") from None
        if actor.grpc_fd is None:
            self._grpc = await grpc_server.start(make_address(actor.settings.host, port), state, key, tracker)
            return
        self._relay = relay = Relay(actor.folder.path, actor.number)
        self._grpc = await grpc_server.start(relay.grpc_address, state, key, tracker)
        self._limit_sending(listener := socket.socket(fileno=actor.grpc_fd))
        loads = self._memory.gauge("grpc_connections")
        balancer = Balancer(listener, loads, self._memory.number, relay.make_protocol, lambda: len(relay.clients))
        self._balancers.append(balancer)

    def publish_loads(self) -> None:
        for balancer in self._balancers:
            balancer.publish()

    def stop_accepting(self) -> None:
        while self._balancers:
            self._balancers.pop().close()
        if self._http:
            self._http.close()

    async def stop_grpc(self, grace_s: float) -> None:
        if self._grpc:
            await self._grpc.stop(grace_s)
        if self._relay:
            await self._relay.wait_until_closed(grace_s)

    def _limit_sending(self, listener: socket.socket) -> None:
        """Connections inherit the limit, and the kernel then drops one whose reader takes nothing."""
        if sys.platform == "linux":
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, send_timeout_ms(self._actor.settings))
