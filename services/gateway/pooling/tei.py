"""The routes of text-embeddings-inference. TGI has `/`, `/tokenize` and `/info` too, and hands over what is TEI's."""

from aiohttp import web

from octavo.protocol.errors import RequestError, ServingError
from octavo.services.gateway.http.apis import STATE, Api, named_model
from octavo.services.gateway.http.bodies import json_response, read_object
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import ServedModel
from octavo.services.serving.pooling import answers, tei_routing, tei_tokens
from octavo.services.serving.pooling.tei import EmbedRequest, PredictRequest, SimilarityRequest, TeiRequest, error_body

routes = web.RouteTableDef()
_ENDPOINTS: dict[str, type[TeiRequest]] = {
    "/embed": EmbedRequest,
    "/predict": PredictRequest,
    "/similarity": SimilarityRequest,
}


def with_model(request: web.Request, given: Json) -> Json:
    """The body, with the `model` that the query names."""
    if (name := named_model(request)) is None:
        return given
    if given.get("model") not in (None, name):
        raise RequestError("differs from the model in the URL", "model")
    return given | {"model": name}


async def answer(request: web.Request, kind: type[TeiRequest], given: Json) -> web.Response:
    try:
        reply, result = await answers.answer(request.app[STATE].registry, kind.parse(with_model(request, given)))
    except ServingError as error:
        return API.refuse(error)
    return json_response(reply, headers={"x-compute-tokens": str(result.prompt_tokens)})


async def answer_root(request: web.Request, given: Json) -> web.Response | None:
    """Answers `POST /`, unless the request is TGI's."""
    kind = await tei_routing.root_request(request.app[STATE].registry, named_model(request), given)
    return await answer(request, kind, given) if kind else None


async def tokenize(model: ServedModel, given: Json) -> web.Response:
    try:
        return json_response(await tei_tokens.tokenize(model, given))
    except ServingError as error:
        return API.refuse(error)


@routes.post("/embed")
@routes.post("/predict")
@routes.post("/similarity")
async def pool(request: web.Request) -> web.Response:
    return await answer(request, _ENDPOINTS[request.path], await read_object(request, id_field=TeiRequest.id_field))


@routes.post("/decode")
async def decode(request: web.Request) -> web.Response:
    given = await read_object(request, id_field="ids")
    async with request.app[STATE].registry.use_base(named_model(request), tei_routing.pools) as model:
        return json_response(await tei_tokens.decode(model, given))


API = Api(routes, (*_ENDPOINTS, "/decode"), error_body, statuses={400: 422, 500: 424})
