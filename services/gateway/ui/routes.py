"""The page's files, and the routes that exist for its sake. It generates through OpenAI's routes."""

import asyncio
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from octavo.protocol.messages.metrics import RequestMetrics
from octavo.services.gateway.http.apis import STATE, named_model
from octavo.services.gateway.http.bodies import json_response
from octavo.services.gateway.ui import markdown
from octavo.services.serving.models import ServedModel, generates

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    # A blob is an image that the user has attached.
    "img-src 'self' blob:",
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # With no trusted types allowed, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    # Browsers would look up the host of each link in an answer, which the policy does not cover.
    "X-DNS-Prefetch-Control": "off",
}


def _serve(file: Path) -> Handler:
    content = file.read_bytes()

    async def handler(request: web.Request) -> web.Response:
        return web.Response(body=content, content_type=_TYPES[file.suffix], charset="utf-8", headers=_HEADERS)

    return handler


async def _drop_slash(request: web.Request) -> web.Response:
    """Redirects to `/ui`. Like every address in the page it is relative, so that a proxy's prefix survives."""
    return web.Response(status=307, headers={"Location": "../ui"})


async def _facts(model: ServedModel) -> dict[str, object] | None:
    if (info := model.connection.info or (model.last_info if model.settings.on_demand else None)) is None:
        return None
    names = ("max_length", "has_chat_template", "has_encoder", "takes_images", "device_type", "dtype")
    return {"adapters": await model.adapters(), "generates": generates(info)} | {
        one: getattr(info, one) for one in names
    }


def _totals(metrics: RequestMetrics) -> dict[str, object]:
    counts = ("prompt_tokens", "cached_tokens", "generated_tokens")
    times = ("queued_s", "first_token_s", "inter_token_s", "request_s")
    histograms = {name: msgspec.structs.asdict(getattr(metrics, name)) for name in times}
    return {name: getattr(metrics, name) for name in counts} | histograms


async def _state(request: web.Request) -> web.Response:
    """The page's live view of one model. It loads none, and gives null for what is unknown."""
    state, headers = request.app[STATE], {"Cache-Control": "no-store"}
    registry = state.registry
    if not registry.models:
        return json_response(registry.describe([], state.actors) | {"name": "", "model": None}, headers=headers)
    model = registry.get(named_model(request) or "") or registry.first_with()
    status, facts = await asyncio.gather(model.status(with_metrics=True), _facts(model))
    status.add_actors(state.actors)
    more: dict[str, object] = {
        "name": model.name,
        "draining": status.draining or state.actor.draining,
        "model": facts,
        "totals": status.metrics and _totals(status.metrics),
    }
    if not registry.is_single:
        more["models"] = [
            {"name": one.name, "state": one.entry.state, "error": one.entry.error} for one in registry.models
        ]
    return json_response(status.as_json() | more, headers=headers)


# These files are the same for every deployment, so they need no key.
OPEN_ROUTES = [
    web.get("/ui", _serve(_FOLDER / "index.html")),
    web.get("/ui/", _drop_slash),
    *(web.get(f"/ui/{file.name}", _serve(file)) for kind in ("css", "js", "svg") for file in _FOLDER.glob(f"*.{kind}")),
]
ROUTES = [*OPEN_ROUTES, web.get("/ui/state", _state), web.post("/ui/markdown", markdown.handle)]
