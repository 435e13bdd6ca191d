"""The two ways to send a request. Each yields how many tokens came with each arrival."""

from collections.abc import AsyncIterator

import aiohttp
import msgspec

from octavo.async_client import AsyncClient
from octavo.protocol.errors import OctavoError
from octavo.services.bench.workloads import Request

# Every filter is set, so that a checkpoint's own defaults cannot change the work.
_UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "ignore_eos": True}


async def through_sdk(client: AsyncClient, request: Request) -> AsyncIterator[int]:
    keywords = {"max_new_tokens": request.new_tokens, "temperature": request.temperature, **_UNFILTERED}
    async for piece in client.stream(request.prompt, **keywords):  # type: ignore[arg-type]
        yield len(piece.token_ids)


async def through_http(session: aiohttp.ClientSession, request: Request) -> AsyncIterator[int]:
    body = {"prompt": request.prompt, "max_tokens": request.new_tokens, "temperature": request.temperature}
    body |= {"stream": True, "return_token_ids": True, **_UNFILTERED}
    async with session.post("/v1/completions", json=body) as response:
        if response.status != 200:
            raise OctavoError((await response.json())["error"]["message"])
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = msgspec.json.decode(line[6:])
                if "error" in chunk:
                    raise OctavoError(chunk["error"]["message"])
                yield len(chunk["choices"][0]["token_ids"])
