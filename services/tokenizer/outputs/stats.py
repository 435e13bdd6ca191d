"""Times and counts each request, for `/metrics`, for its line in the log and for its spans. The meanings are vLLM's."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

from octavo.protocol import limits
from octavo.protocol.errors import ErrorInfo
from octavo.protocol.logs import REQUESTS, log_request, loggable_reason
from octavo.protocol.messages.metrics import RequestMetrics
from octavo.protocol.messages.pooling import Pool
from octavo.protocol.messages.requests import Finished, Generate
from octavo.protocol.messages.sequences import Submit
from octavo.services.tokenizer.outputs.choices import Choice

if TYPE_CHECKING:
    from octavo.services.tracing.request_spans import RequestSpans

# Its module imports OpenTelemetry, which may not be installed.
Spans: TypeAlias = "RequestSpans"


class RequestStats:
    _log_name = "generation"

    def __init__(self, metrics: RequestMetrics, spans: "Spans | None", request: Generate | Pool, now_s: float) -> None:
        self.adapter: str | None = None
        self.cached_tokens = request.resume.usage.cached_tokens if request.resume and request.resume.usage else 0
        self._metrics, self._spans, self._parent_span = metrics, spans, request.parent_span
        self._request_id, self._reply_id = request.label, request.reply_id
        # Each phase ends where the next begins. None stands for one that has not begun.
        self.arrived_s = now_s - (request.resume.waited_s if request.resume else 0.0)
        # A lost tokenizer may have counted its start, and its first token.
        self._started_earlier = bool(request.resume and request.resume.usage)
        self._queued_s: float | None = None
        self._started_s: float | None = None
        self._prefilled_s: float | None = None
        self._first_token_s: float | None = None
        self._generated = 0
        self._resumed_at: int | None = None
        self._longest_when_resumed = 0
        self._last_tokens_s: dict[int, float] = {}
        self._choices: Sequence[Choice] = ()
        self._sampling: dict[str, float] = {}
        # The count of adapters in use that this request is part of.
        self._adapter_counts: dict[str, int] | None = None

    def submit(self, submit: Submit, choices: Sequence[Choice]) -> None:
        self._choices = choices
        if submit.outputs:
            self._generated = self._resumed_at = sum(choice.generated_tokens for choice in choices)
            self._longest_when_resumed = self._longest_generation
        if self._spans:
            self._sampling = {
                "gen_ai.request.max_tokens": submit.max_new_tokens,
                "gen_ai.request.n": len(choices) or 1,
                "gen_ai.request.temperature": submit.sampling.temperature,
                "gen_ai.request.top_p": submit.sampling.top_p,
            }

    def queue(self, now_s: float) -> None:
        self._queued_s = now_s
        if self._started_earlier:
            self._started_s = now_s
        self._count_adapter(self._metrics.running_adapters if self._started_earlier else self._metrics.waiting_adapters)

    def start(self, facts: Finished, now_s: float) -> None:
        facts.queued_s = self._leave_queue(now_s)
        self.count_prompt(facts.prompt_tokens, facts.cached_tokens)

    def count_prompt(self, tokens: int, cached_tokens: int) -> None:
        self.cached_tokens += cached_tokens
        self._metrics.prompt_tokens += tokens
        self._metrics.cached_tokens += cached_tokens

    def end_prefill(self, now_s: float) -> None:
        if self._prefilled_s is None:
            self._prefilled_s = now_s

    def add_tokens(self, choice: int, count: int, now_s: float) -> None:
        if not count:
            return
        if (last_s := self._last_tokens_s.get(choice)) is not None:
            self._metrics.inter_token_s.add((now_s - last_s) / count, count)
        elif not self._last_tokens_s:
            if not self._generated:
                self._first_token_s = now_s - self.arrived_s
                self._metrics.first_token_s.add(self._first_token_s)
            self.end_prefill(now_s)
        self._last_tokens_s[choice] = now_s
        self._generated += count
        self._metrics.generated_tokens += count

    def close(self, ending: str | ErrorInfo, prompt_tokens: int, now_s: float) -> None:
        outcome = ending.kind if isinstance(ending, ErrorInfo) else ending
        metrics, duration_s = self._metrics, now_s - self.arrived_s
        metrics.endings[outcome] = metrics.endings.get(outcome, 0) + 1
        self._count_adapter(None)
        if outcome in ("stop", "length"):
            metrics.request_s.add(duration_s)
            metrics.request_prompt_tokens.add(prompt_tokens)
            self._count_output()
            self._count_phases(now_s)
        trace_id = self._spans and self._record_spans(self._spans, ending, prompt_tokens, now_s)
        if not REQUESTS.disabled:
            log_request(
                self._log_name,
                request_id=self._request_id,
                reply_id=self._reply_id or None,
                trace_id=trace_id,
                adapter=self.adapter,
                outcome=outcome,
                prompt_tokens=prompt_tokens,
                **self._log_fields(),
                duration_s=duration_s,
                error=loggable_reason(ending) if isinstance(ending, ErrorInfo) else None,
            )

    def _leave_queue(self, now_s: float) -> float:
        """Returns how long the request waited."""
        self._started_s = now_s
        self._count_adapter(self._metrics.running_adapters)
        self._metrics.queued_s.add(waited_s := now_s - (self._queued_s or self.arrived_s))
        return waited_s

    def _count_adapter(self, counts: dict[str, int] | None) -> None:
        """Moves the request from one count of adapters in use to another. A count that is full takes no new name."""
        if (name := self.adapter) is None:
            return
        if (before := self._adapter_counts) is not None and (others := before.pop(name) - 1):
            before[name] = others
        self._adapter_counts = None
        if counts is not None and (name in counts or len(counts) < limits.METRIC_ADAPTERS):
            counts[name], self._adapter_counts = counts.get(name, 0) + 1, counts

    def _phases(self, ended_s: float) -> Iterator[tuple[str, float, float]]:
        """The name, start and end of each phase that the request reached."""
        starts_s = (self._queued_s, self._started_s, self._prefilled_s)
        for name, start_s, next_s in zip(("queue", "prefill", "decode"), starts_s, (*starts_s[1:], None), strict=True):
            if start_s is not None:
                yield name, start_s, next_s or ended_s

    @property
    def _longest_generation(self) -> int:
        return max((choice.generated_tokens for choice in self._choices), default=self._generated)

    def _count_output(self) -> None:
        self._metrics.request_generated_tokens.add(self._generated)
        self._metrics.longest_generation.add(self._longest_generation)

    def _count_phases(self, ended_s: float) -> None:
        if self._started_s is None:  # a file of silence never reaches the model
            return
        self._metrics.inference_s.add(ended_s - self._started_s)
        self._metrics.prefill_s.add((self._prefilled_s or ended_s) - self._started_s)
        if self._prefilled_s is not None:
            self._metrics.decode_s.add(decode_s := ended_s - self._prefilled_s)
            # The prefill gave one token.
            if (decoded := self._longest_generation - self._longest_when_resumed - 1) > 0:
                self._metrics.output_token_s.add(decode_s / decoded)

    def _record_spans(self, spans: Spans, ending: str | ErrorInfo, prompt_tokens: int, now_s: float) -> str | None:
        if (parent := self._parent_span) and not parent.is_sampled:
            return parent.trace_id
        phases = list(self._phases(now_s))
        phases_s = {name: end_s - start_s for name, start_s, end_s in phases}
        attributes = self._sampling | {
            "gen_ai.request.id": self._reply_id[: limits.NAME_CHARS] or self._request_id,
            "gen_ai.response.finish_reasons": [ending] if isinstance(ending, str) else None,
            "gen_ai.usage.prompt_tokens": prompt_tokens,
            "gen_ai.usage.completion_tokens": self._generated,
            "gen_ai.usage.cached_tokens": self.cached_tokens,
            "gen_ai.latency.e2e": now_s - self.arrived_s,
            "gen_ai.latency.time_to_first_token": self._first_token_s,
            "gen_ai.latency.time_in_queue": phases_s.get("queue"),
            "gen_ai.latency.time_in_model_prefill": phases_s.get("prefill"),
            "gen_ai.latency.time_in_model_decode": phases_s.get("decode"),
            "gen_ai.latency.time_in_model_inference": self._started_s and now_s - self._started_s,
            "octavo.resumed_tokens": self._resumed_at,
            # Until the request is queued, the name may be any text of a client's.
            "octavo.adapter": self.adapter if phases else None,
        }
        error_kind = ending.kind if isinstance(ending, ErrorInfo) else None
        return spans.record(parent, (self.arrived_s, now_s), phases, attributes, error_kind)

    def _log_fields(self) -> dict[str, object]:
        counts = {"generated_tokens": self._generated, "resumed_tokens": self._resumed_at}
        return {**counts, "first_token_s": self._first_token_s}


class PoolingStats(RequestStats):
    """A request counts once, however many inputs it has."""

    _log_name = "pooling"

    def __init__(self, metrics: RequestMetrics, spans: "Spans | None", request: Pool, now_s: float) -> None:
        super().__init__(metrics, spans, request, now_s)
        self.waited_s = 0.0
        self._task, self._inputs = request.task, len(request.inputs)

    def start_input(self, tokens: int, cached_tokens: int, now_s: float) -> None:
        if self._started_s is None:
            self.waited_s = self._leave_queue(now_s)
        self.count_prompt(tokens, cached_tokens)

    def _count_output(self) -> None:
        """It generates no tokens."""

    def _log_fields(self) -> dict[str, object]:
        return {"task": self._task, "inputs": self._inputs}
