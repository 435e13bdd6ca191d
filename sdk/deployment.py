"""Starting deployments, and finding them by name."""

import asyncio
import os
from typing import Any

from octavo.async_client import AsyncClient
from octavo.client import Client
from octavo.protocol.deployments import Deployment, find_deployment
from octavo.protocol.errors import StartupError
from octavo.protocol.settings import parse_settings


def _launch(model: str | os.PathLike[str], detach: bool, settings: dict[str, Any]) -> Deployment:
    from octavo.services.supervisor.launch import launch

    if "host" in settings and settings.get("port") is None:
        raise StartupError("bad setting: host needs a port, without which there is no HTTP")
    given = {"model": model, **settings}
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    return launch(parse_settings(plain), detach)


def serve(model: str | os.PathLike[str], *, detach: bool = False, **settings: Any) -> Client:
    """Starts a deployment, and returns once it is ready. The settings are those of `octavo serve`.

    It stops on leaving a `with` block or when this process ends, unless `detach` is set. It has HTTP only if
    given a `port`.
    """
    return Client(AsyncClient._open(_launch(model, detach, settings), stops_on_exit=not detach))


def connect(name: str) -> Client:
    """Connects to a running deployment, waiting for it if it is still loading."""
    return Client(connect_async(name))


async def serve_async(model: str | os.PathLike[str], *, detach: bool = False, **settings: Any) -> AsyncClient:
    deployment = await asyncio.to_thread(_launch, model, detach, settings)
    return await AsyncClient._open(deployment, stops_on_exit=not detach)


async def connect_async(name: str) -> AsyncClient:
    return await AsyncClient._open(find_deployment(name), stops_on_exit=False)
