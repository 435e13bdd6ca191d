"""One start of a replica on a Ray cluster: a placement group, and a child for each rank."""

import contextlib
import logging
import threading
import time
from concurrent import futures
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from octavo.protocol.errors import StartupError
from octavo.services.supervisor.processes.children import Child, Failure
from octavo.services.supervisor.ray.node import RankActor, ReplicaConfig

log = logging.getLogger(__name__)

# How long a healthy node may take to answer.
_RESPONSE_TIMEOUT_S = 1.0
# How long a rank has to exit on a signal, before its placement group is removed.
_EXIT_TIMEOUT_S = 3.0
_POLL_S = 0.1
# A placement that takes longer than this is worth a warning.
_SLOW_PLACEMENT_S = 10.0


class PlacedRank(Child):
    def __init__(self, config: ReplicaConfig, rank: int, stopping: threading.Event) -> None:
        super().__init__("worker", config.group, (config.replica, rank))
        self.ending: futures.Future[Failure | None] = futures.Future()
        self._stopping = stopping
        self._actor: Any = None

    def follow(self, actor: Any) -> None:
        def note(future: futures.Future[Any]) -> None:
            if error := future.exception():
                self.fail(f"lost its Ray actor on {self.info.host}: {_error_text(error)}")
            else:
                self._end(future.result())

        self._actor = actor
        actor.ending.remote().future().add_done_callback(note)

    def fail(self, cause: str) -> None:
        self._end(Failure(0.0, f"{self._label} {cause}"))

    @property
    def has_worked(self) -> bool:
        with contextlib.suppress(RayError):
            if self._actor is not None:
                return bool(ray.get(self._actor.has_worked.remote(), timeout=_RESPONSE_TIMEOUT_S))
        return False

    @property
    def has_ended(self) -> bool:
        return self.ending.done()

    def failure(self) -> Failure | None:
        return self.ending.result() if self.has_ended else None

    def silence(self, timeout_s: float, flag: str) -> str:
        self.wait(_RESPONSE_TIMEOUT_S)  # a dead rank's socket closes before Ray reports the death
        return failure.cause if (failure := self.failure()) else super().silence(timeout_s, flag)

    def send_signal(self, number: int) -> None:
        self._stopping.set()
        if self._actor is not None and not self.has_ended:
            self._actor.send_signal.remote(number)

    def wait(self, timeout_s: float) -> None:
        futures.wait([self.ending], timeout_s)

    def _end(self, failure: Failure | None) -> None:
        with contextlib.suppress(futures.InvalidStateError):  # the first cause that is reported wins
            self.ending.set_result(failure)


class PlacedReplica:
    """A replica that Ray places. It starts on a thread, so that the supervisor never waits for a placement."""

    def __init__(self, config: ReplicaConfig) -> None:
        settings, self._config, self._stopping = config.settings, config, threading.Event()
        self.ranks = [PlacedRank(config, rank, self._stopping) for rank in range(settings.ranks)]
        self._resource = "CPU" if settings.device == "cpu" else "GPU"
        self._deadline_s = time.monotonic() + settings.handshake_timeout_s
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(_EXIT_TIMEOUT_S + _RESPONSE_TIMEOUT_S)

    def _run(self) -> None:
        cause, placement_group = "was stopped", None
        try:
            placement_group = ray.util.placement_group([{self._resource: 1}] * len(self.ranks), strategy="PACK")
            self._await_room(placement_group)
            self._start(placement_group)
            self._stopping.wait()
            futures.wait([rank.ending for rank in self.ranks], _EXIT_TIMEOUT_S)
        except Exception as error:  # whatever it is, it must reach the supervisor
            cause = f"could not be started by Ray: {_error_text(error)}"
        for rank in self.ranks:
            rank.fail(cause)
        if placement_group:
            with contextlib.suppress(Exception):  # Ray removes it anyway when the supervisor leaves
                ray.util.remove_placement_group(placement_group)

    def _await_room(self, placement_group: Any) -> None:
        """Waits for the placement group. A cluster that is too small gets the same time, since it may autoscale."""
        too_small = ray.cluster_resources().get(self._resource, 0) < len(self.ranks)
        warn_at_s = time.monotonic() + (0 if too_small else _SLOW_PLACEMENT_S)
        while not placement_group.wait(_POLL_S):
            if self._is_over():
                raise StartupError(f"there was no room within {self._timeout_text}. {self._shortage()}")
            if time.monotonic() > warn_at_s:
                log.warning("replica %d is waiting for room on Ray. %s", self._config.replica, self._shortage())
                warn_at_s = self._deadline_s

    def _start(self, placement_group: Any) -> None:
        on_gpu = self._resource == "GPU"
        # One call waits for the rank's end, and the others must get past it.
        needs = {"num_cpus": int(not on_gpu), "num_gpus": int(on_gpu), "max_concurrency": 3}
        kind = ray.remote(RankActor)
        actors: list[Any] = [
            kind.options(scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, index), **needs).remote()
            for index in range(len(self.ranks))
        ]
        placed = {actor: self._get(actor.placement.remote()) for actor in actors}
        # Neighbouring ranks form a stage, whose collectives should stay within a node.
        nodes = [placement.ip for placement in placed.values()]
        actors.sort(key=lambda actor: nodes.index(placed[actor].ip))
        placements, rendezvous = [placed[actor] for actor in actors], None
        for number, (rank, actor) in enumerate(zip(self.ranks, actors, strict=True)):
            rank.silent_since_s = time.monotonic()
            info, rendezvous = self._get(actor.start.remote(self._config, number, placements, rendezvous))
            rank.info.host, rank.info.pid = info.host, info.pid
            rank.follow(actor)
        log.info("replica %d is on %s", self._config.replica, ", ".join(placement.ip for placement in placements))

    def _get(self, reference: Any) -> Any:
        answer = reference.future()
        while not futures.wait([answer], _POLL_S).done:
            if self._is_over():
                raise StartupError(f"its node did not answer within {self._timeout_text}")
        return answer.result()

    def _is_over(self) -> bool:
        return self._stopping.is_set() or time.monotonic() > self._deadline_s

    @property
    def _timeout_text(self) -> str:
        return f"{self._config.settings.handshake_timeout_s:g} s (--handshake-timeout-s)"

    def _shortage(self) -> str:
        total, free = (view().get(self._resource, 0) for view in (ray.cluster_resources, ray.available_resources))
        hint = ". To run without one, pass --device cpu" if self._resource == "GPU" and not total else ""
        return f"It needs {len(self.ranks)} of the cluster's {total:g} {self._resource}s, and {free:g} are free{hint}"


def _error_text(error: BaseException) -> str:
    """An error's message on one line, without the traceback that Ray wraps around it."""
    return " ".join(str(error.cause if isinstance(error, RayTaskError) else error).split())
