"""The models that are served, and the registry in which a request finds its own by name."""

import asyncio
import contextlib
import importlib.metadata
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from octavo.protocol.actor import RunFolder
from octavo.protocol.client.connection import Connection
from octavo.protocol.config.deployments import find_deployment
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import UnavailableError, UnknownModelError
from octavo.protocol.messages.control import Load, Status
from octavo.protocol.messages.requests import ModelInfo
from octavo.protocol.storage.adapter_store import AdapterStore

# It is read at start-up, since the package may be upgraded under a running server.
OCTAVO_VERSION = importlib.metadata.version("octavo")
STATUS_TIMEOUT_S = 5
_CONNECT_TIMEOUT_S = 30


@dataclass(frozen=True)
class ServedModel:
    """One base model and its LoRA adapters, behind a connection to the model's own tokenizer."""

    settings: Settings
    connection: Connection
    store: AdapterStore

    @property
    def info(self) -> ModelInfo:
        """The model's limits and abilities. It raises `UnavailableError` unless the model is serving."""
        return self.connection.require_serving()

    async def status(self, with_metrics: bool = False) -> Status:
        """Asks the tokenizer and the scheduler. If either fails to answer, the status shows no replicas."""
        try:
            async with asyncio.timeout(STATUS_TIMEOUT_S):
                return await self.connection.status(with_metrics)
        except (UnavailableError, TimeoutError):
            return Status(0, Load())

    async def is_healthy(self) -> bool:
        """Whether a request could be served now."""
        status = await self.status()
        return bool(status.load.replicas) and not (status.draining or self.connection.draining)


class ModelRegistry:
    """The models of one endpoint. The first is the default, which serves the APIs whose requests name no model."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models, self.default = models, models[0]
        self._by_name = {name: model for model in models for name in model.settings.model_names}

    def resolve(self, name: str | None) -> tuple[ServedModel, str | None]:
        """The model and the adapter that a request names.

        A name that no base model has is taken for an adapter of the default model, whose tokenizer checks it.
        """
        model = self._by_name.get(name or "")
        return (model, None) if model else (self.default, name)

    async def find(self, name: str | None) -> ServedModel:
        """The model that a request names, for a request that does not generate. An unknown adapter is refused."""
        model, adapter = self.resolve(name)
        if adapter is not None and adapter not in await model.connection.adapters():
            raise UnknownModelError(f"{adapter[:200]!r} is not served here", "model")
        return model


@contextlib.asynccontextmanager
async def connect(deployment_name: str) -> AsyncIterator[ServedModel]:
    """Opens the model of a running deployment, for a program other than its gateway."""
    deployment = find_deployment(deployment_name)
    settings = RunFolder(Path(deployment.folder)).read_settings()
    shared = RunFolder(Path(deployment.shared_folder or deployment.folder))
    with contextlib.closing(Connection(shared.address("tokenizer"), "client")) as connection:
        await connection.wait_until_serving(_CONNECT_TIMEOUT_S)
        yield ServedModel(settings, connection, AdapterStore(shared.path))


async def model_info(deployment_name: str) -> ModelInfo:
    async with connect(deployment_name) as model:
        return model.info
