"""The Ray actor that stands for one rank on its node. The rank is an ordinary worker process, which dies with it."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import ray
from msgspec.structs import replace

from octavo.protocol.actor import RunFolder, actor_name
from octavo.protocol.config import deployments
from octavo.protocol.config.gpu_paths import Fallback
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.control import ActorInfo
from octavo.protocol.transport.keys import Keys
from octavo.services.supervisor.host import ports
from octavo.services.supervisor.processes.children import Failure, LocalChild


class ReplicaConfig(NamedTuple):
    """What all the ranks of a replica are told."""

    settings: Settings
    keys: Keys
    supervisor: str
    replica: int
    group: str
    fallbacks: list[Fallback]
    commits: dict[str, str]


class RankPlacement(NamedTuple):
    """Where Ray has put a rank."""

    ip: str
    card: str | None


class RankActor:
    def placement(self) -> RankPlacement:
        return RankPlacement(ray.util.get_node_ip_address(), next(map(str, ray.get_gpu_ids()), None))

    def start(
        self, config: ReplicaConfig, rank: int, placements: list[RankPlacement], rendezvous: str | None
    ) -> tuple[ActorInfo, str | None]:
        """Starts the rank's worker. The first rank chooses the rendezvous address, and the others are told it."""
        settings, own = config.settings, placements[rank]
        # The claim lists the rank in this node's `octavo ps`, and lets its folder be swept up if it is killed.
        name = f"{settings.name}.{actor_name('worker', config.replica, rank)}.{config.group}"
        self._claim, self._worked = deployments.Claim(name, settings.model), False
        self._claim.record.ready = True
        self._claim.save()
        folder = RunFolder(Path(self._claim.record.folder))
        if own.card is not None:
            # NCCL copies directly between a node's cards only if each rank sees them all.
            visible = [placement.card for placement in placements if placement.ip == own.ip and placement.card]
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
            settings = replace(settings, device=_device(config, rank, visible.index(own.card)))
        (key := folder.path / "worker.key").write_bytes(msgspec.json.encode(config.keys))
        folder.settings_file.write_bytes(msgspec.json.encode(replace(settings, cluster_key=str(key))))
        folder.commits_file.write_bytes(msgspec.json.encode(config.commits))

        # Without the sign, NCCL takes a name as a prefix.
        variable, sign = ("GLOO_SOCKET_IFNAME", "") if own.card is None else ("NCCL_SOCKET_IFNAME", "=")
        if (spans_nodes := any(placement.ip != own.ip for placement in placements)) and variable not in os.environ:
            os.environ[variable] = sign + _interface_of(own.ip, variable)
        listener = ports.listen(own.ip if spans_nodes else "127.0.0.1", 0) if rank == 0 and placements[1:] else None
        rendezvous = ports.address_of(listener) if listener else rendezvous
        flags = [f"--supervisor={config.supervisor}", *([f"--rendezvous={rendezvous}"] if rendezvous else [])]
        place = (config.replica, rank)
        self._child = LocalChild("worker", folder, folder, config.group, place, listener, flags, config.fallbacks)
        if listener:
            listener.close()
        return self._child.info, rendezvous

    def ending(self) -> Failure | None:
        """Returns the rank's failure, once it has ended."""
        self._child.process.wait()
        failure, self._worked = self._child.failure(), self._child.has_worked
        self._claim.release()
        return failure

    def has_worked(self) -> bool:
        return self._child.has_worked or self._worked

    def send_signal(self, number: int) -> None:
        self._child.send_signal(number)


def _device(config: ReplicaConfig, rank: int, card: int) -> str:
    """The `--device` for a rank. It opens only its own card; the other entries just have to differ from it."""
    ranks = config.settings.ranks
    count, own = ranks * config.settings.replicas, config.replica * ranks + rank
    return "cuda:" + ",".join(str((index - own + card) % count) for index in range(count))


def _interface_of(ip: str, variable: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == ip for one in addresses):
            return name
    raise StartupError(f"no interface has this node's Ray address, {ip}. Set {variable} there")
