"""The models that are served, and the registry in which a request finds its own by name."""

import asyncio
import contextlib
import importlib.metadata
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from octavo.protocol.client.model import ClientContext, ModelClient
from octavo.protocol.client.models import ModelSet
from octavo.protocol.config.deployments import find_deployment
from octavo.protocol.errors import RequestError, UnavailableError, UnknownModelError
from octavo.protocol.logs import TRACE
from octavo.protocol.messages.models import ModelEntry
from octavo.protocol.messages.pooling import PoolingInfo
from octavo.protocol.messages.requests import ModelInfo
from octavo.protocol.messages.speech import SpeechInfo
from octavo.protocol.storage.adapter_names import NameJournal

# It is read at start-up, since the package may be upgraded under a running server.
OCTAVO_VERSION = importlib.metadata.version("octavo")
_CONNECT_TIMEOUT_S = 30
# A model whose tokenizer is frozen must not hold up a list that all models are in.
_ADAPTERS_TIMEOUT_S = 1

# Whether a model can do what a request asks.
Ability = Callable[[ModelInfo], bool]


def generates(info: ModelInfo) -> bool:
    return info.abilities is None


class ServedModel(ModelClient):
    def __init__(self, entry: ModelEntry, context: ClientContext) -> None:
        super().__init__(entry, context)
        self._journal = NameJournal(self.store.root.parent)

    def may(self, ability: Ability) -> bool:
        """Whether it has the ability, or might have it. One that failed before its files were read might generate."""
        if self.last_info:
            return ability(self.last_info)
        if (tasks := self.entry.tasks) is None and self.entry.state != "failed":
            return True
        pooling = PoolingInfo(tasks=tasks, width=0) if tasks else None
        speech = SpeechInfo(self.entry.speech_tasks) if self.entry.speech_tasks else None
        return ability(ModelInfo(self.name, 0, 0, 0, False, pooling=pooling, speech=speech))

    async def is_healthy(self) -> bool:
        """Whether a request could be served now, or once the model has loaded on demand."""
        if self.settings.on_demand and self.entry.state in ("unloaded", "loading"):
            return not self._context.draining
        status = await self.status()
        return bool(status.load.replicas) and not (status.draining or self._context.draining)

    async def adapters(self) -> list[str]:
        """The names of its adapters, as the run folder has them if it cannot say. This does not load the model."""
        if not self.settings.adapter_slots:
            return []
        with contextlib.suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(_ADAPTERS_TIMEOUT_S):
                await self.wait_for_handshake()
                return await self.connection.adapters()
        return await asyncio.to_thread(self._journal.names, self.settings.lora)

    def may_have_adapter(self, name: str) -> bool:
        return bool(self.settings.adapter_slots) and (name in self.settings.lora or self._journal.has(name))


class ModelRegistry(ModelSet[ServedModel]):
    """The models of one endpoint."""

    @contextlib.asynccontextmanager
    async def use(
        self, name: str | None, ability: Ability = generates, brings_adapter: bool = False
    ) -> AsyncIterator[tuple[ServedModel, str | None]]:
        """Gives the model and the adapter that a request names, and keeps the model loaded during the block.

        A request that names none gets the first model with the `ability`. The model's tokenizer checks the adapter.
        """
        while True:
            model, adapter = await self.resolve(name, ability, brings_adapter)
            if trace := TRACE.get(None):
                trace.model = model.name
            async with model.hold():
                # What a model can do may not have been known before it loaded.
                if name is not None or model is self.first_with(ability):
                    yield model, adapter
                    return

    @contextlib.asynccontextmanager
    async def use_base(self, name: str | None, ability: Ability = generates) -> AsyncIterator[ServedModel]:
        """As `use`, for a request that an adapter makes no difference to. An unknown adapter is still refused."""
        async with self.use(name, ability) as (model, adapter):
            if adapter is not None and adapter not in await model.connection.adapters():
                raise UnknownModelError(f"{adapter[:200]!r} is not served here", "model")
            yield model

    async def resolve(
        self, name: str | None, ability: Ability = generates, brings_adapter: bool = False
    ) -> tuple[ServedModel, str | None]:
        """Finds a model's name, `MODEL:ADAPTER`, or an adapter that one model has. This loads nothing."""
        if name is None:
            return self.first_with(ability), None
        if model := self.get(name):
            return model, None
        if found := self.split(name):
            # An adapter's own name may begin with its model's.
            is_whole = (brings_adapter and self.is_single) or name in await found[0].adapters()
            return (found[0], name) if is_whole else found
        if self.is_single:
            return self.default, name
        # The models that seem to have it are asked first, so that a request seldom waits for all.
        owners = await _owners([one for one in self.models if one.may_have_adapter(name)], name)
        owners = owners or await _owners(self.models, name)
        if len(owners) > 1:
            choices = " or ".join(repr(f"{owner.name}:{name}") for owner in owners)
            raise RequestError(f"several models have an adapter of that name, so write {choices}", "model")
        if not owners and not brings_adapter:
            raise self.unknown(name)
        return owners[0] if owners else self.first_with(ability), name

    def split(self, name: str) -> tuple[ServedModel, str] | None:
        """Splits `MODEL:REST`. A model's own name may hold a colon, so the longest that fits is taken."""
        bases = [base for base in self._by_name if name.startswith(f"{base}:")]
        return (self._by_name[base], name[len(base) + 1 :]) if (base := max(bases, key=len, default="")) else None

    def first_with(self, ability: Ability = generates) -> ServedModel:
        """The first model that is not known to lack the ability, or else the first of all, which will refuse."""
        return next((model for model in self.models if model.may(ability)), None) or self.default

    async def is_healthy(self) -> bool:
        """Whether any model could serve a request. One that has failed must not take the others out of service."""
        checks = [asyncio.ensure_future(model.is_healthy()) for model in self.models]
        try:
            for check in asyncio.as_completed(checks):
                if await check:
                    return True
            return False
        finally:
            for task in checks:
                task.cancel()

    @property
    def is_idle(self) -> bool:
        return all(model.connection.idle for model in self.models)

    def set_draining(self, draining: bool) -> None:
        """While it drains, new requests are refused and open ones go on."""
        self._context.draining = draining
        for model in self.models:
            model.connection.draining = draining


async def _owners(models: Sequence[ServedModel], adapter: str) -> list[ServedModel]:
    lists = await asyncio.gather(*(model.adapters() for model in models))
    return [model for model, names in zip(models, lists, strict=True) if adapter in names]


@contextlib.asynccontextmanager
async def connect(deployment_name: str, model_name: str | None = None) -> AsyncIterator[ServedModel]:
    """Opens one model of a running deployment, by default the first, for a program other than its gateway."""
    async with connect_all(deployment_name) as registry, open_model(registry, model_name) as model:
        yield model


@contextlib.asynccontextmanager
async def open_model(registry: ModelRegistry, name: str | None) -> AsyncIterator[ServedModel]:
    """Waits for a base model, and keeps it loaded during the block."""
    if (model := registry.default if name is None else registry.get(name)) is None:
        raise registry.unknown(name or "")
    async with model.hold():
        if model.entry.state != "failed":
            await model.connection.wait_until_serving(_CONNECT_TIMEOUT_S)
        yield model


@contextlib.asynccontextmanager
async def connect_all(deployment_name: str) -> AsyncIterator[ModelRegistry]:
    deployment = find_deployment(deployment_name)
    shared_folder = Path(deployment.shared_folder) if deployment.shared_folder else None
    with contextlib.closing(ModelRegistry(ServedModel, Path(deployment.folder), shared_folder, "client")) as registry:
        registry.follow()
        yield registry


async def model_info(deployment_name: str) -> ModelInfo:
    async with connect(deployment_name) as model:
        return model.info
