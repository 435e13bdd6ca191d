"""Answers a Messages request, or counts its tokens."""

from octavo.protocol.errors import ServingError
from octavo.services.serving.agents.replies import Reply
from octavo.services.serving.anthropic.events import MessageWriter
from octavo.services.serving.anthropic.requests import MessagesRequest
from octavo.services.serving.images import with_images
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import ModelRegistry


async def create(registry: ModelRegistry, given: Json) -> Reply:
    request = await MessagesRequest.parse(given)
    return Reply(registry, request.chat, lambda name, info: MessageWriter(request, name, info.max_length))


async def count_tokens(registry: ModelRegistry, given: Json) -> Json:
    chat = (await MessagesRequest.parse(given)).chat
    body = chat.request()
    async with registry.use_base(body.model) as model:
        try:
            messages = await with_images(body.chat(), model)
            [prompt] = await model.connection.tokenize([], False, chat=messages, options=body.options())
        except ServingError as error:
            raise chat.rename(error) from None
    return {"input_tokens": len(prompt.token_ids)}
