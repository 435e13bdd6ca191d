"""Runs one deployment, from claiming its name to leaving nothing behind. It owns its process's signals."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from octavo.protocol.actor import RunFolder
from octavo.protocol.codec import Message
from octavo.protocol.control import ActorInfo, Report, Roster
from octavo.protocol.deployments import Claim, Deployment
from octavo.protocol.errors import OctavoError, StartupError
from octavo.protocol.settings import Settings
from octavo.protocol.sockets import Hello, Hub, Lost, Peer, Waiter
from octavo.services.supervisor import ports
from octavo.services.supervisor.children import Child, stop_children

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings: Settings, on_ready: Callable[[Deployment], None], owner_pid: int | None) -> None:
        """With `owner_pid`, the deployment stops when that process, the parent, ends."""
        self._settings, self._on_ready, self._owner_pid = settings, on_ready, owner_pid
        self._children: list[Child] = []
        self._by_peer: dict[Peer, Child] = {}
        self._info = ActorInfo("supervisor", os.getpid(), "starting")
        self._stopping = False
        self._began_s = time.monotonic()

    def run(self) -> None:
        """Returns after a stop, and raises with the cause if an actor fails."""
        wake_fd = self._catch_signals()
        with contextlib.ExitStack() as cleanup:
            claim = Claim(self._settings.name, self._settings.model)
            cleanup.callback(claim.release)
            folder = RunFolder(Path(claim.record.folder))
            settings, listener = replace(self._settings, name=claim.record.name), None
            if settings.port is not None:
                listener = cleanup.enter_context(ports.listen(settings.host, settings.port))
                claim.record.url = f"http://{ports.address_of(listener)}"
            if settings.grpc_port is not None:
                claim.record.grpc_address = ports.try_port(settings.host, settings.grpc_port, "--grpc-port")
                settings = replace(settings, grpc_port=int(claim.record.grpc_address.rpartition(":")[2]))
            claim.save()
            folder.settings_file.write_bytes(msgspec.json.encode(settings))
            hub = Hub(folder.address("supervisor"), Report)
            cleanup.callback(hub.close)
            cleanup.callback(stop_children, self._children)
            for rank in range(self._settings.tensor_parallel):  # first, since they take longest
                self._children.append(Child("worker", folder, rank))
            self._children.append(Child("tokenizer", folder))
            self._children.append(Child("scheduler", folder))
            if settings.has_gateway:
                self._children.append(Child("gateway", folder, listener=listener))
            self._watch(hub, claim, wake_fd)
        log.info("stopped")

    def _catch_signals(self) -> int:
        def stop(*_: object) -> None:
            self._stopping = True

        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # only to wake the loop
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, stop)
        return reader

    def _watch(self, hub: Hub, claim: Claim, wake_fd: int) -> None:
        waiter = Waiter(hub, wake_fd)
        while not self._stopping and self._owner_pid in (None, os.getppid()):
            self._check_children()
            news = list(hub.receive())
            for peer, message in news:
                self._note(peer, message)
            if all(child.info.state == "ready" for child in self._children):
                self._info.state = "ready"
            if news:
                roster = Roster([self._info, *(child.info for child in self._children)])
                for peer in self._by_peer:
                    hub.send(peer, roster)
            if self._info.state == "ready" and not claim.record.ready:
                claim.record.ready = True
                claim.save()
                where = f" at {claim.record.url}" if claim.record.url else ""
                log.info("%r is ready%s, after %.1f s", claim.record.name, where, time.monotonic() - self._began_s)
                self._on_ready(claim.record)
            waiter.wait()
            with contextlib.suppress(BlockingIOError):
                os.read(wake_fd, 4096)

    def _note(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Hello):
            for child in self._children:
                if child.name == message.name:
                    self._by_peer[peer], child.has_made_contact = child, True
        elif isinstance(message, Lost):
            self._by_peer.pop(peer, None)
        elif isinstance(message, Report) and peer in self._by_peer:
            info = self._by_peer[peer].info
            info.state, info.peak_device_bytes = message.state, message.peak_device_bytes
            info.weight_bytes = message.weight_bytes

    def _check_children(self) -> None:
        error_class = OctavoError if self._info.state == "ready" else StartupError
        if any(child.process.poll() is not None for child in self._children):
            if self._stopping:  # a service manager signals every process at once
                return
            raise error_class(min(filter(None, (child.failure() for child in self._children)))[1])
        timeout_s = self._settings.handshake_timeout_s
        for child in self._children:
            if not child.has_made_contact and time.monotonic() > self._began_s + timeout_s:
                raise StartupError(f"{child.name} made no contact within {timeout_s:g} s (--handshake-timeout-s)")
