"""Answers TGI's generation requests."""

import contextlib
from collections.abc import AsyncIterator

from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.errors import ServingError
from octavo.protocol.time_slices import TimeSlice
from octavo.services.serving.generation import GenerationRequest, generate
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import ServedModel
from octavo.services.serving.tgi.requests import TgiRequest
from octavo.services.serving.tgi.responses import Sample


@contextlib.asynccontextmanager
async def start(model: ServedModel, body: TgiRequest) -> AsyncIterator[RequestGroup]:
    """Submits the request, and waits until it is accepted. A refusal is raised in TGI's words."""
    info = model.info
    async with contextlib.AsyncExitStack() as stack:
        try:
            # Each of `best_of` is a request of its own, so that the seed reported for it reproduces it.
            request = GenerationRequest([body.inputs] * body.parameters.best_of, body.options(info), body.stream)
            group = await stack.enter_async_context(generate(model, request))
            await group.wait_until_accepted()
        except ServingError as error:
            raise body.reword(error, info) from None
        yield group


async def whole(group: RequestGroup, body: TgiRequest) -> tuple[Sample, Json]:
    """Returns the best sample, and the response."""
    samples = {request_id: Sample(body) for request_id in group.indices}
    async for updates in group:
        time_slice = TimeSlice()
        for update in updates:
            samples[update.id].note(update)
            await time_slice.renew()
    best, *others = sorted(samples.values(), key=lambda sample: -sample.mean_logprob)
    if not body.parameters.wants_details:
        return best, {"generated_text": best.text}
    losers = [{"generated_text": other.text, **other.details()} for other in others]
    details = best.details() | ({"best_of_sequences": losers} if losers else {})
    return best, {"generated_text": best.text, "details": details}
