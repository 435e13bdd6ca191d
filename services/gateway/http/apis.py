"""What joins an API to the gateway: the state that its routes can reach, and the shape that its errors take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from octavo.protocol.actor import Actor
from octavo.protocol.errors import ServingError
from octavo.protocol.logs import TRACE, loggable_reason
from octavo.protocol.messages.control import ActorInfo
from octavo.protocol.shared_memory import Totals
from octavo.services.gateway.http.bodies import json_response, read_object
from octavo.services.gateway.totals import GatewayMetrics
from octavo.services.serving.errors import StatusError, as_serving_error, status_code
from octavo.services.serving.images import chat_body_bytes
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import ModelRegistry
from octavo.services.serving.responses.store import ResponseStore


@dataclass(frozen=True)
class GatewayState:
    actor: Actor
    registry: ModelRegistry
    responses: ResponseStore
    totals: Totals[GatewayMetrics]

    @property
    def actors(self) -> list[ActorInfo]:
        """The actors that the gateway's own supervisor knows."""
        return self.actor.actors or [self.actor.info]


STATE = web.AppKey("state", GatewayState)


async def read_chat(request: web.Request) -> Json:
    """Reads a body that may hold images."""
    return await read_object(request, chat_body_bytes(request.app[STATE].registry))


def named_model(request: web.Request) -> str | None:
    """The `model` in the query, for routes whose body cannot name one."""
    return request.query.get("model") or None


async def is_healthy(request: web.Request) -> bool:
    """Whether the model in the query could serve a request, or any model if the query names none."""
    registry = request.app[STATE].registry
    if (name := named_model(request)) is None:
        return await registry.is_healthy()
    return (model := registry.get(name)) is not None and await model.is_healthy()


@dataclass(frozen=True)
class Api:
    routes: Sequence[web.AbstractRouteDef]
    # Errors on these paths, and on any under them, take this API's shape.
    paths: tuple[str, ...]
    error_body: Callable[[ServingError], object]
    # The statuses that this API uses in place of the usual ones.
    statuses: Mapping[int, int] = field(default_factory=dict)

    def owns(self, path: str) -> bool:
        return any(path == own or (own != "/" and path.startswith(f"{own}/")) for own in self.paths)

    def refuse(self, error: ServingError) -> web.Response:
        """The response for an error. A handler calls this itself on a path that another API owns."""
        _record_failure(status := status_code(error), error.kind, loggable_reason(error.info()))
        if isinstance(error, StatusError):
            return error_response(self.error_body(error), status, error.headers)
        return error_response(self.error_body(error), self.statuses.get(status, status))


def _record_failure(status: int, kind: str, reason: str) -> None:
    """Notes the failure for the request's log line, under its label in `/metrics`."""
    TRACE.get().fail({401: "unauthorized", 403: "unauthorized", 404: "unknown"}.get(status, kind), reason)


def error_response(body: object, status: int, headers: Mapping[str, str] | None = None) -> web.Response:
    return json_response(body, status, {**(headers or {}), **({"Retry-After": "1"} if status in (429, 503) else {})})


def shape_errors(apis: Sequence[Api]) -> Middleware:
    """Turns any exception into an error response. A path goes to the last API that owns it, or else to the first."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPException as caught:
            _record_failure(caught.status, "invalid", caught.reason)  # the path is the client's text, so is not logged
            allowed = {"Allow": caught.headers["Allow"]} if "Allow" in caught.headers else {}
            reason = f"{caught.reason}: {request.method} {request.raw_path[:200]}"
            error: ServingError = StatusError(reason, caught.status, allowed)
        except ConnectionError:
            return web.Response(status=499)  # the client hung up, so no one reads this
        except Exception as caught:
            error = as_serving_error(caught)
        return next((one for one in reversed(apis) if one.owns(request.path)), apis[0]).refuse(error)

    return middleware
