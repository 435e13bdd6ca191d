"""Messages about the cluster itself: who is running, and how busy it is."""

from typing import Literal

import msgspec

from octavo.protocol.codec import Message

Role = Literal["supervisor", "gateway", "tokenizer", "scheduler", "worker"]
State = Literal["starting", "ready"]


class Report(Message):
    """An actor's word to the supervisor."""

    state: State
    peak_device_bytes: int | None = None
    weight_bytes: int | None = None


class ActorInfo(msgspec.Struct, omit_defaults=True):
    role: Role
    pid: int
    state: State
    replica: int | None = None
    rank: int | None = None
    peak_device_bytes: int | None = None
    weight_bytes: int | None = None


class Roster(Message):
    """The supervisor's word to every actor, sent whenever it changes."""

    actors: list[ActorInfo]


class AskStatus(Message):
    id: int


class Load(msgspec.Struct):
    running: int = 0
    waiting: int = 0
    kv_pages_in_use: int = 0
    kv_pages: int = 0
    preemptions: int = 0
    dropped_frames: int = 0


class Status(Message):
    id: int
    load: Load
    actors: list[ActorInfo] = []

    def as_json(self) -> dict[str, object]:
        return {"actors": msgspec.to_builtins(self.actors), **msgspec.structs.asdict(self.load)}
