"""Runs a translated request, and gives its answer whole or as events."""

import contextlib
from collections.abc import AsyncGenerator, Callable

from octavo.protocol.errors import ServingError
from octavo.protocol.messages.requests import Accepted, Delta, Finished, ModelInfo
from octavo.protocol.time_slices import TimeSlice
from octavo.services.serving.agents.blocks import BlockWriter
from octavo.services.serving.agents.translation import Translation
from octavo.services.serving.errors import is_context_overflow
from octavo.services.serving.generation import generate
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import ModelRegistry, ServedModel
from octavo.services.serving.openai.completions import generation_request


class Reply:
    """A request that is ready to run. Read it once, with `whole` or with `events`."""

    def __init__(
        self, registry: ModelRegistry, chat: Translation, make_writer: Callable[[str, ModelInfo], BlockWriter]
    ) -> None:
        """`make_writer` is given the name by which the request calls its model, and the model's limits."""
        self._chat, self._body = chat, chat.request()
        self._registry, self._make_writer = registry, make_writer
        self.streams, self._has_ended = self._body.stream, False

    async def whole(self) -> Json:
        async for _ in self.events():
            pass
        return self._writer.whole

    async def events(self) -> AsyncGenerator[list[Json], None]:
        """Yields the events as they are ready. A failure is raised, unless a stream can report it in an event."""
        async with self._registry.use(self._body.model, brings_adapter=bool(self._body.lora)) as (model, adapter):
            self._writer = self._make_writer(self._body.model or model.name, model.info)
            async with contextlib.aclosing(self._generate(model, adapter)) as batches:
                async for events in batches:
                    yield events

    async def _generate(self, model: ServedModel, adapter: str | None) -> AsyncGenerator[list[Json], None]:
        writer, has_begun, max_prompt_tokens = self._writer, False, model.info.max_prompt_tokens
        try:
            request = generation_request(self._body, adapter, writer.id)
            # The engine streams a whole answer too, since a single delta would lose the order of its blocks.
            request.stream = request.options.shorten_output = True
            async with generate(model, request) as group:
                async for updates in group:
                    time_slice = TimeSlice()
                    for update in updates:
                        if type(update) is Delta:
                            writer.feed(update)
                        elif isinstance(update, Accepted):
                            writer.outcome.prompt_tokens, has_begun = update.prompt_tokens, True
                            writer.begin()
                        elif isinstance(update, Finished):
                            await writer.finish(update)
                            self._has_ended = True
                        if time_slice.spent:
                            yield writer.take_events()
                            await group.pause(time_slice)
                    yield writer.take_events()
        except ServingError as caught:
            error = self._chat.rename(caught.with_field_names(self._body.field_names()))
            if overflows := is_context_overflow(error):
                error = writer.describe_overflow(error, max_prompt_tokens)
            if not (self.streams and (has_begun or (overflows and writer.streams_overflow))):
                raise error from None
            if not has_begun:
                writer.begin()
            writer.fail(error)
            self._has_ended = True
            yield writer.take_events()

    def keep_alive(self) -> list[Json]:
        """The events to send while the stream is quiet."""
        if not self._has_ended:
            self._writer.keep_alive()
        return self._writer.take_events()
