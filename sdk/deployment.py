"""Starting deployments, and finding them by name."""

import os
from typing import Any

from octavo.async_client import AsyncClient
from octavo.client import Client
from octavo.launch import launch
from octavo.protocol.config.deployments import find_deployment
from octavo.protocol.config.file import Config, without_paths
from octavo.protocol.config.models import each_model, with_models
from octavo.protocol.config.settings import Settings, parse_settings
from octavo.protocol.errors import StartupError

Model = str | os.PathLike[str]


def serve(model: Model | None = None, *more_models: Model, detach: bool = False, **settings: Any) -> Client:
    """Starts a deployment, and returns a client of its first model once it is ready. The settings are `octavo serve`'s.

    It stops on leaving a `with` block or when this process ends, unless `detach` is set. It has HTTP only if
    given a `port`. `config` names a file of settings, which the arguments override.
    """
    return Client(serve_async(model, *more_models, detach=detach, **settings))


def connect(name: str, model: str | None = None, *, wait: bool = True) -> Client:
    """Connects to a model of a running deployment, by default its first, and with `wait` waits for it to load."""
    return Client(connect_async(name, model, wait=wait))


async def serve_async(
    model: Model | None = None, *more_models: Model, detach: bool = False, **settings: Any
) -> AsyncClient:
    """The asyncio form of `serve`. Cancelling it stops the deployment."""
    file = Config(settings.pop("config", None))
    models = [without_paths(one) for one in (model, *more_models) if one is not None]
    with file.blamed(overridden=settings):
        checked = _checked(with_models(file.values | settings, models))
    return await AsyncClient._open(await launch(checked, detach), stops_on_exit=not detach)


async def connect_async(name: str, model: str | None = None, *, wait: bool = True) -> AsyncClient:
    return await AsyncClient._open(find_deployment(name), False, model, wait)


def _checked(settings: dict[str, Any]) -> Settings:
    for name in ("join", "only"):
        if settings.get(name) is not None:
            raise StartupError(f"bad setting: {name} runs only part of a deployment, so use `octavo serve` for it")
    either = [(name, ("port", "grpc_port")) for name in ("host", "api_key", "api_key_file", "tls_cert")]
    http_only = [(name, ("port",)) for name in ("lora_folder", "cors_origin", "allowed_host")]
    for name, ports in (*either, *http_only):
        if settings.get(name) is not None and all(settings.get(port) is None for port in ports):
            raise StartupError(f"bad setting: {name} needs a port, without which there is no HTTP")
    each_model(checked := parse_settings(without_paths(settings)))
    return checked
