"""The pooling routes of OpenAI, vLLM, Jina and Cohere."""

from aiohttp import web

from octavo.services.gateway.http.apis import STATE, Api
from octavo.services.gateway.http.bodies import json_response, read_object
from octavo.services.gateway.pooling import tei
from octavo.services.serving.openai.responses import error_body
from octavo.services.serving.pooling import answers, cohere
from octavo.services.serving.pooling.tei import RerankRequest

_ENDPOINTS = answers.ENDPOINTS | {"/v1/embed": cohere.EmbedRequest, "/v2/embed": cohere.EmbedV2Request}
_COHERE_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/embed", "/v2/embed")
_OPENAI_PATHS = tuple(path for path in _ENDPOINTS if path not in _COHERE_PATHS)


async def pool(request: web.Request) -> web.Response:
    kind = _ENDPOINTS[request.path]
    given = await read_object(request, id_field=kind.id_field)
    if request.path == "/rerank" and "texts" in given:
        return await tei.answer(request, RerankRequest, given)
    reply, _ = await answers.answer(request.app[STATE].registry, kind.parse(tei.with_model(request, given)))
    return json_response(reply)


OPENAI_API = Api([web.post(path, pool) for path in _OPENAI_PATHS], _OPENAI_PATHS, error_body)
COHERE_API = Api([web.post(path, pool) for path in _COHERE_PATHS], _COHERE_PATHS, cohere.error_body)
