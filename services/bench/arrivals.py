"""An open-loop load generator: requests are sent at a set rate, whether or not earlier ones have finished."""

import asyncio
import itertools
import random
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from octavo import serve_async
from octavo.protocol import limits
from octavo.protocol.errors import OctavoError
from octavo.services.bench.endpoint import Endpoint, Outcome, StreamError, open_session
from octavo.services.bench.report import Curve, Point, percentiles_ms, speculation_note
from octavo.services.bench.variations import Variation
from octavo.services.bench.workloads import WORKLOADS, Request, Workload
from octavo.services.gateway.monitoring import open_files
from octavo.services.serving.models import model_info

_MAX_CAUSES = 5
_NOTED_LAG_S = 0.1
_MAY_SPECULATE = "if the server decodes speculatively, as Octavo does on a CPU, a model that loops inflates the results"


@dataclass(frozen=True)
class Load:
    workloads: list[Workload]
    # Requests a second. With none, a workload's own requests arrive at once.
    rates: list[float]
    duration_s: float

    def __post_init__(self) -> None:
        if len(self.workloads) > 1 or any(workload.beams > 1 for workload in self.workloads):
            raise OctavoError("--url and --rate take one workload, without beams")
        for rate in self.rates:
            if not (rate > 0 and 1 <= rate * self.duration_s <= limits.BENCH_REQUESTS):
                raise OctavoError(
                    f"--rate {rate:g} for --duration-s {self.duration_s:g} must come to between 1 and "
                    f"{limits.BENCH_REQUESTS:,} requests"
                )


def arrival_times_s(rate: float, duration_s: float) -> list[float]:
    """Poisson arrivals, conditioned on their expected count. They are seeded, so every server gets the same."""
    pick = random.Random(rate)
    return sorted(pick.uniform(0, duration_s) for _ in range(round(rate * duration_s)))


async def load_url(url: str, api_key: str | None, model: str, load: Load, show: Callable[[Curve], None]) -> Curve:
    [workload] = load.workloads or [WORKLOADS["mixed"]]
    async with open_session(api_key) as session:
        curve = Curve(url.partition("?")[0], model, workload.name, notes=[_MAY_SPECULATE])
        # The server may still have an earlier run's prompts in its cache.
        return await _sweep(Endpoint(session, url, model), curve, workload.stream(secrets.randbits(64)), load, show)


async def load_octavo(
    model: str, settings: dict[str, Any], variation: Variation, load: Load, show: Callable[[Curve], None]
) -> Curve:
    settings = {"speculate": "off"} | variation.settings(settings)
    async with await serve_async(model, port=0, **settings) as client, open_session(None) as session:
        serving, adapters = await model_info(client.name), await variation.load_adapters(client)
        [workload] = load.workloads or [WORKLOADS["cpu-batch" if serving.device_type == "cpu" else "mixed"]]
        requests, pick = workload.stream(1, serving.vocab_size), random.Random(0)
        if adapters:
            requests = (replace(request, adapter=pick.choice(adapters)) for request in requests)
        endpoint = Endpoint(session, str(client.url), serving.model)
        curve = Curve("Octavo", model, workload.name, notes=[speculation_note(settings["speculate"])])
        return await _sweep(endpoint, curve, requests, load, show)


async def _sweep(
    endpoint: Endpoint, curve: Curve, requests: Iterator[Request], load: Load, show: Callable[[Curve], None]
) -> Curve:
    open_files.raise_limit()
    await endpoint.negotiate(next(requests).prompt[:16])
    if not endpoint.features.takes_token_ids:
        curve.notes.append("prompts are sent as text, with a word for each token")
    if not endpoint.features.ignores_eos:
        curve.notes.append("the server refuses ignore_eos")
    if not load.rates:  # build the requests first, so that they can be sent together
        requests = iter(list(itertools.islice(requests, WORKLOADS[curve.workload].count)))
    for rate in load.rates or [0.0]:
        times_s = arrival_times_s(rate, load.duration_s) if rate else [0.0] * WORKLOADS[curve.workload].count
        curve.points.append(await _Run(endpoint, curve).point(rate or None, times_s, requests))
        show(curve)
    return curve


class _Run:
    """The run at one rate. Latency counts from when a request was due, which avoids coordinated omission."""

    def __init__(self, endpoint: Endpoint, curve: Curve) -> None:
        self._endpoint, self._curve = endpoint, curve
        self._answered: list[tuple[float, Outcome]] = []
        # Failures of one kind are counted under the message of the first.
        self._failures: Counter[str] = Counter()
        self._causes: dict[tuple[int, str], str] = {}
        self._prompt_tokens = self._short = 0
        self._lag_s = 0.0

    async def point(self, rate: float | None, times_s: list[float], requests: Iterator[Request]) -> Point:
        began_s = time.perf_counter() - times_s[0]
        async with asyncio.TaskGroup() as group:
            for offset_s, request in zip(times_s, requests, strict=False):
                while (wait_s := began_s + offset_s - time.perf_counter()) > 0:
                    await asyncio.sleep(wait_s)
                group.create_task(self._send(request, began_s + offset_s))
                await asyncio.sleep(0)
        wall_s, answered = time.perf_counter() - began_s - times_s[0], self._answered
        workload = WORKLOADS[self._curve.workload]
        tokens = self._prompt_tokens if workload.only_prefills else sum(one.tokens for _, one in answered)
        if workload.only_decodes and tokens > len(answered):
            tokens -= len(answered)
            wall_s -= min(one.first_s for _, one in answered) - began_s - times_s[0]
        self._add_notes(f"at {rate:g} a second" if rate else "all at once")
        return Point(
            *(rate, len(times_s), self._failures.total(), tokens, round(wall_s, 4), round(tokens / wall_s, 1)),
            percentiles_ms([one.first_s - due_s for due_s, one in answered]),
            percentiles_ms([(one.last_s - one.first_s) / (one.tokens - 1) for _, one in answered if one.tokens > 1]),
            percentiles_ms([one.last_s - due_s for due_s, one in answered]),
        )

    async def _send(self, request: Request, due_s: float) -> None:
        self._lag_s = max(self._lag_s, time.perf_counter() - due_s)
        try:
            outcome = await self._endpoint.complete(request)
        except StreamError as error:
            self._failures[self._causes.setdefault(error.kind, str(error))] += 1
            return
        self._answered.append((due_s, outcome))
        self._prompt_tokens += outcome.usage.prompt_tokens or len(request.prompt)
        self._short += outcome.tokens < request.new_tokens

    def _add_notes(self, when: str) -> None:
        causes = self._failures.most_common()
        notes = [f"{when}, {count} failed: {cause}" for cause, count in causes[:_MAX_CAUSES]]
        if others := sum(count for _, count in causes[_MAX_CAUSES:]):
            notes.append(f"{when}, {others} failed for other causes")
        if any(one.usage.completion_tokens is None for _, one in self._answered):
            notes.append("the server reports no usage, so each event counts as one token")
        if self._short:
            notes.append(f"{when}, {self._short} answers were shorter than asked")
        if self._lag_s > _NOTED_LAG_S:
            notes.append(f"{when}, this client fell up to {self._lag_s:.1f} s behind, which counts as latency")
        self._curve.notes += [note for note in notes if note not in self._curve.notes]
