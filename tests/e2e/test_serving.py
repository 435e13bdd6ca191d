"""The serving layer on real deployments, with no HTTP or gRPC in between."""

import asyncio
import contextlib

import pytest

from octavo.protocol.errors import RequestError
from octavo.protocol.messages.requests import Accepted, Delta, Finished, Options
from octavo.services.serving.generation import GenerationRequest, generate
from octavo.services.serving.models import connect
from octavo.services.serving.tgi import completions as tgi
from octavo.services.serving.tgi.requests import TgiRequest
from support.models import random_ids, reference_tokens


def run(servers, use):
    """Calls `use` with the model of each server."""

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            return await use(*[await stack.enter_async_context(connect(server.name)) for server in servers])

    return asyncio.run(main())


def test_a_typed_request_yields_each_prompts_events_in_order(tiny_server, tiny):
    prompts = [random_ids(5), random_ids(9)]

    async def use(model):
        request = GenerationRequest(prompts, Options(max_new_tokens=4, temperature=0), stream=True)
        async with generate(model, request) as group:
            return [(group.indices[event.id], event) async for events in group for event in events]

    events = run([tiny_server], use)
    for index, prompt in enumerate(prompts):
        first, *deltas, last = [event for own, event in events if own == index]
        assert (type(first), {type(delta) for delta in deltas}, type(last)) == (Accepted, {Delta}, Finished)
        assert [token for delta in deltas for token in delta.token_ids] == reference_tokens(tiny, prompt, 4)


def test_best_of_names_its_one_prompt_without_an_index(hashing_server):
    async def use(model):
        body = TgiRequest.parse({"inputs": "a" * 33_000_000, "parameters": {"best_of": 2, "do_sample": True}})
        with pytest.raises(RequestError, match=r"^inputs: has 33000000 characters"):
            async with tgi.start(model, body):
                pass

    run([hashing_server], use)
