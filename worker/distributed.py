"""Tensor parallelism: connects a replica's ranks and runs their collectives, which carry only tensors."""

import datetime
import logging
import os
import socket
import sys
import time
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.transport.addresses import split_address
from octavo.worker.device import download_now, upload
from octavo.worker.kernels.interface import Ints
from octavo.worker.loader.sharding import Shard

log = logging.getLogger(__name__)

# A rank may wait this long for another, which could be downloading the model. A dead one is noticed at once.
_COLLECTIVE_TIMEOUT = datetime.timedelta(hours=24)
_CAUSES = {
    "cuda": (
        "The usual cause is that the cards cannot copy to each other directly, as with PCIe ACS, an IOMMU or some "
        "virtual machines: try NCCL_P2P_DISABLE=1. Others are a small /dev/shm in a container, and a firewall or the "
        "wrong NCCL_SOCKET_IFNAME between hosts. NCCL_DEBUG=INFO shows more"
    ),
    "cpu": "The usual cause is a firewall, or the wrong GLOO_SOCKET_IFNAME, between hosts",
}


class Rendezvous(NamedTuple):
    """The TCP store of ranks on several hosts. Rank 0 inherits its socket, so that nothing else can take the port."""

    address: str
    listen_fd: int | None


class TensorParallel:
    """One rank's tensor-parallel group. With a single rank, every collective does nothing."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.is_first_rank = shard.rank == 0
        self.is_single = shard.ranks == 1

    def all_reduce(self, x: Tensor) -> Tensor:
        if not self.is_single:
            distributed.all_reduce(x)
        return x

    def broadcast(self, x: Tensor) -> None:
        if not self.is_single:
            distributed.broadcast(x, src=0)

    def broadcast_ints(self, values: Ints, device: torch.device) -> Ints:
        """Returns rank 0's values on every rank's host. The other ranks wait for their devices."""
        if self.is_single:
            return values
        self.broadcast(shared := upload(values, device))
        return values if self.is_first_rank else download_now(shared).numpy()

    def gather_columns(self, x: Tensor) -> Tensor:
        """Concatenates every rank's columns on rank 0. The other ranks get the rows with no columns."""
        if self.is_single:
            return x
        if not self.is_first_rank:
            distributed.gather(x, dst=0)
            return x[:, :0]
        parts = x.new_empty((self.shard.ranks, *x.shape))
        distributed.gather(x, list(parts), dst=0)
        return parts.transpose(0, 1).reshape(len(x), -1)

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        values = torch.tensor([value], device=device)
        if not self.is_single:
            distributed.all_reduce(values, distributed.ReduceOp.MIN)
        return int(values)

    def barrier(self, device: torch.device) -> None:
        """Returns once every rank has called it."""
        self.all_reduce_min(0, device)


def _open_store(settings: Settings, rank: int, rendezvous: Path | Rendezvous) -> Any:
    if isinstance(rendezvous, Path):
        return distributed.FileStore(str(rendezvous), settings.tensor_parallel)  # type: ignore[attr-defined]
    try:
        return distributed.TCPStore(  # type: ignore[attr-defined]
            *split_address(rendezvous.address),
            is_master=rank == 0,
            timeout=datetime.timedelta(seconds=settings.handshake_timeout_s),
            wait_for_workers=False,
            master_listen_fd=rendezvous.listen_fd,
        )
    except RuntimeError as error:
        raise StartupError(f"cannot meet rank 0 at {rendezvous.address}: {str(error).splitlines()[0]}") from None


def connect_ranks(
    settings: Settings, rank: int, device: torch.device, rendezvous: Path | Rendezvous | TensorParallel
) -> TensorParallel:
    """Joins the process group. Ranks listen on loopback, unless their environment names an interface."""
    count = settings.tensor_parallel
    if isinstance(rendezvous, TensorParallel):
        return rendezvous
    if count == 1:
        return TensorParallel(Shard())
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
    if device.type == "cuda" and len(set(settings.cards)) < count:
        # NCCL refuses two ranks on one card unless it believes that they are on different hosts.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{rank}"
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    store = _open_store(settings, rank, rendezvous)
    store.set(f"arrived-{rank}", "1")
    for other in range(count):
        try:
            store.wait([f"arrived-{other}"], datetime.timedelta(seconds=settings.handshake_timeout_s))
        except RuntimeError:
            raise StartupError(f"rank {other} did not join within {settings.handshake_timeout_s:g} s") from None
    ranks, began_s = TensorParallel(Shard(rank, count)), time.monotonic()
    log.info("trying the first collectives between %d ranks", count)
    # A stuck collective cannot be interrupted, so it runs on a thread that this process may leave behind.
    pool = futures.ThreadPoolExecutor(1)
    first = pool.submit(_first_collectives, ranks, store, device)
    pool.shutdown(wait=False)
    try:
        first.result(settings.handshake_timeout_s)
    except (TimeoutError, RuntimeError) as error:
        late = f"did not finish within {settings.handshake_timeout_s:g} s (--handshake-timeout-s)"
        outcome = f"failed: {error}" if first.done() else late
        raise StartupError(f"the first collective between ranks {outcome}. {_CAUSES[device.type]}") from None
    log.info("the first collectives took %.2f s", time.monotonic() - began_s)
    return ranks


def _first_collectives(ranks: TensorParallel, store: Any, device: torch.device) -> None:
    """Runs one collective of each kind, since NCCL connects for each when it is first used."""
    rank, count, on_gpu = ranks.shard.rank, ranks.shard.ranks, device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)  # each thread has its own
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=count,
        timeout=_COLLECTIVE_TIMEOUT,
        device_id=device if on_gpu else None,
    )
    total = ranks.all_reduce(torch.ones((1, 1), device=device))
    ranks.broadcast(total)
    if (ranks.gather_columns(total) != count).any() or int(total) != count:
        raise RuntimeError("it gave a wrong sum")
