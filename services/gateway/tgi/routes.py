"""`/`, `/generate`, `/generate_stream`, `/tokenize`, `/info` and `/ping`. TEI has some of these paths too."""

from aiohttp import web

from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.errors import RequestError, ServingError, field_names
from octavo.services.gateway.http import sse
from octavo.services.gateway.http.apis import STATE, Api, is_healthy, named_model
from octavo.services.gateway.http.bodies import json_response, read_bytes
from octavo.services.gateway.openai import tokens
from octavo.services.gateway.pooling import tei
from octavo.services.gateway.tgi.metrics import RequestTimer
from octavo.services.serving.errors import StatusError
from octavo.services.serving.generation import max_prompts
from octavo.services.serving.json_encoding import Json, LongArray
from octavo.services.serving.json_parsing import parse_object
from octavo.services.serving.models import OCTAVO_VERSION, ServedModel
from octavo.services.serving.pooling import tei_routing
from octavo.services.serving.pooling.answers import require_task
from octavo.services.serving.tgi import completions
from octavo.services.serving.tgi.requests import TgiRequest, max_best_of
from octavo.services.serving.tgi.responses import Sample, error_body

routes = web.RouteTableDef()


async def _read(request: web.Request) -> Json:
    content = await read_bytes(request, request.app[STATE].actor.settings.tgi.payload_limit)
    try:
        return await parse_object(content, id_field="inputs")
    except RequestError as error:
        raise StatusError(str(error), 400) from None


@routes.post("/")
@routes.post("/generate")
@routes.post("/generate_stream")
async def generate(request: web.Request) -> web.StreamResponse:
    """The model is named by the query, by `adapter_id`, or by both for an adapter of that model."""
    state, given = request.app[STATE], await _read(request)
    if request.path == "/" and (pooled := await tei.answer_root(request, given)) is not None:
        return pooled
    body = TgiRequest.parse(given)
    names = [name for name in (named_model(request), body.parameters.adapter_id) if name is not None]
    with RequestTimer(state) as timer:
        async with state.registry.use(":".join(names) if names else None) as (model, adapter):
            body.parameters.adapter_id = adapter
            return await _run(request, model, body, timer)


async def _run(request: web.Request, model: ServedModel, body: TgiRequest, timer: RequestTimer) -> web.StreamResponse:
    require_task(model, "generate")
    info, is_root = model.info, request.path == "/"
    if not is_root:
        body.stream = request.path == "/generate_stream"
    elif body.parameters.return_full_text is None:
        body.parameters.return_full_text = not info.has_encoder
    body.check(model.settings.tgi, info)
    headers = {"x-compute-type": info.device_type, "x-compute-characters": str(len(body.inputs))}
    async with completions.start(model, body) as group:
        timer.accept()
        if body.stream:
            return await _stream(await sse.start(request, headers), group, Sample(body), timer)
        best, whole = await completions.whole(group, body)
    return json_response([whole] if is_root else whole, headers=headers | timer.succeed(best))


async def _stream(
    response: web.StreamResponse, group: RequestGroup, sample: Sample, timer: RequestTimer
) -> web.StreamResponse:
    try:
        async for updates in group:
            if events := sse.events(sample.events(updates)):
                await response.write(events)
        timer.succeed(sample)
    except ServingError as error:
        timer.fail(error)
        await response.write(sse.events([error_body(error)]))
    await response.write_eof()
    return response


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    if tokens.is_for_vllm(given := await _read(request)):
        return await tokens.tokenize(request, given)
    async with request.app[STATE].registry.use_base(named_model(request)) as model:
        if model.info.pooling:
            return await tei.tokenize(model, given)
        body = TgiRequest.parse(given)
        with field_names({"prompt": "inputs"}):
            [found] = await model.connection.tokenize([body.inputs], add_special_tokens=True)
    utf8 = body.inputs.encode()
    listed = (
        {"id": token_id, "text": utf8[start:stop].decode(), "start": start, "stop": stop}
        for token_id, start, stop in zip(found.token_ids, found.starts, found.stops, strict=True)
    )
    return json_response(LongArray.of(listed))


@routes.get("/")
@routes.get("/ping")
async def ping(request: web.Request) -> web.Response:
    if await is_healthy(request):
        return web.Response()
    return json_response({"error": "unhealthy", "error_type": "healthcheck"}, 503)


@routes.get("/info")
async def describe(request: web.Request) -> web.Response:
    async with request.app[STATE].registry.use_base(named_model(request)) as model:
        rules, info, most_prompts = model.settings.tgi, model.info, max_prompts(model)
        for_tei = tei_routing.describe(info, info.pooling) if info.pooling else {}
    return json_response(
        {
            "model_id": info.model,
            "model_sha": info.commit,
            "model_pipeline_tag": "text2text-generation" if info.has_encoder else "text-generation",
            "max_concurrent_requests": rules.max_concurrent_requests or info.max_sequences + info.max_waiting,
            "max_best_of": max_best_of(rules, info),
            "max_stop_sequences": rules.max_stop_sequences,
            "max_top_n_tokens": rules.max_top_n_tokens,
            "max_input_tokens": info.max_prompt_tokens,
            "max_total_tokens": info.max_length,
            "validation_workers": model.settings.tokenizers,
            "max_client_batch_size": most_prompts,
            "router": "octavo",
            "version": OCTAVO_VERSION,
            "sha": None,
            "docker_label": None,
            # Version 1's keys.
            "max_input_length": info.max_prompt_tokens,
            "model_dtype": f"torch.{info.dtype}",
            "model_device_type": info.device_type,
            "max_batch_size": info.max_sequences,
            "max_batch_total_tokens": info.cache_tokens,
            "waiting_served_ratio": 0.0,
            "max_waiting_tokens": 0,
            **for_tei,
        }
    )


_PATHS = ("/", "/generate", "/generate_stream", "/tokenize", "/info", "/ping")
API = Api(routes, _PATHS, error_body, statuses={400: 422, 500: 424})
