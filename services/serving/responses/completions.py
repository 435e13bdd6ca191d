"""Answers a Responses request. The gateway's route and batch files both call this."""

from octavo.services.serving.agents.replies import Reply
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import ModelRegistry
from octavo.services.serving.responses.events import ResponseWriter
from octavo.services.serving.responses.requests import ResponsesRequest
from octavo.services.serving.responses.store import ResponseStore
from octavo.services.serving.responses.stored import StoredResponses


async def create(registry: ModelRegistry, store: ResponseStore, given: Json) -> Reply:
    request = ResponsesRequest(given)
    stored = StoredResponses(store, request.body.cache_salt)
    await request.translate(stored)
    return Reply(registry, request.chat, lambda name, _: ResponseWriter(request, name, stored))
