"""Messages about the cluster itself: who is running, and how busy it is."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from octavo.protocol.config.gpu_paths import Fallback, GpuPath
from octavo.protocol.messages.metrics import Histogram, RequestMetrics
from octavo.protocol.messages.models import MemoryUse, ModelEntry
from octavo.protocol.transport.codec import Message

Role = Literal["supervisor", "gateway", "tokenizer", "scheduler", "worker"]
State = Literal["starting", "ready", "restarting", "draining", "drained"]


class ActorInfo(msgspec.Struct, omit_defaults=True):
    role: Role
    pid: int
    state: State
    replica: int | None = None
    rank: int | None = None
    peak_device_bytes: int | None = None
    weight_bytes: int | None = None
    host: str = ""
    restarts: int = 0
    # For a worker on a GPU.
    gpu_path: GpuPath | None = None
    tuned: bool = False
    fallbacks: list[Fallback] = []
    # The model that it serves, unless the deployment has just one.
    model: str | None = None
    # Which tokenizer or gateway it is, from 0, where there are several.
    number: int | None = None


class Report(Message):
    """Tells the supervisor an actor's state."""

    info: ActorInfo
    memory: MemoryUse | None = None


class CloseHttp(Message):
    """A gateway asks for all gateways to be stopped, and their ports closed, while the rest runs on."""


class ActorList(Message):
    """Every actor's state, which the supervisor sends to all of them whenever it changes."""

    actors: list[ActorInfo]
    draining: bool = False
    # Only clients are sent these.
    models: list[ModelEntry] | None = None


class AskStatus(Message):
    id: int
    with_metrics: bool = False


class Load(msgspec.Struct):
    running: int = 0
    waiting: int = 0
    kv_pages_in_use: int = 0
    kv_pages: int = 0
    preemptions: int = 0
    dropped_frames: int = 0
    replicas: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    # With offloading: prompt tokens that the device lacked, and those of them that host memory or the folder had.
    offload_queried_tokens: int = 0
    offload_hit_tokens: int = 0


class Status(Message):
    id: int
    load: Load
    actors: list[ActorInfo] = []
    draining: bool = False
    metrics: RequestMetrics | None = None
    # The scheduler's count of steps, by their tokens.
    step_tokens: Histogram | None = None

    def add_actors(self, better_known: Iterable[ActorInfo]) -> None:
        """Merges in the actors that one supervisor knows. Each hop does this, since supervisors may differ."""
        first = {(actor.host, actor.pid): actor for actor in better_known}
        self.actors = [*first.values(), *(actor for actor in self.actors if (actor.host, actor.pid) not in first)]

    def as_json(self) -> dict[str, object]:
        return {"actors": msgspec.to_builtins(self.actors), **msgspec.structs.asdict(self.load)}
