"""The routes under `/v2`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from aiohttp import web
from aiohttp.typedefs import Handler

from octavo.protocol.errors import RequestError, ServingError
from octavo.services.gateway.http import sse
from octavo.services.gateway.http.apis import STATE, Api, is_healthy
from octavo.services.gateway.http.bodies import json_response, read_bytes, read_object
from octavo.services.gateway.triton.http_bodies import InferBody, generate_call, generate_heading, generate_object
from octavo.services.serving.json_parsing import parse_object
from octavo.services.serving.models import ServedModel
from octavo.services.serving.triton import models
from octavo.services.serving.triton.inference import errors_with_request_id, infer_once, infer_streamed
from octavo.services.serving.triton.inputs import InferRequest
from octavo.services.serving.triton.responses import Outputs

routes = web.RouteTableDef()


def _for_models(method: str, ending: str) -> Callable[[Handler], Handler]:
    """Adds a route, with and without a version. A name may hold slashes, so the route with no ending must come last."""

    def register(handler: Handler) -> Handler:
        for path in ("/v2/models/{model:.+}/versions/{version}", "/v2/models/{model:.+}"):
            routes.route(method, path + ending)(handler)
        return handler

    return register


def _use_model(request: web.Request) -> AbstractAsyncContextManager[tuple[ServedModel, models.TritonModel]]:
    names = request.match_info
    return models.use_model(request.app[STATE].registry, names["model"], names.get("version", ""))


@routes.get("/v2/health/live")
async def live(request: web.Request) -> web.Response:
    return web.Response()


@routes.get("/v2/health/ready")
async def ready(request: web.Request) -> web.Response:
    return web.Response(status=200 if await is_healthy(request) else 400)


@_for_models("GET", "/ready")
async def model_ready(request: web.Request) -> web.Response:
    name, version = request.match_info["model"], request.match_info.get("version", "")
    return web.Response(status=200 if await models.is_model_ready(request.app[STATE].registry, name, version) else 400)


@routes.get("/v2")
async def server_metadata(request: web.Request) -> web.Response:
    return json_response(models.server_metadata())


@_for_models("GET", "/config")
async def model_config(request: web.Request) -> web.Response:
    async with _use_model(request) as (_, model):
        return json_response(models.model_config(model))


@_for_models("GET", "")
async def model_metadata(request: web.Request) -> web.Response:
    async with _use_model(request) as (_, model):
        return json_response(models.model_metadata(model))


@routes.post("/v2/repository/index")
async def repository_index(request: web.Request) -> web.Response:
    body = await parse_object(await read_bytes(request) or b"{}")
    return json_response(await models.repository_index(request.app[STATE].registry, bool(body.get("ready"))))


@_for_models("POST", "/infer")
async def infer(request: web.Request) -> web.Response:
    body = await InferBody.read(request)
    with errors_with_request_id(body.fields.id):
        async with _use_model(request) as (served, model):
            call = body.call(model)
            response = await body.response(call, await infer_once(served, call))
    response.enable_compression()  # if the client accepts it
    return response


async def _read_generate(request: web.Request, model: models.TritonModel) -> InferRequest:
    body = await read_object(request, has_id_lists=True)
    if not isinstance(request_id := body.pop("id", None) or "", str):
        raise RequestError("must be a string", "id")
    with errors_with_request_id(request_id):
        return generate_call(model, request_id, body)


@_for_models("POST", "/generate")
async def generate(request: web.Request) -> web.Response:
    async with _use_model(request) as (served, model):
        call = await _read_generate(request, model)
        with errors_with_request_id(call.id):
            return json_response(generate_object(generate_heading(call), await infer_once(served, call)))


@_for_models("POST", "/generate_stream")
async def generate_stream(request: web.Request) -> web.StreamResponse:
    async with _use_model(request) as (served, model):
        return await _stream(request, served, await _read_generate(request, model))


async def _stream(request: web.Request, served: ServedModel, call: InferRequest) -> web.StreamResponse:
    heading = generate_heading(call)
    response: web.StreamResponse | None = None

    async def send(replies: list[Outputs], last: bool) -> None:
        nonlocal response
        if response is None:
            response = await sse.start(request)
        if events := sse.events([generate_object(heading, reply) for reply in replies]):
            await (response.write_eof(events) if last else response.write(events))

    try:
        with errors_with_request_id(call.id):
            await infer_streamed(served, call, send)
    except ServingError as error:
        if response is None:
            raise
        await response.write_eof(sse.events([{"error": str(error)}]))
    assert response is not None
    return response


API = Api(list(routes), ("/v2",), lambda error: {"error": str(error)}, {429: 503})
