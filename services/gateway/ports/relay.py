"""Copies the bytes of gRPC's connections to and from a private socket of this gateway's own gRPC server.

That library cannot take a socket that is already open. It could share the port by SO_REUSEPORT, but so could any other
gRPC server of the same user, which has that option on by default and would silently get some of the connections.
"""

import asyncio
import secrets
import socket
import sys
from pathlib import Path
from typing import cast


class Relay:
    def __init__(self, folder: Path, number: int) -> None:
        if sys.platform == "linux":  # an abstract socket has no file for a cleaner of /tmp to delete
            name = f"octavo-grpc-{secrets.token_hex(16)}"
            self.path, self.grpc_address = f"\0{name}", f"unix-abstract:{name}"
        else:
            self.path = str(folder / f"grpc-{number}")
            self.grpc_address = f"unix:{self.path}"
        self.clients: set[_Client] = set()

    def make_protocol(self) -> asyncio.Protocol:
        return _Client(self)

    async def wait_until_closed(self, timeout_s: float) -> None:
        """Lets the last bytes of a server that has stopped reach its clients."""
        if self.clients:
            await asyncio.wait([client.closed for client in self.clients], timeout=timeout_s)


class _End(asyncio.Protocol):
    """One of a pair of connections. It writes what it reads to the other, and reads no faster than that can send."""

    transport: asyncio.Transport

    def __init__(self, other: "_End | None" = None) -> None:
        self.other = other

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if other := self.other:
            self.other = other.other = None
            other.transport.close()


class _Client(_End):
    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self._relay, self._loop = relay, asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        # What arrives before the connection to the server is open.
        self._early = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._relay.clients.add(self)
        self._connecting = self._loop.create_task(self._connect())

    def data_received(self, data: bytes) -> None:
        if self._connecting.done():
            super().data_received(data)
        else:
            self._early += data
            self.transport.pause_reading()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._connecting.cancel()
        self._relay.clients.discard(self)
        self.closed.set_result(None)

    async def _connect(self) -> None:
        try:
            # uvloop cannot connect to an abstract socket by its name.
            with socket.socket(socket.AF_UNIX) as to_server:
                to_server.setblocking(False)
                to_server.connect(self._relay.path)
                connected = socket.socket(fileno=to_server.detach())
            _, self.other = await self._loop.create_unix_connection(lambda: _End(self), sock=connected)
        except OSError:
            self.transport.close()
            return
        if early := self._early:
            self._early = b""
            self.transport.resume_reading()
            super().data_received(early)
