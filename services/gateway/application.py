"""Builds the aiohttp application from each API's routes and the middleware."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from octavo.protocol.config.settings import Settings
from octavo.services.gateway import mii
from octavo.services.gateway.anthropic import routes as anthropic
from octavo.services.gateway.http.apis import STATE, GatewayState, shape_errors
from octavo.services.gateway.monitoring import routes as monitoring
from octavo.services.gateway.monitoring.tracker import RequestTracker, add_request_id
from octavo.services.gateway.openai import routes as openai
from octavo.services.gateway.pooling import routes as pooling
from octavo.services.gateway.pooling import tei
from octavo.services.gateway.security import auth, origins
from octavo.services.gateway.tgi import routes as tgi
from octavo.services.gateway.triton import routes as triton
from octavo.services.gateway.ui import routes as ui
from octavo.services.serving.errors import StatusError

APIS = [openai.API, anthropic.API, tgi.API, mii.API, triton.API, tei.API, pooling.OPENAI_API, pooling.COHERE_API]
ROUTES = [*monitoring.routes, *ui.ROUTES, *(route for api in APIS for route in api.routes)]
_OPEN_PATHS = auth.PROBES | {route.path for route in ui.OPEN_ROUTES}


def _check_access(settings: Settings, key: auth.ApiKey, on_loopback: bool) -> Middleware:
    """The access checks. A key already keeps other sites out, and only the operator knows a public server's names."""
    checks_host, hosts = settings.allowed_host or (on_loopback and not key), origins.allowed_hosts(settings)

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if checks_host:
            origins.check_host(request, hosts)
        if request.method not in ("GET", "HEAD") or request.path not in _OPEN_PATHS:  # even if it is no route
            if not key:
                origins.check_origin(request, settings.cors_origin)
            elif not key.accepts(request.headers.get("Authorization", ""), request.headers.get("X-Api-Key", "")):
                raise StatusError(auth.NO_KEY, 401, {"WWW-Authenticate": "Bearer"})
        return await handler(request)

    return middleware


def make_application(
    state: GatewayState, key: auth.ApiKey, tracker: RequestTracker, on_loopback: bool
) -> web.Application:
    settings = state.actor.settings
    app = web.Application(middlewares=[shape_errors(APIS), _check_access(settings, key, on_loopback)])
    app[STATE] = state
    app.add_routes(ROUTES)
    if settings.cors_origin:
        origins.allow_origins(app, settings.cors_origin)
    app.middlewares.insert(0, tracker.middleware)
    app.on_response_prepare.append(add_request_id)
    return app
