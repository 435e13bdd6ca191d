"""Answers completion and chat requests, whole or as chunks. The gateway's routes and batch files both call this."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.errors import RequestError, ServingError
from octavo.protocol.messages.requests import Delta
from octavo.protocol.time_slices import TimeSlice
from octavo.services.serving.generation import GenerationRequest, generate
from octavo.services.serving.models import ModelRegistry
from octavo.services.serving.openai.requests import ChatCompletionRequest, CompletionRequest, OpenAIRequest
from octavo.services.serving.openai.responses import (
    ChatResponseBuilder,
    CompletionResponseBuilder,
    Response,
    ResponseBuilder,
)

ENDPOINTS: dict[str, type[OpenAIRequest]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatCompletionRequest,
}


@dataclass(slots=True)
class Completion:
    """A request that is running. Read it with `whole` or with `chunks`."""

    group: RequestGroup
    builder: ResponseBuilder
    # What ends the stream, once `chunks` is exhausted. It can share a write with the end marker.
    last_chunks: Sequence[Response] = ()

    async def whole(self) -> Response:
        async for events in self.group:
            time_slice = TimeSlice()
            for event in events:
                if type(event) is Delta:
                    self.builder.keep(self.group.indices[event.id], event)
                    await time_slice.renew()
                else:
                    self.builder.count(event)
        return self.builder.whole()

    async def chunks(self) -> AsyncIterator[list[Response]]:
        """Yields all the chunks that are ready at once, unless making them takes more than a time slice."""
        builder, indices = self.builder, self.group.indices
        async for events in self.group:
            chunks, time_slice = [], TimeSlice()
            for event in events:
                if type(event) is not Delta:
                    builder.count(event)
                    continue
                chunks.append(builder.chunk(indices[event.id], event))
                if time_slice.spent:
                    yield chunks
                    chunks = []
                    await self.group.pause(time_slice)
            if self.group.over:
                self.last_chunks = chunks + builder.usage_chunks()
            elif chunks:
                yield chunks


def generation_request(body: OpenAIRequest, adapter: str | None, reply_id: str) -> GenerationRequest:
    options, prompts = body.options(), body.prompts()
    options.adapter = adapter
    if body.lora and adapter is None:
        raise RequestError("needs model to be the id to keep it under", "lora")
    return GenerationRequest(prompts, options, body.stream, body.lora.stage if body.lora else None, reply_id)


@contextlib.asynccontextmanager
async def start(registry: ModelRegistry, body: OpenAIRequest) -> AsyncIterator[Completion]:
    """Submits the request. An error that leaves the block names its field as the request did."""
    builder_class = ChatResponseBuilder if isinstance(body, ChatCompletionRequest) else CompletionResponseBuilder
    try:
        async with registry.use(body.model, brings_adapter=bool(body.lora)) as (model, adapter):
            builder = builder_class(body, body.model or model.info.model)
            async with generate(model, generation_request(body, adapter, builder.id)) as group:
                yield Completion(group, builder)
    except ServingError as error:
        raise error.with_field_names(body.field_names()) from None
