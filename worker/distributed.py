"""Connects a replica's ranks, for tensor and pipeline parallelism. In a step they exchange only tensors."""

import datetime
import logging
import os
import socket
import sys
import time
from collections import deque
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor, distributed

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.transport.addresses import split_address
from octavo.worker.device import download_now, upload
from octavo.worker.kernels.interface import Ints
from octavo.worker.loader.sharding import Shard

log = logging.getLogger(__name__)

Shared = TypeVar("Shared")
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

    # In a pipeline, the stage's process group, and the number of its first rank in the replica.
    _group: Any = None
    _first = 0

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.is_first_rank = shard.rank == 0
        self.is_single = self.is_alone = shard.ranks == 1

    def all_reduce(self, x: Tensor) -> Tensor:
        if not self.is_single:
            distributed.all_reduce(x, group=self._group)
        return x

    def broadcast(self, x: Tensor) -> None:
        if not self.is_single:
            distributed.broadcast(x, src=self._first, group=self._group)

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
            distributed.gather(x, dst=self._first, group=self._group)
            return x[:, :0]
        parts = x.new_empty((self.shard.ranks, *x.shape))
        distributed.gather(x, list(parts), dst=self._first, group=self._group)
        return parts.transpose(0, 1).reshape(len(x), -1)

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        """The least value in the whole replica, over all its stages."""
        values = torch.tensor([value], device=device)
        if not self.is_alone:
            distributed.all_reduce(values, distributed.ReduceOp.MIN)
        return int(values)

    def barrier(self, device: torch.device) -> None:
        """Returns once every rank has called it."""
        self.all_reduce_min(0, device)


class Transfer(NamedTuple):
    """A tensor that is being sent or received, which must be kept until then."""

    work: Any
    values: Tensor

    def wait(self) -> Tensor:
        """On a GPU, only the stream waits."""
        self.work.wait()
        return self.values


class StageRanks(TensorParallel):
    """A rank of a pipeline. Its collectives stay within its stage, and it exchanges tensors with the ranks that have
    the same shard in the other stages.

    Each link has a process group of its own, since NCCL runs a group's transfers in order, whatever their direction.
    """

    def __init__(self, shard: Shard, stage: int, stages: int, device: torch.device, store: Any) -> None:
        super().__init__(shard)
        self.stages, self.is_first_stage, self.is_last_stage = stages, stage == 0, stage == stages - 1
        self.is_alone, self._stage, self._first = False, stage, stage * shard.ranks
        self._peers = range(shard.rank, stages * shard.ranks, shard.ranks)
        self.device, self._store, self._gathers = device, store, 0
        # The groups of the links to the next stage, by the sending stage, and that of the way back.
        self._onward: dict[int, Any] = {}
        self._back: Any = None
        # What it has sent for each of the latest steps.
        self._sent: deque[list[Transfer]] = deque([[]])

    def make_groups(self) -> None:
        """Every rank must make every group, in the same order."""
        width, count = self.shard.ranks, self.shard.ranks * self.stages

        def make(members: range) -> Any:
            return distributed.new_group(list(members), _COLLECTIVE_TIMEOUT)

        if not self.is_single:
            self._group = [make(range(first, first + width)) for first in range(0, count, width)][self._stage]
        links = [make(range(sender, sender + 2 * width, width)) for sender in range(count - width)]
        self._onward = {stage: links[sender] for stage, sender in enumerate(self._peers[:-1])}
        self._back = [make(range(shard, count, width)) for shard in range(width)][self.shard.rank]

    def gather(self, value: Shared, kind: type[Shared]) -> list[Shared]:
        """Each stage's value, through the store. It is for start-up, since it blocks."""
        self._gathers += 1
        keys = [f"gathered-{self._gathers}-{peer}" for peer in self._peers]
        self._store.set(keys[self._stage], msgspec.msgpack.encode(value))
        self._store.wait(keys, _COLLECTIVE_TIMEOUT)
        return [msgspec.msgpack.decode(self._store.get(key), type=kind) for key in keys]

    def begin_step(self, unanswered_steps: int) -> None:
        """Lets go of what was sent for the steps that have been answered, since it has arrived."""
        while len(self._sent) > unanswered_steps:
            for transfer in self._sent.popleft():
                transfer.wait()
        self._sent.append([])

    def send_on(self, values: Tensor) -> None:
        """Sends to the next stage without waiting for it. Nothing may write to the tensor afterwards."""
        work = distributed.isend(values, self._peers[self._stage + 1], self._onward[self._stage])
        self._sent[-1].append(Transfer(work, values))

    def receive_into(self, values: Tensor) -> None:
        """Takes the next tensor that the stage before has sent on."""
        Transfer(distributed.irecv(values, self._peers[self._stage - 1], self._onward[self._stage - 1]), values).wait()

    def relay(self, values: Tensor) -> None:
        """Gives every stage the first one's values, each in its turn. Nothing may write to them afterwards."""
        if not self.is_first_stage:
            self.receive_into(values)
        if not self.is_last_stage:
            self.send_on(values)

    def send_back(self, values: Tensor) -> None:
        """Sends from the last stage to all the others. The first needs it soonest."""
        self._sent[-1] += [Transfer(distributed.isend(values, peer, self._back), values) for peer in self._peers[:-1]]

    def await_tokens(self, values: Tensor) -> Transfer:
        """Begins to receive the next tensor that the last stage sends back."""
        return Transfer(distributed.irecv(values, self._peers[-1], self._back), values)


def _open_store(settings: Settings, rank: int, rendezvous: Path | Rendezvous) -> Any:
    if isinstance(rendezvous, Path):
        return distributed.FileStore(str(rendezvous), settings.ranks)  # type: ignore[attr-defined]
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
    count = settings.ranks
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
    stage, place = divmod(rank, settings.tensor_parallel)
    shard, stages, began_s = Shard(place, settings.tensor_parallel), settings.pipeline_parallel, time.monotonic()
    ranks = StageRanks(shard, stage, stages, device, store) if stages > 1 else TensorParallel(shard)
    log.info("trying the first collectives between %d ranks", count)
    # A stuck collective cannot be interrupted, so it runs on a thread that this process may leave behind.
    pool = futures.ThreadPoolExecutor(1)
    first = pool.submit(_first_collectives, ranks, rank, count, store, device)
    pool.shutdown(wait=False)
    try:
        first.result(settings.handshake_timeout_s)
    except (TimeoutError, RuntimeError) as error:
        late = f"did not finish within {settings.handshake_timeout_s:g} s (--handshake-timeout-s)"
        outcome = f"failed: {error}" if first.done() else late
        raise StartupError(f"the first collective between ranks {outcome}. {_CAUSES[device.type]}") from None
    log.info("the first collectives took %.2f s", time.monotonic() - began_s)
    return ranks


def _first_collectives(ranks: TensorParallel, rank: int, count: int, store: Any, device: torch.device) -> None:
    """Runs one collective of each kind, since NCCL connects for each when it is first used."""
    if on_gpu := device.type == "cuda":
        torch.cuda.set_device(device)  # each thread has its own
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=count,
        timeout=_COLLECTIVE_TIMEOUT,
        device_id=device if on_gpu else None,
    )
    if isinstance(ranks, StageRanks):
        ranks.make_groups()
        _first_transfers(ranks)
    total = ranks.all_reduce(torch.ones((1, 1), device=device))
    ranks.broadcast(total)
    if (ranks.gather_columns(total) != ranks.shard.ranks).any() or int(total) != ranks.shard.ranks:
        raise RuntimeError("it gave a wrong sum")


def _first_transfers(ranks: StageRanks) -> None:
    """Counts the stages on the way forward, and sends the count back."""
    count = torch.zeros(1, device=ranks.device)
    if not ranks.is_first_stage:
        ranks.receive_into(count)
    if ranks.is_last_stage:
        ranks.send_back(count := count + 1)
    else:
        ranks.send_on(count + 1)
        ranks.await_tokens(count).wait()
    ranks.begin_step(0)
    if int(count) != ranks.stages:
        raise RuntimeError("it gave a wrong count of the stages")
