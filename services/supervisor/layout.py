"""What one supervisor holds: its name, its ports, its files and the commands of its processes."""

import contextlib
import importlib.util
import itertools
import logging
import os
import shutil
import socket
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from octavo.protocol.actor import RunFolder
from octavo.protocol.config import deployments
from octavo.protocol.config.gpu_paths import Fallback
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError, writing
from octavo.protocol.messages.control import Role
from octavo.protocol.shared_memory import SharedFile
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.services.supervisor.commits import wait_for_commits
from octavo.services.supervisor.host import ports
from octavo.services.supervisor.host.signals import Signals
from octavo.services.supervisor.processes.children import Child, LocalChild
from octavo.services.supervisor.processes.units import Spawn, Unit

if TYPE_CHECKING:
    from octavo.services.supervisor.ray.cluster import RayCluster

log = logging.getLogger(__name__)


class Layout:
    def __init__(self, settings: Settings, cleanup: contextlib.ExitStack, signals: Signals) -> None:
        self.claim = deployments.Claim(_record_name(settings), settings.model)
        cleanup.callback(self.claim.release)
        record = self.claim.record
        self.folder = self._shared_folder = RunFolder(Path(record.folder))
        self.settings = replace(settings, name=settings.name or record.name)
        # By the flags that name them to a gateway.
        self._listeners: dict[str, socket.socket] = {}
        cleanup.callback(self.close_ports)
        if settings.only and settings.name:
            self._shared_folder = RunFolder(deployments.shared_folder_of(settings.name))
            record.shared_folder = str(self._shared_folder.path)
        if "gateway" in settings.parts:
            self._take_ports()
        elif settings.gateways > 1 and not (settings.only or settings.join):
            raise StartupError("bad setting: gateways: would have no effect without port or grpc_port")
        record.drain_timeout_s = settings.drain_timeout_s
        if not (settings.models or settings.on_demand):  # otherwise each model asks the hub without holding up others
            record.commits = wait_for_commits(settings, record.shared_folder, signals)
        self.ray = None
        if settings.ray:
            self.ray = _join_ray(self.settings, self.folder, cleanup, signals)
            self.settings = self.ray.settings
        self.claim.save()
        # What an actor reads from the run folder as it starts.
        self._files = {path: path.read_bytes() for path in self.folder.path.glob("*.key")}
        self.keep_file(self.folder.settings_file, self.settings)
        self._folder_numbers = itertools.count()
        self._restore_fault = ""

    def keep_file(self, path: Path, content: object) -> None:
        """Writes a JSON file in the run folder, and again whenever it has been deleted."""
        self._files[path] = msgspec.json.encode(content)
        self._write(path)

    def add_folder(self, settings: Settings) -> RunFolder:
        """Makes a model's own folder. Its name is short, since a socket's path has a limit."""
        folder = RunFolder(self.folder.path / f"m{next(self._folder_numbers)}")
        self.keep_file(folder.settings_file, settings)
        return folder

    def remove_folder(self, folder: RunFolder) -> None:
        if folder == self.folder:  # the gateway still needs the rest
            shutil.rmtree(AdapterStore(folder.path).root, ignore_errors=True)
        else:
            self._files = {path: content for path, content in self._files.items() if path.parent != folder.path}
            shutil.rmtree(folder.path, ignore_errors=True)

    def restore(self) -> None:
        """Puts back the record and the run folder's files, if something such as a cleaner of /tmp has deleted them."""
        try:
            was_deleted = self.claim.restore()
            if self.settings.only and self.settings.name and not self._shared_folder.path.exists():
                deployments.shared_folder_of(self.settings.name)
            if self._write_missing_files() or was_deleted:
                log.warning("files of %r in %s were deleted, and are back", self.claim.record.name, deployments.home())
            self._restore_fault = ""
        except (StartupError, OSError) as error:  # the running actors can go on serving
            if str(error) != self._restore_fault:
                log.error("cannot restore the run folder, so no actor can restart: %s", error)
            self._restore_fault = str(error)

    def gateway_units(self) -> list[Unit]:
        count = self.settings.gateways if "gateway" in self.settings.parts else 0
        return [Unit(self.settings, self.folder, spawn) for spawn in self._actor_spawns("gateway", self.folder, count)]

    def model_units(self, settings: Settings, folder: RunFolder) -> list[Unit]:
        spawns: list[Spawn] = []
        for part in settings.parts:
            if part == "replica":
                numbers = range(settings.replicas) if settings.replica is None else [settings.replica]
                spawns += [partial(self._spawn_replica, folder, number, settings.ranks) for number in numbers]
            elif part != "gateway":
                spawns += self._actor_spawns(part, folder, settings.tokenizers if part == "tokenizer" else 1)
        return [Unit(settings, folder, spawn) for spawn in spawns]

    def close_ports(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()

    def _write_missing_files(self) -> bool:
        missing = [path for path in self._files if not path.exists()]
        for path in missing:
            self._write(path)
        return bool(missing)

    def _write(self, path: Path) -> None:
        with writing(path):
            if path.parent != self.folder.path:
                path.parent.mkdir(0o700, exist_ok=True)
            temporary = path.with_suffix(".draft")  # an actor that is starting must not read half of it
            temporary.touch(0o600)
            temporary.write_bytes(self._files[path])
            temporary.rename(path)

    def _take_ports(self) -> None:
        """Binds the ports. The supervisor holds the HTTP socket, so that clients just wait while a gateway restarts."""
        settings, record = self.settings, self.claim.record
        if settings.port is not None:
            try:
                listener = ports.listen(settings.host, settings.port)
            except StartupError as error:
                if not settings.mii.any_port:
                    raise
                listener = ports.listen(settings.host, 0)
                log.warning("%s, so this one takes %s", str(error).partition(". ")[0], ports.address_of(listener))
            self._listeners["--listen-fd"] = listener
            record.url = f"{'https' if settings.tls_cert else 'http'}://{ports.address_of(listener)}"
        if settings.grpc_port is not None:
            listener = ports.listen(settings.host, settings.grpc_port, "--grpc-port")
            record.grpc_address = ports.address_of(listener)
            if settings.gateways > 1:
                self._listeners["--grpc-fd"] = listener
            else:
                listener.close()  # a lone gateway's gRPC library opens the port itself
            self.settings = replace(settings, grpc_port=int(record.grpc_address.rpartition(":")[2]))

    def _actor_spawns(self, role: Role, folder: RunFolder, count: int) -> list[Spawn]:
        memory = SharedFile(count) if count > 1 else None

        def spawn(number: int | None, group: str, _: list[Fallback]) -> list[Child]:
            descriptors = {flag: one.fileno() for flag, one in self._listeners.items() if role == "gateway"}
            descriptors |= {"--memory-fd": memory.descriptor} if memory else {}
            return [self._child(role, folder)(group, number=number, descriptors=descriptors)]

        return [partial(spawn, number if count > 1 else None) for number in range(count)]

    def _spawn_replica(
        self, folder: RunFolder, replica: int, ranks: int, group: str, fallbacks: list[Fallback]
    ) -> list[Child]:
        if self.ray:
            return self.ray.spawn(replica, group, fallbacks, self.claim.record.commits)
        return [self._child("worker", folder)(group, (replica, rank), fallbacks=fallbacks) for rank in range(ranks)]

    def _child(self, role: Role, folder: RunFolder) -> partial[LocalChild]:
        if folder == self.folder:
            return partial(LocalChild, role, folder, self._shared_folder)
        return partial(LocalChild, role, folder, folder, flags=[f"--deployment-folder={self.folder.path}"])


def _join_ray(settings: Settings, folder: RunFolder, cleanup: contextlib.ExitStack, signals: Signals) -> "RayCluster":
    if not importlib.util.find_spec("ray"):
        raise StartupError("--ray needs the extra [ray]")
    # Ray reads these as it loads. They let the ranks' log lines through as they were written.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a late call would start a cluster of its own
    from octavo.services.supervisor.ray.cluster import RayCluster

    return RayCluster(settings, folder.path, cleanup, signals)


def _record_name(settings: Settings) -> str | None:
    """This supervisor's name. Of separate services, the SDK connects to the tokenizer, so it has the plain one."""
    if settings.only in (None, "tokenizer") or not settings.name:
        return settings.name
    return f"{settings.name}.{settings.only}" + ("" if settings.replica is None else f"-{settings.replica}")
