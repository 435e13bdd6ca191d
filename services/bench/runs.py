"""Starts a deployment, and times workloads against it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import aiohttp
import msgspec
import psutil

from octavo import AsyncClient, serve_async
from octavo.protocol.errors import OctavoError
from octavo.protocol.transport.sockets import BEAT_S
from octavo.services.bench.report import Benchmark, WorkloadResult, percentiles_ms
from octavo.services.bench.variations import Variation, with_adapters
from octavo.services.bench.workloads import CPU_WORKLOADS, GPU_WORKLOADS, Request, Workload, named
from octavo.services.serving.models import model_info

# Sends a request, and yields the number of tokens in each chunk.
Send = Callable[[Request], AsyncIterator[int]]

_MEMORY_SAMPLE_S = 0.05
# Workers report their peak once they have been idle for half a heartbeat.
_PEAK_REPORT_S = BEAT_S


async def run_benchmark(
    model: str,
    settings: dict[str, Any],
    names: list[str],
    via: str,
    repeats: int,
    variation: Variation,
    show: Callable[[Benchmark], None] = lambda _: None,
    quick: bool = True,
) -> Benchmark:
    """Runs the named workloads, and calls `show` after each. `quick` leaves out GPU memory.

    Speculative decoding is off unless the settings ask for it.
    """
    if via not in ("sdk", "http"):
        raise OctavoError(f"--via must be sdk or http, not {via!r}")
    workloads, settings = named(names), {"speculate": "off"} | variation.settings(settings)
    began_s = time.monotonic()
    async with (
        await serve_async(model, port=0 if via == "http" else None, **settings) as client,
        local_session(client) as session,
    ):
        startup_s, actors = round(time.monotonic() - began_s, 2), (await client.status())["actors"]
        benchmark = Benchmark(model, via, startup_s, sum(actor.get("weight_bytes", 0) for actor in actors), [])
        benchmark.kv_cache_tokens = (await model_info(client.name)).cache_tokens
        benchmark.speculate = settings["speculate"]
        adapters = await variation.load_adapters(client)
        send: Send = partial(through_http, session) if via == "http" else partial(_through_sdk, client)
        processes = [psutil.Process(actor["pid"]) for actor in actors]
        on_gpu = await _peak_device_bytes(client) is not None
        for place, workload in enumerate(workloads or (GPU_WORKLOADS if on_gpu else CPU_WORKLOADS)):
            seeds = range(1 + place * repeats, 1 + (place + 1) * repeats)
            batches = (with_adapters(workload.requests(seed, client.vocab_size), adapters, seed) for seed in seeds)
            runs = []
            for requests in batches:
                before = (await client.status())["accepted_tokens"]
                runs.append(await _time(workload, requests, send, processes))
                runs[-1].accepted_tokens = (await client.status())["accepted_tokens"] - before
            best = min(runs, key=lambda run: run.wall_s)
            best.peak_resident_bytes = max(run.peak_resident_bytes for run in runs)
            if on_gpu and not quick:
                await asyncio.sleep(_PEAK_REPORT_S)
                best.peak_device_bytes = await _peak_device_bytes(client)
            benchmark.workloads.append(best)
            show(benchmark)
    return benchmark


def local_session(client: AsyncClient) -> aiohttp.ClientSession:
    """An HTTP session for the client's deployment, with no limit on connections or time."""
    return aiohttp.ClientSession(client.url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


async def _peak_device_bytes(client: AsyncClient) -> int | None:
    peaks = (actor.get("peak_device_bytes") for actor in (await client.status())["actors"])
    return max(filter(None, peaks), default=None)


async def _time(
    workload: Workload, requests: list[Request], send: Send, processes: list[psutil.Process]
) -> WorkloadResult:
    first_tokens_s: list[float] = []
    gaps_s: list[float] = []
    resident_bytes: list[int] = []

    async def follow(request: Request) -> None:
        received, last_s = 0, began_s
        async for tokens in send(request):
            now_s = time.perf_counter()
            (gaps_s if received else first_tokens_s).append(now_s - last_s)
            received, last_s = received + tokens, now_s
        if received != request.new_tokens:
            raise OctavoError(f"a request got {received} tokens, and asked for {request.new_tokens}")

    async def sample_memory() -> None:
        while True:
            resident_bytes.append(sum(process.memory_info().rss for process in processes))
            await asyncio.sleep(_MEMORY_SAMPLE_S)

    sampler, began_s = asyncio.create_task(sample_memory()), time.perf_counter()
    try:
        await asyncio.gather(*map(follow, requests))
    finally:
        sampler.cancel()
    wall_s, tokens = time.perf_counter() - began_s, workload.counted_tokens(requests)
    if workload.only_decodes:
        wall_s -= min(first_tokens_s)
    rates = (round(wall_s, 4), round(tokens / wall_s, 1), percentiles_ms(first_tokens_s), percentiles_ms(gaps_s))
    return WorkloadResult(workload.name, len(requests), tokens, *rates, max(resident_bytes))


def _options(request: Request) -> dict[str, Any]:
    """The options that the SDK and HTTP name alike. `num_beams=1` is left out, since it would add scoring work."""
    beams = {"num_beams": request.beams} if request.beams > 1 else {}
    return {"temperature": request.temperature, "ignore_eos": True, **beams}


async def _through_sdk(client: AsyncClient, request: Request) -> AsyncIterator[int]:
    options = {"max_new_tokens": request.new_tokens, "adapter": request.adapter, **_options(request)}
    async for piece in client.stream(request.prompt, **options):
        yield len(piece.token_ids)


async def through_http(session: aiohttp.ClientSession, request: Request) -> AsyncIterator[int]:
    body = {"prompt": request.prompt, "max_tokens": request.new_tokens, "stream": True, "return_token_ids": True}
    body |= {"model": request.adapter, **_options(request)}
    async with session.post("/v1/completions", json=body) as response:
        if response.status != 200:
            raise OctavoError((await response.json())["error"]["message"])
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = msgspec.json.decode(line[6:])
                if "error" in chunk:
                    raise OctavoError(chunk["error"]["message"])
                yield len(chunk["choices"][0]["token_ids"])
