"""Times and counts each request, for `/metrics` and for its line in the log."""

from octavo.protocol.errors import ErrorInfo
from octavo.protocol.logs import REQUESTS, log_request, loggable_reason
from octavo.protocol.messages.metrics import RequestMetrics
from octavo.protocol.messages.pooling import Pool
from octavo.protocol.messages.requests import Finished, Generate


class RequestStats:
    _log_name = "generation"

    def __init__(self, metrics: RequestMetrics, request: Generate | Pool, now_s: float) -> None:
        self.adapter: str | None = None
        self._metrics, self._request_id, self._reply_id = metrics, request.label, request.reply_id
        self._first_token_s: float | None = None
        self._arrived_s = self.queued_at_s = now_s
        self._generated = 0
        self._last_tokens_s: dict[int, float] = {}

    def start(self, facts: Finished, now_s: float) -> None:
        facts.queued_s, metrics = now_s - self.queued_at_s, self._metrics
        metrics.queued_s.add(facts.queued_s)
        metrics.prompt_tokens += facts.prompt_tokens
        metrics.cached_tokens += facts.cached_tokens

    def add_tokens(self, choice: int, count: int, now_s: float) -> None:
        if not count:
            return
        if (last_s := self._last_tokens_s.get(choice)) is not None:
            self._metrics.inter_token_s.add((now_s - last_s) / count, count)
        elif not self._last_tokens_s:
            self._first_token_s = now_s - self._arrived_s
            self._metrics.first_token_s.add(self._first_token_s)
        self._last_tokens_s[choice] = now_s
        self._generated += count
        self._metrics.generated_tokens += count

    def close(self, ending: str | ErrorInfo, prompt_tokens: int, now_s: float) -> None:
        outcome = ending.kind if isinstance(ending, ErrorInfo) else ending
        metrics, duration_s = self._metrics, now_s - self._arrived_s
        metrics.endings[outcome] = metrics.endings.get(outcome, 0) + 1
        if outcome in ("stop", "length"):
            metrics.request_s.add(duration_s)
            metrics.request_prompt_tokens.add(prompt_tokens)
            self._count_output()
        if not REQUESTS.disabled:
            log_request(
                self._log_name,
                request_id=self._request_id,
                reply_id=self._reply_id or None,
                adapter=self.adapter,
                outcome=outcome,
                prompt_tokens=prompt_tokens,
                **self._log_fields(),
                duration_s=duration_s,
                error=loggable_reason(ending) if isinstance(ending, ErrorInfo) else None,
            )

    def _count_output(self) -> None:
        self._metrics.request_generated_tokens.add(self._generated)

    def _log_fields(self) -> dict[str, object]:
        return {"generated_tokens": self._generated, "first_token_s": self._first_token_s}


class PoolingStats(RequestStats):
    """A request counts once, however many inputs it has."""

    _log_name = "pooling"

    def __init__(self, metrics: RequestMetrics, request: Pool, now_s: float) -> None:
        super().__init__(metrics, request, now_s)
        self.cached_tokens = 0
        self.queued_s: float | None = None
        self._task, self._inputs = request.task, len(request.inputs)

    def start_input(self, tokens: int, cached_tokens: int, now_s: float) -> None:
        if self.queued_s is None:
            self.queued_s = now_s - self.queued_at_s
            self._metrics.queued_s.add(self.queued_s)
        self.cached_tokens += cached_tokens
        self._metrics.prompt_tokens += tokens
        self._metrics.cached_tokens += cached_tokens

    def _count_output(self) -> None:
        """It generates no tokens."""

    def _log_fields(self) -> dict[str, object]:
        return {"task": self._task, "inputs": self._inputs}
