"""A client's view of all the models of a deployment."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from octavo.protocol.actor import RunFolder
from octavo.protocol.client.model import ClientContext, ModelClient
from octavo.protocol.client.supervisor import SupervisorClient
from octavo.protocol.errors import StartupError, UnavailableError, UnknownModelError
from octavo.protocol.messages.control import ActorInfo, ActorList, Load, Status
from octavo.protocol.messages.models import LoadModel, ModelEntry, UnloadModel

M = TypeVar("M", bound=ModelClient)


class ModelSet(Generic[M]):
    """The models, in order. The list comes from the run folder at first, and after `follow` from the supervisor."""

    def __init__(
        self,
        model_class: type[M],
        folder: Path,
        shared_folder: Path | None,
        client_name: str,
        on_change: Callable[[], None] = lambda: None,
        max_unread_tokens: float = math.inf,
    ) -> None:
        self._model_class, self._folder = model_class, RunFolder(folder)
        self._context = ClientContext(client_name, self.follow, on_change, max_unread_tokens, shared_folder)
        self.shared_folder = shared_folder or folder
        self._supervisor: SupervisorClient | None = None
        self.models: list[M] = []
        self.actors: list[ActorInfo] = []
        self._by_name: dict[str, M] = {}
        # No supervisor lists the one model of a deployment whose parts are separate services.
        self.is_listed = False
        if (entries := self._folder.read_models()) is not None:
            self._update(entries)
        else:
            entries = [ModelEntry(self._folder.read_settings().public_model_name, str(folder), "loading")]
            self._update(entries, is_listed=False)

    @property
    def is_single(self) -> bool:
        """Whether there is just one model, and it stays loaded. Reports then leave out the list of models."""
        return len(self.models) == 1 and not self.models[0].settings.on_demand

    @property
    def default(self) -> M:
        if not self.models:
            raise UnavailableError("the deployment has no model. Add one with `octavo load`")
        return self.models[0]

    def get(self, name: str) -> M | None:
        """The base model with this name or alias."""
        return self._by_name.get(name)

    def unknown(self, name: str) -> UnknownModelError:
        served = ", ".join(repr(model.name) for model in self.models) or "none"
        return UnknownModelError(f"{name[:200]!r} is not served here. The models are {served}", "model")

    def follow(self) -> SupervisorClient:
        """Connects to the supervisor, which from then on reports each change."""
        if self._supervisor is None:
            if self._context.closed_because:
                raise UnavailableError(self._context.closed_because)
            self._supervisor = SupervisorClient(self._folder.address("supervisor"), self._note_list)
        return self._supervisor

    def refresh(self) -> None:
        """Reads the list again, for a client that does not follow the supervisor."""
        if self._supervisor is None and (entries := self._folder.read_models()) is not None:
            self._update(entries)

    async def change(self, command: LoadModel | UnloadModel) -> None:
        """Loads or unloads a model, and returns when that is done."""
        self.refresh()
        if not self.is_listed:
            raise StartupError("this deployment runs as separate services, or an older release, so its model is fixed")
        if error := await self.follow().ask(command):
            raise StartupError(error.reason) if error.kind == "failed" else error.exception()

    async def statuses(self, with_metrics: bool = False) -> list[tuple[M, Status]]:
        models = self.models
        return list(zip(models, await asyncio.gather(*(one.status(with_metrics) for one in models)), strict=True))

    def describe(self, statuses: Sequence[tuple[M, Status]], actors: Sequence[ActorInfo] = ()) -> dict[str, Any]:
        """What `/status` answers: every actor, the sum of the models' loads, and each model's own."""
        columns = zip(*(msgspec.structs.astuple(status.load) for _, status in statuses), strict=True)
        whole = Status(0, Load(*map(sum, columns)))
        for known in (*(status.actors for _, status in statuses), actors or self.actors):
            whole.add_actors(known)
        if self.is_single:
            return whole.as_json()
        return whole.as_json() | {"models": [describe_model(model, status) for model, status in statuses]}

    def close(self, reason: str = "the client was closed") -> None:
        self._context.closed_because = self._context.closed_because or reason
        for model in self.models:
            model.close()
        if self._supervisor:
            self._supervisor.close(reason)

    def _note_list(self, message: ActorList) -> None:
        self.actors = message.actors
        if message.models is not None:
            self._update(message.models)
            self._context.on_change()

    def _update(self, entries: list[ModelEntry], is_listed: bool = True) -> None:
        self.is_listed = is_listed
        earlier, self.models = {model.entry.folder: model for model in self.models}, []
        for entry in entries:
            if model := earlier.pop(entry.folder, None):
                model.update(entry)
                self.models.append(model)
            else:
                with contextlib.suppress(FileNotFoundError):  # it has been unloaded since this list was made
                    self.models.append(self._model_class(entry, self._context))
        for model in earlier.values():
            model.remove()
        self._by_name = {name: model for model in self.models for name in model.settings.model_names}


def describe_model(model: ModelClient, status: Status) -> dict[str, Any]:
    entry, settings = model.entry, model.settings
    # Where the parts are separate services, no supervisor says that the model is ready.
    state = "ready" if entry.state == "loading" and not entry.loads and status.load.replicas else entry.state
    facts = {"name": entry.name, "model": settings.model, "state": state, "error": entry.error or None}
    return facts | {"on_demand": settings.on_demand, "loads": entry.loads} | msgspec.structs.asdict(status.load)
