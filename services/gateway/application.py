"""Puts the routes, and what stands before them, together."""

from aiohttp import web

from octavo.services.gateway import access, metrics, mii, probes
from octavo.services.gateway.dialects import shape_errors
from octavo.services.gateway.openai import routes as openai
from octavo.services.gateway.state import CLUSTER, Cluster
from octavo.services.gateway.tgi import routes as tgi
from octavo.services.gateway.traffic import Traffic, add_request_id
from octavo.services.gateway.triton import routes as triton
from octavo.services.gateway.ui import routes as ui

DIALECTS = [openai.DIALECT, tgi.DIALECT, mii.DIALECT, triton.DIALECT]
ROUTES = [*probes.routes, *metrics.routes, *ui.ROUTES, *(route for dialect in DIALECTS for route in dialect.routes)]
_OPEN_PATHS = access.PROBES | {route.path for route in ui.OPEN_ROUTES}


def make_application(cluster: Cluster, key: access.ApiKey, traffic: Traffic) -> web.Application:
    app = web.Application(
        middlewares=[shape_errors(DIALECTS), *([access.require_key(key, _OPEN_PATHS)] if key else [])]
    )
    app[CLUSTER] = cluster
    app.add_routes(ROUTES)
    if origins := cluster.actor.settings.cors_origin:
        access.allow_origins(app, origins)
    app.middlewares.insert(0, traffic.middleware)
    app.on_response_prepare.append(add_request_id)
    return app
