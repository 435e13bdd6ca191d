"""Messages about a deployment's set of models, between its supervisor and its clients."""

from typing import Any, Literal

import msgspec

from octavo.protocol.errors import ErrorInfo
from octavo.protocol.messages.pooling import Task
from octavo.protocol.messages.speech import SpeechTask
from octavo.protocol.transport.codec import Message

ModelState = Literal["unloaded", "loading", "ready", "draining", "failed"]
# The name in a client's `Hello` to the supervisor.
CLIENT = "client"


class ModelEntry(msgspec.Struct, frozen=True):
    """One model of a deployment."""

    name: str
    # Its run folder, with its settings, sockets and adapters.
    folder: str
    state: ModelState
    # Why it failed.
    error: str = ""
    # How many times its processes have been started.
    loads: int = 0
    # Its pooling tasks, by its files. They are none if it generates, and None until those have been read.
    tasks: tuple[Task, ...] | None = None
    speech_tasks: tuple[SpeechTask, ...] = ()


class Share(msgspec.Struct, frozen=True):
    """A model's part of the devices that it shares with others."""

    # Its place in the file by which models tell each other that they are busy.
    slot: int = 0
    # The memory that each rank should keep to, or None if the model is alone.
    memory_bytes: int | None = None


class MemoryUse(msgspec.Struct, frozen=True):
    """A rank's memory, with its KV cache full."""

    held_bytes: int
    # What it would need with the smallest cache that keeps its limits.
    least_bytes: int


class HoldModel(Message):
    """Loads a model if need be, and keeps it loaded until `ReleaseModel` or the end of the session."""

    id: int
    name: str


class ReleaseModel(Message):
    """Ends the `HoldModel` with this id, whether or not it has been answered."""

    id: int


class LoadModel(Message):
    """Adds a model to the deployment."""

    id: int
    name: str
    settings: dict[str, Any]


class UnloadModel(Message):
    """Removes a model from the deployment."""

    id: int
    name: str
    drain: bool


class ModelReply(Message):
    """Answers `HoldModel`, `LoadModel` or `UnloadModel`. The list of models that shows the outcome comes before it."""

    id: int
    error: ErrorInfo | None = None


ModelCommand = HoldModel | ReleaseModel | LoadModel | UnloadModel
