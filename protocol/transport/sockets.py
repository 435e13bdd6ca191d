"""Ordered, lossless sessions over ZeroMQ. A `ServerSocket` (ROUTER) listens, and `ClientSocket`s (DEALER) connect.

A session opens with `Hello` and `Welcome`. Within it every message arrives once and in order. When that cannot be kept
up, both ends yield `Lost`, and the client sends `Hello` again until a new session opens.
"""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from octavo.protocol import limits
from octavo.protocol.errors import StartupError
from octavo.protocol.transport import codec
from octavo.protocol.transport.addresses import make_address, may_need_ipv6, resolve, split_address
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.keys import Keys

log = logging.getLogger(__name__)

BEAT_S = 2.0
# Silence is counted in our own heartbeats, not by the clock, so that sessions survive a suspended machine.
SILENT_BEATS = 15
# One busy socket must not keep an actor from its others.
_FRAMES_PER_TURN = 1024
# ZeroMQ reports a disconnect without naming the peer, before sends to it fail. So every peer is probed a few times.
_PROBES, _PROBE_S = 4, 0.01
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
# A server that cannot decrypt a handshake just disconnects, as a failing network might do once or twice.
_MAX_HANG_UPS = 5
GONE = "the peer is gone, frozen or has stopped reading"
# Plain integers, since arithmetic on pyzmq's enums is slow.
_EVENTS, _RCVMORE, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.RCVMORE), int(zmq.POLLIN), int(zmq.NOBLOCK)
_NOBLOCK_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)

Peer = bytes
Socket = zmq.Socket[bytes]


class Hello(Message):
    name: str
    session: int


class Welcome(Message):
    session: int


class Heartbeat(Message):
    pass


class Lost(Message):
    """Ends a session. A server sends it to a peer that it does not know, and a client sends it as it closes."""

    reason: str


def raise_socket_limit() -> None:
    """Call it before the first socket. ZeroMQ's default allows 341 ends, and a gateway has one for every tokenizer."""
    context: zmq.Context[Socket] = zmq.Context.instance()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))


def _readable(socket: Socket) -> bool:
    return bool(int(socket.get(_EVENTS)) & _POLLIN)


class _End:
    """One end's socket, its decoder and its heartbeat clock.

    With `stall_timeout_s`, ZeroMQ's own thread pings the other end's. So a process that is frozen or cut off is
    dropped, and one that is only busy is not.
    """

    def __init__(self, kind: int, accepts: Any, events: int, stall_timeout_s: float | None) -> None:
        self.socket: Socket = zmq.Context.instance().socket(kind)
        self.socket.set(zmq.LINGER, 0)
        self.socket.set(zmq.MAXMSGSIZE, limits.FRAME_BYTES)
        self.socket.set_hwm(limits.BACKLOG_FRAMES)
        self.socket.set(zmq.IPV6, 1)
        if stall_timeout_s:
            self.socket.set(zmq.HEARTBEAT_IVL, int(stall_timeout_s * 250))
            self.socket.set(zmq.HEARTBEAT_TIMEOUT, int(stall_timeout_s * 750))
        self._monitor: Socket = self.socket.get_monitor_socket(events)
        self.watched: list[Socket] = [self.socket, self._monitor]
        self.dropped_frames = 0
        self._decoder = codec.Decoder(accepts | Heartbeat | Lost)
        self.next_beat_s = 0.0

    def has_input(self) -> bool:
        return any(map(_readable, self.watched))

    @property
    def max_wait_s(self) -> float:
        """How long it can go without a call to `receive`."""
        return BEAT_S / 2

    def _events(self) -> Iterator[int]:
        while _readable(self._monitor):
            yield recv_monitor_message(self._monitor)["event"]

    def _close(self, linger_ms: int) -> None:
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close(linger=linger_ms)

    def _beat_is_due(self) -> bool:
        now_s = time.monotonic()
        if now_s < self.next_beat_s:
            return False
        self.next_beat_s = now_s + BEAT_S
        return True

    def _frames(self) -> Iterator[bytes]:
        """Yields the first part of each message that has arrived. On a ROUTER, that names the peer."""
        for _ in range(_FRAMES_PER_TURN):
            if not _readable(self.socket):
                return
            yield self.socket.recv(_NOBLOCK)

    def _drop(self, error: codec.FrameError) -> None:
        self.dropped_frames += 1
        if self.dropped_frames.bit_count() == 1:  # at powers of two, so that junk cannot flood the log
            log.warning("dropped a bad frame (%d so far): %r", self.dropped_frames, str(error)[:200])


class ServerSocket(_End):
    def __init__(self, address: str, accepts: Any, stall_timeout_s: float | None = None) -> None:
        super().__init__(zmq.ROUTER, accepts | Hello, zmq.EVENT_DISCONNECTED, stall_timeout_s)
        self.socket.router_mandatory = True  # an unsendable frame raises, where ROUTER would drop it
        self._address = address
        self._bind()
        self._sessions: dict[Peer, int] = {}
        self._lost: list[tuple[Peer, Message]] = []
        self._probes = 0

    @property
    def max_wait_s(self) -> float:
        return 0 if self._lost else _PROBE_S if self._probes else super().max_wait_s

    def open_to_hosts(self, host_and_port: str, keys: Keys) -> int:
        """Also listens on TCP, for other hosts. Returns the port, which is a free one if 0 was given."""
        from zmq.auth.thread import ThreadAuthenticator

        authenticator = ThreadAuthenticator(zmq.Context.instance())
        authenticator.start()
        authenticator.configure_curve_callback(credentials_provider=keys)
        keys.secure(self.socket)
        host, port = split_address(host_and_port)
        try:
            self.socket.bind(f"tcp://{make_address(resolve(host), port)}")  # ZeroMQ takes a name for an interface's
        except (zmq.ZMQError, OSError) as error:
            raise StartupError(f"cannot listen at {host_and_port} (--cluster-listen): {error}") from None
        return split_address(self.socket.get_string(zmq.LAST_ENDPOINT))[1]

    def send(self, peer: Peer, message: Message) -> None:
        """Sends without blocking. If the peer is gone or too far behind, `receive` yields its `Lost`."""
        if peer in self._sessions and not self._transmit(peer, message):
            del self._sessions[peer]
            self._lost.append((peer, Lost(GONE)))

    def receive(self) -> Iterator[tuple[Peer, Message]]:
        """Yields what has arrived. Each session's messages lie between its `Hello` and its `Lost`."""
        if list(self._events()):
            self._probes, self.next_beat_s = _PROBES, min(self.next_beat_s, time.monotonic() + _PROBE_S)
        if self._beat_is_due():
            self._bind_again_if_deleted()
            for peer in list(self._sessions):
                self.send(peer, Heartbeat())
            self._probes = max(self._probes - 1, 0)
            if self._probes:
                self.next_beat_s = time.monotonic() + _PROBE_S
        yield from self._take_lost()
        for peer in self._frames():
            frame = self.socket.recv(_NOBLOCK)
            while self.socket.get(_RCVMORE):  # further parts are junk, and must not be taken for a peer's name
                self.socket.recv(_NOBLOCK)
            try:
                message = self._decoder.decode(frame)
            except codec.FrameError as error:
                self._drop(error)
                if isinstance(error, codec.VersionError):
                    self._transmit(peer, Lost(str(error)))  # its header tells the peer our version
                continue
            if isinstance(message, Hello):
                yield from self._greet(peer, message)
            elif peer not in self._sessions:
                self._transmit(peer, Lost("the server dropped the connection, or restarted"))
            elif not isinstance(message, Heartbeat):
                if isinstance(message, Lost):
                    del self._sessions[peer]
                yield peer, message

    def close(self) -> None:
        self._close(0)

    def _bind(self) -> None:
        try:
            self.socket.bind(self._address)
        except zmq.ZMQError as error:
            raise StartupError(f"cannot listen at {self._address}: {os.strerror(error.errno or 0)}") from None

    def _bind_again_if_deleted(self) -> None:
        """Open connections outlive a socket's file, but a peer that restarts needs it to connect."""
        if self._address.startswith("ipc://") and not os.path.exists(self._address.removeprefix("ipc://")):
            self.socket.curve_server = False  # the listener for hosts keeps its keys
            with contextlib.suppress(StartupError):  # until the supervisor has made the folder again
                self._bind()

    def _take_lost(self) -> Iterator[tuple[Peer, Message]]:
        while self._lost:
            yield self._lost.pop(0)

    def _greet(self, peer: Peer, hello: Hello) -> Iterator[tuple[Peer, Message]]:
        if self._sessions.get(peer) == hello.session:
            return  # a repeat, sent before our Welcome arrived
        yield from self._take_lost()
        if self._sessions.pop(peer, None) is not None:
            yield peer, Lost("the peer began a new session")
        if self._transmit(peer, Welcome(hello.session)):
            self._sessions[peer] = hello.session
            yield peer, hello

    def _transmit(self, peer: Peer, message: Message) -> bool:
        frame = codec.encode(message)
        try:
            self.socket.send(peer, _NOBLOCK_MORE)
            self.socket.send(frame, _NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True


class ClientSocket(_End):
    def __init__(
        self, address: str, name: str, accepts: Any, keys: Keys | None = None, stall_timeout_s: float | None = None
    ) -> None:
        handshakes = _REFUSALS | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_SUCCEEDED if keys else 0
        super().__init__(zmq.DEALER, accepts | Welcome, zmq.EVENT_DISCONNECTED | handshakes, stall_timeout_s)
        self.socket.reconnect_ivl = 20
        self.socket.reconnect_ivl_max = 200
        if keys:
            keys.secure(self.socket)
            self.socket.set(zmq.IPV6, may_need_ipv6(address.removeprefix("tcp://")))
            self.socket.connect_timeout = 2000  # after a partition, the kernel's own retries are minutes apart
        self._hang_ups = 0
        self.socket.connect(address)
        self.up = False
        self.trouble = "the server has not answered"
        self._name = name
        self._session = 0
        self._silent_beats = 0
        self._broken = False
        self._transmit(codec.encode(Hello(name, self._session)))

    @property
    def refused(self) -> bool:
        """Whether the server has rejected our keys."""
        return self._hang_ups >= _MAX_HANG_UPS

    def send(self, message: Message) -> None:
        """Sends without blocking. Between sessions the message is dropped, since senders start afresh on `Welcome`."""
        self.send_frame(codec.encode(message))

    def send_frame(self, frame: bytes) -> None:
        if self.up and not self._broken:
            self._broken = not self._transmit(frame)

    def receive(self) -> Iterator[Message]:
        """Yields what has arrived. Each session's messages lie between its `Welcome` and its `Lost`."""
        for frame in self._frames():
            try:
                message = self._decoder.decode(frame)
            except codec.FrameError as error:
                self._drop(error)
                self.trouble = str(error)
                continue
            self._silent_beats = 0
            if isinstance(message, Welcome):
                if not self.up and message.session == self._session:
                    self.up = True
                    yield message
            elif isinstance(message, Lost):
                yield from self._end(message.reason)
            elif self.up and not isinstance(message, Heartbeat):
                yield message
        if not _readable(self.socket):  # deliver a dead server's last messages before reporting the disconnect
            yield from self._check_health()

    def close(self) -> None:
        self.send(Lost("the peer closed its connection"))
        self._close(100 if self.up else 0)
        self.up = False

    def _check_health(self) -> Iterator[Message]:
        for event in self._events():
            if event == zmq.EVENT_DISCONNECTED:
                yield from self._end("the server closed the connection")
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._hang_ups = 0
            else:
                self._hang_ups += _MAX_HANG_UPS if event & _REFUSALS else 1
        if self._broken:
            yield from self._end("the server has stopped reading")
        if self._beat_is_due():
            self._silent_beats += 1
            if self._silent_beats > SILENT_BEATS:
                yield from self._end(f"the server has been silent for {SILENT_BEATS * BEAT_S:.0f} s")
            self._transmit(codec.encode(Heartbeat() if self.up else Hello(self._name, self._session)))

    def _end(self, reason: str) -> Iterator[Message]:
        if self.up:
            self.up = self._broken = False
            self.trouble = reason
            self._session += 1
            self._transmit(codec.encode(Hello(self._name, self._session)))
            yield Lost(reason)

    def _transmit(self, frame: bytes) -> bool:
        try:
            self.socket.send(frame, _NOBLOCK)
        except zmq.Again:
            return False
        return True


class Poller:
    """Sleeps until one of an actor's sockets or descriptors has input, or a heartbeat may be due."""

    def __init__(self, *sources: ServerSocket | ClientSocket | int) -> None:
        self._poller = zmq.Poller()
        self._ready: dict[object, int] = {}
        self._ends = [source for source in sources if not isinstance(source, int)]
        for source in sources:
            for item in [source] if isinstance(source, int) else source.watched:
                self._poller.register(item, zmq.POLLIN)

    def wait(self, max_s: float = math.inf) -> bool:
        """Waits for at most `max_s`, and returns whether there is input."""
        wait_s = max(min(max_s, *(end.max_wait_s for end in self._ends)), 0)
        self._ready = dict(self._poller.poll(math.ceil(1000 * wait_s)))
        return bool(self._ready)

    def needs_receive(self, end: ServerSocket | ClientSocket) -> bool:
        """Whether it had input at the last wait, or owes a heartbeat. This costs far less than asking ZeroMQ again."""
        return not self._ready.keys().isdisjoint(end.watched) or time.monotonic() >= end.next_beat_s
