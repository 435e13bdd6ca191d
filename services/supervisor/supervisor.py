"""Runs one deployment, from claiming its name to leaving nothing behind. It owns its process's signals."""

import contextlib
import logging
import math
import os
import socket
import time
from collections.abc import Callable

import msgspec

from octavo.protocol import limits
from octavo.protocol.config.deployments import Deployment
from octavo.protocol.config.models import each_model
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.control import ActorInfo, ActorList, CloseHttp, Report
from octavo.protocol.messages.models import CLIENT, ModelCommand, ModelEntry
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Hello, Lost, Peer, Poller, ServerSocket
from octavo.services.supervisor.gateway_hub import GatewayHub
from octavo.services.supervisor.host.signals import Signals
from octavo.services.supervisor.host.systemd import Notifier
from octavo.services.supervisor.layout import Layout
from octavo.services.supervisor.models.manager import ModelManager
from octavo.services.supervisor.processes.children import Child, stop_children
from octavo.services.supervisor.processes.units import Unit

log = logging.getLogger(__name__)

# The polling interval while a unit is not ready, or has fallen silent.
_UNSETTLED_S = 0.05


class Supervisor:
    def __init__(self, settings: Settings, on_ready: Callable[[Deployment], None], owner_pid: int | None) -> None:
        """With `owner_pid`, the deployment stops when that process, the parent, ends."""
        each_model(settings)  # a bad table is refused before anything starts
        self._settings, self._on_ready, self._owner_pid = settings, on_ready, owner_pid
        self._gateways: list[Unit] = []
        self._by_peer: dict[Peer, Child] = {}
        self._clients: set[Peer] = set()
        self._info = ActorInfo("supervisor", os.getpid(), "starting", host=socket.gethostname())
        self._signals, self._systemd = Signals(), Notifier()
        self._began_s, self._drain_until_s = time.monotonic(), math.inf
        self._last_roster = b""
        self._listed: list[ModelEntry] | None = None

    def run(self) -> None:
        """Runs until the deployment is stopped. Raises the cause if start-up fails, or no model is left to serve."""
        with contextlib.ExitStack() as cleanup:
            self._layout = layout = Layout(self._settings, cleanup, self._signals)
            address = layout.folder.address("supervisor")
            server = ServerSocket(address, Report | CloseHttp | ModelCommand, self._settings.stall_timeout_s)
            cleanup.callback(server.close)
            if layout.ray:
                layout.ray.admit_ranks(server)
            if "gateway" in self._settings.parts and self._settings.gateways > 1:
                cleanup.callback(GatewayHub(self._settings, layout.folder).close)
            self._manager = ModelManager(layout)
            cleanup.callback(self._stop_children)
            self._list_models()
            self._gateways = layout.gateway_units()
            for unit in self._gateways:
                unit.start()
            self._watch(server)
        log.info("stopped")

    @property
    def _units(self) -> list[Unit]:
        return [*(unit for model in self._manager.models for unit in model.units), *self._gateways]

    @property
    def _children(self) -> list[Child]:
        return [child for unit in self._units for child in unit.children]

    def _stop_children(self) -> None:
        writes_kv = any(model.settings.kv_offload_folder for model in self._manager.models)
        stop_children(self._children, extra_s=limits.KV_WRITES_AT_STOP_S * (writes_kv and not self._signals.stop_now))

    def _watch(self, server: ServerSocket) -> None:
        poller, manager = Poller(server, self._signals.wake_fd), self._manager
        while not self._is_over():
            self._layout.restore()
            for peer, message in server.receive():
                self._note(server, peer, message)
            if self._signals.stop and not manager.is_stopping:
                continue  # what has just died of the same signal is no failure
            manager.poll()
            for unit in self._gateways:
                if cause := unit.poll():
                    self._recover_gateway(unit, cause)
            self._list_models()
            if self._info.state == "starting" and manager.is_settled and all(unit.ready for unit in self._gateways):
                self._announce()
            self._publish(server)
            self._systemd.feed_watchdog()
            settled = all(child.info.state == "ready" and child.silent_since_s is None for child in self._children)
            settled = settled and manager.is_settled and not self._signals.stop
            poller.wait(min(math.inf if settled else _UNSETTLED_S, self._systemd.interval_s))
            self._signals.clear()

    def _is_over(self) -> bool:
        if self._signals.stop_now or self._owner_pid not in (None, os.getppid()):
            return True
        if not self._signals.stop:
            return False
        if self._info.state != "draining":
            self._systemd.notify(STOPPING=1, STATUS="draining")
            if self._info.state == "starting" and all(model.state != "ready" for model in self._manager.models):
                return True
            timeout_s = self._settings.drain_timeout_s
            self._info.state, self._drain_until_s = "draining", time.monotonic() + timeout_s
            self._manager.begin_stopping()
            log.info("draining for up to %g s; a second signal stops at once", timeout_s)
        holders = [child.info for child in self._children if child.info.role in ("gateway", "tokenizer")]
        return all(info.state != "ready" for info in holders) or time.monotonic() >= self._drain_until_s

    def _recover_gateway(self, unit: Unit, cause: str) -> None:
        if self._signals.stop:
            unit.children[0].info.state = "drained"  # its requests have ended, and there will be no more
        elif self._info.state == "starting":
            raise StartupError(cause)
        else:
            unit.restart(cause)

    def _note(self, server: ServerSocket, peer: Peer, message: Message) -> None:
        if isinstance(message, Hello) and message.name == CLIENT:
            self._clients.add(peer)
            server.send(peer, self._actor_list(self._listed))
        elif peer in self._clients:
            self._manager.handle(peer, message)
            if isinstance(message, Lost):
                self._clients.remove(peer)
        elif isinstance(message, Hello):
            if child := next((child for child in self._children if child.greeting == message.name), None):
                self._by_peer[peer], child.silent_since_s, self._last_roster = child, None, b""
        elif child := self._by_peer.get(peer):
            self._note_child(peer, child, message)

    def _note_child(self, peer: Peer, child: Child, message: Message) -> None:
        if isinstance(message, Lost):
            del self._by_peer[peer]
            if child not in self._by_peer.values():
                child.silent_since_s = time.monotonic()
        elif isinstance(message, Report) and child.info.state != "restarting":
            child.info, child.memory = message.info, message.memory
        elif isinstance(message, CloseHttp):
            stop_children([gateway for unit in self._gateways for gateway in unit.children])
            self._gateways = []
            self._layout.close_ports()
            self._layout.claim.record.url = None
            self._layout.claim.save()

    def _announce(self) -> None:
        record, self._info.state = self._layout.claim.record, "ready"
        record.ready, self._manager.is_starting = True, False
        self._layout.claim.save()
        where = f" at {record.url}" if record.url else ""
        where += f" (gRPC at {record.grpc_address})" if record.grpc_address else ""
        log.info("%r is ready%s, after %.1f s", record.name, where, time.monotonic() - self._began_s)
        self._systemd.notify(READY=1, STATUS=f"ready{where}")
        self._on_ready(record)

    def _list_models(self) -> None:
        """Lists the models in the run folder. A supervisor that runs only some parts does not know their state."""
        entries = [model.entry for model in self._manager.models]
        if entries != self._listed and not (self._settings.only or self._settings.join):
            self._listed = entries
            with contextlib.suppress(StartupError):  # `restore` reports it, and the running actors can go on serving
                self._layout.keep_file(self._layout.folder.models_file, entries)

    def _actor_list(self, models: list[ModelEntry] | None) -> ActorList:
        actors = [self._info, *(actor for unit in self._units for actor in unit.actors)]
        return ActorList(actors, self._info.state == "draining", models)

    def _publish(self, server: ServerSocket) -> None:
        message = self._actor_list(self._listed)
        if (encoded := msgspec.msgpack.encode(message)) != self._last_roster:
            self._last_roster = encoded
            for peer in self._clients:
                server.send(peer, message)
            draining = [
                child for model in self._manager.models if model.state == "draining" for child in model.children
            ]
            for peer, child in self._by_peer.items():
                if child.info.role != "worker":  # they have no use for it, and do not read while they load
                    server.send(peer, ActorList(message.actors, message.draining or child in draining))
        while self._manager.replies:
            server.send(*self._manager.replies.pop(0))
