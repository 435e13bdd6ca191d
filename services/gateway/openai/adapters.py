"""vLLM's routes for loading and unloading adapters. They work only where the operator has named a folder."""

from pathlib import Path
from typing import TypeVar

import msgspec
from aiohttp import web

from octavo.protocol.client.uploads import staged
from octavo.protocol.conversion import parse, without_nulls
from octavo.protocol.errors import RequestError, field_names
from octavo.protocol.messages.adapters import Upload
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.services.gateway.http.apis import STATE
from octavo.services.gateway.http.bodies import json_response, read_object
from octavo.services.serving.errors import StatusError
from octavo.services.serving.models import ServedModel

routes = web.RouteTableDef()

_FIELD_NAMES = {"name": "lora_name", "weights": "lora_path"}


class _Unload(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    lora_name: str
    # The base model. By default, the first that has a `lora_folder`.
    model: str | None = None


class _Load(_Unload, kw_only=True, forbid_unknown_fields=True):
    lora_path: str
    load_inplace: bool = False


T = TypeVar("T", bound=_Unload)


async def _read(request: web.Request, body_class: type[T]) -> tuple[T, ServedModel, Path]:
    registry, advice = request.app[STATE].registry, "Start the deployment with --lora-folder"
    if not (enabled := [model for model in registry.models if model.settings.lora_folder]):
        raise StatusError(f"loading and unloading adapters over HTTP is off. {advice}", 403)
    body = parse(without_nulls(await read_object(request)), body_class)
    if (model := enabled[0] if body.model is None else registry.get(body.model)) is None:
        raise registry.unknown(body.model or "")
    if (folder := model.settings.lora_folder) is None:
        raise StatusError(f"{model.name!r} takes no adapters over HTTP, since it has no lora_folder", 403)
    return body, model, Path(folder).expanduser().resolve()


def _inside(root: Path, given: str) -> Path:
    """Resolves a path under `root`. One outside and one missing get the same error, which reveals nothing."""
    try:
        if (path := (root / given).resolve()).is_relative_to(root) and path.is_dir():
            return path
    except (OSError, ValueError, RuntimeError):
        pass
    raise RequestError("is not a folder under --lora-folder", "lora_path")


@routes.post("/v1/load_lora_adapter")
async def load(request: web.Request) -> web.Response:
    body, model, root = await _read(request, _Load)

    def stage(store: AdapterStore) -> Upload:
        return store.stage_model(str(_inside(root, body.lora_path)))

    with field_names(_FIELD_NAMES):
        async with model.hold(), staged(model.store, stage) as upload:
            await model.connection.load_adapter(body.lora_name, upload, body.load_inplace)
    return json_response({"id": body.lora_name, "object": "model", "loaded": True})


@routes.post("/v1/unload_lora_adapter")
async def unload(request: web.Request) -> web.Response:
    body, model, _ = await _read(request, _Unload)
    with field_names(_FIELD_NAMES):
        async with model.hold():
            await model.connection.unload_adapter(body.lora_name)
    return json_response({"id": body.lora_name, "object": "model", "loaded": False})
