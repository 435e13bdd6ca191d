"""Runs a typed request on a model, and yields its typed events."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from octavo.protocol import limits
from octavo.protocol.client.request_group import Prompt, RequestGroup
from octavo.protocol.client.uploads import staged
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.adapters import Upload
from octavo.protocol.messages.requests import Options
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.services.serving.images import with_images
from octavo.services.serving.models import ServedModel


@dataclass(slots=True)
class GenerationRequest:
    """One or more prompts that share their options, whichever API they came from."""

    prompts: Sequence[Prompt]
    options: Options
    stream: bool = False
    # Copies the weights of `options.adapter` into the store, if the request brings them.
    stage_adapter: Callable[[AdapterStore], Upload] | None = None
    # The id that the caller will see in the response, for the logs.
    reply_id: str = ""


def max_prompts(model: ServedModel) -> int:
    return min(limits.PROMPTS_PER_REQUEST, model.info.max_waiting)


@contextlib.asynccontextmanager
async def generate(model: ServedModel, request: GenerationRequest) -> AsyncIterator[RequestGroup]:
    """Submits the request, and gives its events to read with `async for`. Leaving the block aborts the rest.

    Each prompt gets an `Accepted`, then `Delta`s, then a `Finished`. A failure is raised as a `ServingError`.
    """
    if (count := len(request.prompts)) > (limit := max_prompts(model)):
        raise RequestError(f"has {count} prompts, and the limit is {limit}", "prompt")
    stage, prompts = request.stage_adapter, [await with_images(prompt, model) for prompt in request.prompts]
    async with staged(model.store, stage) if stage else contextlib.nullcontext() as upload:
        with RequestGroup(model.connection, count, request.reply_id) as group:
            await group.submit_all(prompts, request.options, request.stream, upload)
            yield group
