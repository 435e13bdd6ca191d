"""`octavo bench --control-plane`: the throughput of everything but the workers, which are replaced by fakes."""

import asyncio
import contextlib
import itertools
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import aiohttp
import psutil

from octavo import AsyncClient, serve_async
from octavo.protocol import limits
from octavo.protocol.config.deployments import find_deployment
from octavo.protocol.errors import OctavoError
from octavo.services.bench.report import Measurement
from octavo.services.bench.runs import local_session
from octavo.services.bench.scheduling import load_scheduler
from octavo.services.gateway.monitoring import open_files

_SEQUENCES = 256
# A name, the milliseconds of a step, and the tokens of a stream. Two cores keep up with 1,024 paced streams.
_PACES = (("saturated", 0.0, 250), ("paced", 50.0, 80))
_ROUNDS = 3
_Actor = tuple[str, psutil.Process]
_FRONT_END = ("gateway", "tokenizer")
_ACTORS = (*_FRONT_END, "scheduler")


async def measure(model: str, settings: dict[str, Any], scale: float) -> AsyncIterator[Measurement]:
    """Yields each measurement as it is made. `scale` multiplies the amount of work."""
    settings = {"fake_workers": True, "max_waiting": 30_000} | settings
    open_files.raise_limit()
    max_replicas = max(round(64 * min(scale, 1)), 2)
    for replicas, queued in ((1, 0), (1, round(10_000 * min(scale, 1))), (max_replicas, 0)):
        own: dict[str, Any] = {"replicas": replicas, "gateways": 1}
        async with await serve_async(model, **settings | own) as client:
            [pid] = (actor["pid"] for actor in (await client.status())["actors"] if actor["role"] == "scheduler")
            # There are enough tokens for every replica to reach a steady state before the clock starts.
            load = (find_deployment(client.name), pid, _SEQUENCES * replicas + queued)
            tokens = round(scale * max(1_000_000, 150 * _SEQUENCES * replicas))
            rate, cpu_s = await asyncio.to_thread(load_scheduler, *load, tokens)
        what = f"scheduler, {replicas} x {_SEQUENCES} sequences" + (f" and {queued} queued" if queued else "")
        yield Measurement(what, round(rate), "tokens/s")
        yield Measurement(what, round(cpu_s * 1e6, 2), "CPU us a token")
    async for measurement in _through_http(model, settings, scale):
        yield measurement
    async for measurement in measure_front_end(model, settings, scale):
        yield measurement


async def measure_front_end(model: str, settings: dict[str, Any], scale: float) -> AsyncIterator[Measurement]:
    """The cost of a token with several gateways and as many tokenizers, and how evenly they share the load.

    A process that has work queued puts several tokens in each write, and so spends far less on each. To compare like
    with like, the streams are either paced, so that none has, or run with all those processes on one core, so that all
    have. Sharing a core costs something too, which as many deployments of one each show.
    """
    each, counts = max(round(_SEQUENCES * min(scale, 1)), 1), (1, 2, 4) if scale >= 0.1 else (1, 2)
    for kind, step_ms, tokens in _PACES if scale >= 0.1 else _PACES[:1]:
        common: dict[str, Any] = {"fake_step_ms": step_ms, "max_sequences": each * (most := counts[-1]), "port": 0}
        async with contextlib.AsyncExitStack() as stack:
            clients = []
            for count in (*counts, *[1] * (0 if step_ms else most - 1)):
                own: dict[str, Any] = settings | common | {"tokenizers": count, "gateways": count}
                clients.append(await stack.enter_async_context(await serve_async(model, **own)))
                await _decode_every_token(clients[-1], count)
            loads = {
                f"x {count}, {at_once} streams, {kind}": ([client], at_once)
                for count, client in zip(counts, clients, strict=False)
                for at_once in (each, each * count)
            }
            if singles := clients[len(counts) :]:
                loads[f"x {most} apart, {each * most} streams, {kind}"] = [clients[0], *singles], each
            length = min(max(round(tokens * min(scale, 1)), 2), clients[0].max_length - 16)
            for measurement in await _compare(loads, length, on_one_core=not step_ms):
                yield measurement


async def _compare(
    loads: dict[str, tuple[list[AsyncClient], int]], tokens: int, on_one_core: bool
) -> list[Measurement]:
    """A load is some deployments, and the streams for each. Loads take turns, since a machine's speed drifts."""
    rounds: defaultdict[tuple[str, str], list[list[float]]] = defaultdict(list)
    for name, (clients, at_once) in [*loads.items()] * _ROUNDS:
        for role, spent_s in (await _spent_s(clients, at_once, tokens, on_one_core)).items():
            rounds[role, name].append(spent_s)
    measurements = []
    for role, (name, (clients, at_once)) in itertools.product(_FRONT_END, loads.items()):
        what, spent_s = f"{role} {name}", [*map(sum, zip(*rounds[role, name], strict=True))]
        cost_s = sum(spent_s) / (_ROUNDS * len(clients) * at_once * tokens)
        measurements.append(Measurement(what, round(cost_s * 1e6, 2), "CPU us a token"))
        if len(spent_s) > len(clients) and cost_s:
            unevenness = max(spent_s) / statistics.mean(spent_s)
            measurements.append(Measurement(what, round(unevenness, 2), "busiest over mean"))
    return measurements


async def _decode_every_token(client: AsyncClient, tokenizers: int) -> None:
    """Fills each tokenizer's cache of its tokens' bytes. An idle gateway asks them in turn."""
    body = {"tokens": list(range(min(client.vocab_size, limits.TOKENS_TO_DECODE_FLOOR)))}
    async with local_session(client) as session:
        for _ in range(tokenizers):
            async with session.post("/detokenize", json=body) as response:
                await response.read()  # a model with no tokenizer refuses, and has nothing to fill


async def _spent_s(clients: list[AsyncClient], at_once: int, tokens: int, on_one_core: bool) -> dict[str, list[float]]:
    """Runs streams on new connections. Returns the CPU time that each gateway and each tokenizer spent on them."""
    listed = [actor for client in clients for actor in (await client.status())["actors"]]
    actors = [(one["role"], psutil.Process(one["pid"])) for one in listed]
    front_end, spent_s = [one for one in actors if one[0] in _FRONT_END], defaultdict(list)
    async with contextlib.AsyncExitStack() as stack:
        if on_one_core:
            stack.enter_context(_set_apart(front_end, [*actors, ("", psutil.Process())]))
        senders = [_Streams(await stack.enter_async_context(local_session(one)), one.vocab_size) for one in clients]
        await asyncio.gather(*(streams.many(at_once, at_once, 2) for streams in senders))
        before_s = [_cpu_s(process) for _, process in front_end]
        await asyncio.gather(*(streams.many(at_once, at_once, tokens) for streams in senders))
        for (role, process), earlier_s in zip(front_end, before_s, strict=True):
            spent_s[role].append(_cpu_s(process) - earlier_s)
    return spent_s


def _cpu_s(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


@contextlib.contextmanager
def _set_apart(chosen: Sequence[_Actor], actors: Sequence[_Actor]) -> Iterator[None]:
    """Gives the chosen actors one core during the block, and the others the rest. Only Linux can."""
    if sys.platform != "linux":
        yield
        return
    first, *rest = cores = sorted(os.sched_getaffinity(0))
    for actor in actors:
        for thread in actor[1].threads():
            os.sched_setaffinity(thread.id, rest if rest and actor not in chosen else [first])
    try:
        yield
    finally:
        for thread in psutil.Process().threads():  # a later deployment would inherit this process's cores
            os.sched_setaffinity(thread.id, cores)


async def _through_http(model: str, settings: dict[str, Any], scale: float) -> AsyncIterator[Measurement]:
    async with await serve_async(model, port=0, **settings) as client, local_session(client) as session:
        listed = (await client.status())["actors"]
        actors = {role: [psutil.Process(one["pid"]) for one in listed if one["role"] == role] for role in _ACTORS}
        streams = _Streams(session, client.vocab_size)
        waits_s = [await streams.one(1) for _ in range(max(round(1000 * scale), 5))]
        yield Measurement("first token, median", round(1000 * statistics.median(waits_s), 2), "ms")
        for count, length in ((_SEQUENCES, 2000), (2000, 200)):
            count, length = max(round(count * min(scale, 1)), 1), min(length, client.max_length - 16)
            before_s = {role: _cpu_s(*processes) for role, processes in actors.items()}
            wall_s = await streams.many(count, count, length)
            yield Measurement(f"{count} HTTP streams, none lost", round(count * length / wall_s), "tokens/s")
            for role, processes in actors.items() if length > 200 else ():
                cpu_s = _cpu_s(*processes) - before_s[role]
                yield Measurement(f"{role}, with those", round(cpu_s / count / length * 1e6, 2), "CPU us a token")
        for part in range(1, 5):
            await streams.many(count := round(25_000 * scale), 64, 4)
            for role, processes in actors.items() if part in (1, 4) else ():
                resident_mb = round(max(one.memory_info().rss for one in processes) / 1e6, 1)
                yield Measurement(f"{role}, after {count * part} more requests", resident_mb, "MB")


class _Streams:
    """Sends streaming requests. It only counts events, since parsing them would take CPU from the server."""

    def __init__(self, session: aiohttp.ClientSession, vocab_size: int) -> None:
        self._session, self._vocab_size, self._numbers = session, vocab_size, itertools.count()

    async def one(self, tokens: int) -> float:
        """Sends one request, and returns the time to its first token."""
        prompt = [*divmod(next(self._numbers) % self._vocab_size**2, self._vocab_size)] * 8
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
        began_s, first_s, newlines, tail = time.perf_counter(), 0.0, 0, b""
        async with self._session.post("/v1/completions", json=body) as response:
            async for piece in response.content.iter_any():
                first_s = first_s or time.perf_counter()
                newlines += piece.count(b"\n") - 2 * piece.count(b": keep-alive\n")
                tail = (tail + piece)[-300:]
        if newlines != 2 * (tokens + 1) or not tail.endswith(b"[DONE]\n\n"):
            raise OctavoError(f"a stream of {tokens} tokens had {newlines // 2} events, and ended with {tail!r}")
        return first_s - began_s

    async def many(self, count: int, at_once: int, tokens: int) -> float:
        """Sends `count` requests, `at_once` at a time, and returns the wall time."""
        unsent, began_s = iter(range(count)), time.perf_counter()

        async def send() -> None:
            for _ in unsent:
                await self.one(tokens)

        await asyncio.gather(*(send() for _ in range(at_once)))
        return time.perf_counter() - began_s
