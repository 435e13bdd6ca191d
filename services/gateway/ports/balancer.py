"""Accepts a gateway's share of the connections from a socket that all the gateways listen on.

With one queue, a connection never waits for a gateway that is dead or frozen, and no other program can join the port as
it could with SO_REUSEPORT. But whoever woke first would take a whole burst, so each leaves a connection to a gateway
that has fewer.
"""

import asyncio
import contextlib
import select
import socket
import ssl
from collections.abc import Callable

# How often a gateway that is holding back looks again, and for how long it does so before it takes the connection.
_PAUSE_S, _PATIENCE_S = 0.001, 0.1
# After a failure to accept, as when no descriptor is left.
_RETRY_S = 0.1
# A gateway may have this much more than its share, so that a burst is not taken one connection at a time.
_SLACK = 1.05
_ABSENT = 0


class Balancer:
    def __init__(
        self,
        listener: socket.socket,
        loads: memoryview,
        number: int,
        make_protocol: Callable[[], asyncio.Protocol],
        count_open: Callable[[], int],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`loads` has one more than each gateway's count of connections, or `_ABSENT` if it is accepting none."""
        self._listener, self._loads, self._number = listener, loads, number
        self._make_protocol, self._count_open, self._tls = make_protocol, count_open, tls
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._queue = select.poll()
        self._queue.register(listener, select.POLLIN)
        # The loads that have not changed while a connection has waited, and when they were first seen.
        self._stalled: tuple[list[int], float] | None = None
        self._timer: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._accept()

    def publish(self) -> None:
        """Tells the others this gateway's load. Call it now and then, since connections also close."""
        self._loads[self._number] = self._load = 1 + self._count_open() + len(self._opening)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        self._loads[self._number] = _ABSENT

    def _accept(self) -> None:
        self.publish()
        while self._queue.poll(0):
            if self._should_wait():
                self._pause(_PAUSE_S)
                return
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):  # another gateway has it, or the client has gone
                continue
            except OSError:
                self._loads[self._number] = _ABSENT
                self._pause(_RETRY_S)
                return
            self._opening.add(task := self._loop.create_task(self._open(connection)))
            task.add_done_callback(self._note_opened)
            self._loads[self._number] = self._load = self._load + 1
        self._stalled, self._timer = None, None
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _should_wait(self) -> bool:
        """Whether to leave the connection to another. Those that let it wait count as absent until they next wake."""
        loads, now_s = self._loads.tolist(), self._loop.time()
        limit = self._load / _SLACK
        if not any(lighter := [load if load < limit else _ABSENT for load in loads]):
            self._stalled = None
            return False
        if self._stalled is None or self._stalled[0] != lighter:
            self._stalled = lighter, now_s
        if now_s < self._stalled[1] + _PATIENCE_S:
            return True
        # The others among them may only be waiting for the lightest too.
        self._loads[lighter.index(min(filter(None, lighter)))] = _ABSENT
        return self._should_wait()

    def _pause(self, wait_s: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._timer = self._loop.call_later(wait_s, self._accept)

    def _note_opened(self, task: asyncio.Task[None]) -> None:
        self._opening.remove(task)
        self.publish()

    async def _open(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the client hung up, or failed TLS's handshake
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._make_protocol, connection, ssl=self._tls)
