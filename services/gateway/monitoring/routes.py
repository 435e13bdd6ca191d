"""`/metrics`, `/live`, `/health`, `/status` and `/version`. A metric that vLLM has too has vLLM's name."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import prometheus_client
from aiohttp import web
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from octavo.protocol.messages.control import Status
from octavo.protocol.messages.metrics import Histogram, RequestMetrics
from octavo.protocol.messages.models import ModelEntry
from octavo.services.gateway.http.apis import STATE, is_healthy
from octavo.services.gateway.http.bodies import json_response
from octavo.services.gateway.monitoring.info_metrics import info_metrics
from octavo.services.gateway.totals import GatewayMetrics
from octavo.services.serving.models import OCTAVO_VERSION

routes = web.RouteTableDef()

_LABELS = ["model_name"]
_SUCCESSES = ("stop", "length", "abort")
_FAILURES = ("invalid", "unauthorized", "unknown", "overloaded", "unavailable", "failed", "expired")


@dataclass(frozen=True)
class _Snapshot(Collector):
    """All models' metrics. Prometheus wants each family once, with a sample for each model."""

    models: "list[_ModelMetrics]"
    gateways: GatewayMetrics

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for family in itertools.chain.from_iterable(model.collect() for model in self.models):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        yield from families.values()
        yield from self.gateways.tgi_families()


@dataclass(frozen=True)
class _ModelMetrics:
    status: Status
    model: str
    restarts: int
    # It is None where the deployment has just one model, which stays loaded.
    entry: ModelEntry | None
    info: list[Metric]
    is_unknown: bool

    def collect(self) -> Iterator[Metric]:
        load = self.status.load
        used = load.kv_pages_in_use / (load.kv_pages or 1)
        values = [
            (Gauge, "vllm:num_requests_running", "Requests on a replica.", load.running),
            (Gauge, "vllm:num_requests_waiting", "Requests in the queue.", load.waiting),
            (Gauge, "vllm:kv_cache_usage_perc", "The share of pages that requests hold, to 1.", used),
            (Counter, "vllm:num_preemptions", "Requests sent back to the queue.", load.preemptions),
            (Counter, "vllm:external_prefix_cache_queries", "Tokens sought off-device.", load.offload_queried_tokens),
            (Counter, "vllm:external_prefix_cache_hits", "Those that were offloaded.", load.offload_hit_tokens),
            (Counter, "vllm:spec_decode_num_draft_tokens", "Draft tokens.", load.guessed_tokens),
            (Counter, "vllm:spec_decode_num_accepted_tokens", "Accepted ones.", load.accepted_tokens),
            (Gauge, "tgi_batch_current_size", "Requests on a replica.", load.running),
            (Gauge, "tgi_queue_size", "Requests in the queue.", load.waiting),
            (Gauge, "octavo_replicas", "Replicas that are serving.", load.replicas),
            (Counter, "octavo_restarts", "Restarts of a replica or another actor.", self.restarts),
        ]
        if entry := self.entry:
            values += [
                (Gauge, "octavo_model_loaded", "Whether the model is loaded.", entry.state == "ready"),
                (Gauge, "octavo_model_failed", "Whether it could not load, or kept crashing.", entry.state == "failed"),
                (Counter, "octavo_model_loads", "Times that its processes were started.", entry.loads),
            ]
        if metrics := self.status.metrics:
            values += [
                (Counter, "vllm:prompt_tokens", "Prompt tokens of requests that started.", metrics.prompt_tokens),
                (Counter, "vllm:generation_tokens", "Generated tokens.", metrics.generated_tokens),
                (Counter, "vllm:prefix_cache_queries", "Prompt tokens looked for in the cache.", metrics.prompt_tokens),
                (Counter, "vllm:prefix_cache_hits", "Those that were found.", metrics.cached_tokens),
            ]
        for kind, name, meaning, value in values:
            if self.is_unknown and kind is Counter and name.startswith("vllm:"):
                continue
            family = kind(name, meaning, labels=_LABELS)
            family.add_metric([self.model], value)
            yield family
        if metrics:
            yield from self._outcomes(metrics)
            yield from self._histograms(metrics)
        if steps := self.status.step_tokens:
            yield self._histogram("iteration_tokens_total", "The tokens that a step computes.", steps)
        yield from self.info

    def _outcomes(self, metrics: RequestMetrics) -> Iterator[Metric]:
        for name, meaning, label, outcomes in (
            ("vllm:request_success", "Requests that ended without an error.", "finished_reason", _SUCCESSES),
            ("octavo_request_failures", "Requests that were refused, or failed.", "kind", _FAILURES),
        ):
            family = Counter(name, meaning, labels=[*_LABELS, label])
            for outcome in outcomes:
                family.add_metric([self.model, outcome], metrics.endings.get(outcome, 0))
            yield family

    def _histograms(self, metrics: RequestMetrics) -> Iterator[Metric]:
        for name, meaning, histogram in (
            ("time_to_first_token_seconds", "From arrival to the first token.", metrics.first_token_s),
            ("inter_token_latency_seconds", "Between a choice's tokens.", metrics.inter_token_s),
            ("request_queue_time_seconds", "From the queue to a replica.", metrics.queued_s),
            ("e2e_request_latency_seconds", "From arrival to the last token.", metrics.request_s),
            ("request_prompt_tokens", "A finished request's prompt tokens.", metrics.request_prompt_tokens),
            ("request_generation_tokens", "Its generated tokens.", metrics.request_generated_tokens),
            ("request_max_num_generation_tokens", "Those of its longest choice.", metrics.longest_generation),
            ("request_prefill_time_seconds", "From the queue to the first token.", metrics.prefill_s),
            ("request_decode_time_seconds", "From the first token to the last.", metrics.decode_s),
            ("request_inference_time_seconds", "From the queue to the last token.", metrics.inference_s),
            ("request_time_per_output_token_seconds", "A request's mean, after its first.", metrics.output_token_s),
        ):
            yield self._histogram(name, meaning, histogram)

    def _histogram(self, name: str, meaning: str, histogram: Histogram) -> Metric:
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        family = HistogramMetricFamily(f"vllm:{name}", meaning, labels=_LABELS)
        buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        family.add_metric([self.model], buckets, histogram.total)
        return family


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    state = request.app[STATE]
    statuses = await state.registry.statuses(with_metrics=True)
    snapshot = _Snapshot([], state.totals.sum())
    for model, status in statuses:
        status.add_actors(state.actors)
        # The gateway's restarts are counted with the first model's.
        owners = (model.name,) if snapshot.models else (model.name, None)
        restarts = sum(actor.restarts for actor in status.actors if not actor.rank and actor.model in owners)
        # While a running model's tokenizers do not answer, its totals are left out. Zeros would be read as a reset.
        is_unknown = status.metrics is None and model.entry.state not in ("unloaded", "failed")
        if (failures := snapshot.gateways.failures.get(model.name)) and not is_unknown:
            totals = status.metrics = status.metrics or RequestMetrics()
            totals.endings |= {kind: totals.endings.get(kind, 0) + count for kind, count in failures.items()}
        entry = None if state.registry.is_single else model.entry
        info = list(info_metrics(model.name, model.settings, model.last_info, status)) if model.last_info else []
        snapshot.models.append(_ModelMetrics(status, model.name, restarts, entry, info, is_unknown))
    text = prometheus_client.generate_latest(snapshot)
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


@routes.get("/live")
async def live(request: web.Request) -> web.Response:
    return json_response({"status": "live"})


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    if await is_healthy(request):
        return json_response({"status": "ready"})
    # The last two keys are for TGI's clients.
    return json_response({"status": "unavailable", "error": "unhealthy", "error_type": "healthcheck"}, 503)


@routes.get("/status")
async def status(request: web.Request) -> web.Response:
    state = request.app[STATE]
    return json_response(state.registry.describe(await state.registry.statuses(), state.actors))


@routes.get("/version")
async def version(request: web.Request) -> web.Response:
    return json_response({"version": OCTAVO_VERSION})
