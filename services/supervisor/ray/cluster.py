"""The supervisor's connection to a Ray cluster. Ray only places and starts the ranks, which then join over TCP."""

import contextlib
import logging
import signal
import socket
import threading
import time
from concurrent import futures
from pathlib import Path

import ray
from msgspec.structs import replace

from octavo.protocol.config.gpu_paths import Fallback
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.transport.addresses import make_address, resolve, split_address
from octavo.protocol.transport.keys import read_keys, write_keys
from octavo.protocol.transport.sockets import ServerSocket
from octavo.services.supervisor.host import ports
from octavo.services.supervisor.host.signals import Signals
from octavo.services.supervisor.processes.children import Child
from octavo.services.supervisor.ray.node import ReplicaConfig
from octavo.services.supervisor.ray.replica import PlacedReplica

_POLL_S = 0.1


class RayCluster:
    def __init__(self, settings: Settings, folder: Path, cleanup: contextlib.ExitStack, signals: Signals) -> None:
        """Joins the cluster. `self.settings` gains the address that the scheduler listens on, and its key."""
        key = Path(settings.cluster_key).expanduser() if settings.cluster_key else write_keys(folder)[0]
        self._keys = read_keys(str(key), "scheduler")
        if not (theirs := key.with_name("worker.key")).exists():
            raise StartupError(f"--ray hands worker.key to the ranks, so it must lie beside {key}")
        self._worker_keys = read_keys(str(theirs), "worker")
        self._ip = _connect(settings.ray or "auto", settings.handshake_timeout_s, signals)
        self._replicas: dict[int, PlacedReplica] = {}
        cleanup.callback(self._leave)
        listen = settings.cluster_listen or ports.try_port(self._ip, 0, "--cluster-listen")
        self.settings = replace(settings, cluster_listen=listen, cluster_key=str(key))
        host, port = split_address(listen)
        self._scheduler = make_address(self._ip if host in ("0.0.0.0", "::") else host, port)
        self._supervisor = ""

    def admit_ranks(self, server: ServerSocket) -> None:
        """Lets Ray's ranks report to the supervisor as local ones do, so that a frozen one is found in the same way."""
        self._supervisor = make_address(self._ip, server.open_to_hosts(make_address(self._ip, 0), self._keys))

    def spawn(self, replica: int, group: str, fallbacks: list[Fallback], commits: dict[str, str]) -> list[Child]:
        model = Path(self.settings.model).expanduser()
        theirs = replace(
            self.settings,
            model=str(model.absolute()) if model.exists() else self.settings.model,
            ray=None,
            cluster_listen=None,
            join=self._scheduler,
            api_key=None,
            otlp_traces_endpoint=None,
            otlp_service_name=None,
        )
        config = ReplicaConfig(theirs, self._worker_keys, self._supervisor, replica, group, fallbacks, commits)
        self._replicas[replica] = PlacedReplica(config)
        return list(self._replicas[replica].ranks)

    def _leave(self) -> None:
        for replica in self._replicas.values():
            replica.close()
        ray.shutdown()


def _connect(address: str, timeout_s: float, signals: Signals) -> str:
    """Joins Ray and returns this node's address. It works on a thread, so that Ray's retries can be cut short."""

    def connect() -> None:
        try:
            if address != "auto":
                host, port = split_address(address)
                socket.create_connection((resolve(host), port), timeout_s).close()  # Ray would try for minutes
            ray.init(address, logging_level=logging.ERROR)
            outcome.set_result(ray.util.get_node_ip_address())
        except Exception as error:  # Ray raises many kinds
            outcome.set_exception(StartupError(f"cannot join the Ray cluster at {address} (--ray): {error}"))

    outcome: futures.Future[str] = futures.Future()
    deadline_s, on_sigterm = time.monotonic() + timeout_s, signal.getsignal(signal.SIGTERM)
    threading.Thread(target=connect, daemon=True).start()
    while not futures.wait([outcome], _POLL_S).done:
        if signals.stop:
            raise StartupError(f"stopped while joining the Ray cluster at {address}")
        if time.monotonic() > deadline_s:
            wait = f"{timeout_s:g} s (--handshake-timeout-s)"
            raise StartupError(f"cannot join the Ray cluster at {address} within {wait}. Is this host a node of it?")
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler reports it as a crash
    return outcome.result()
