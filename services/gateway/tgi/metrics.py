"""Counts TGI's requests: for its limit on open ones, its `tgi_*` metrics and its timing headers."""

import time

from octavo.protocol.errors import OverloadedError, ServingError
from octavo.services.gateway.http.apis import GatewayState
from octavo.services.serving.tgi.responses import Sample, error_type


class RequestTimer:
    """Times and counts one request. Leaving the block with an error counts a failure."""

    def __init__(self, state: GatewayState) -> None:
        self._totals, self._max_open = state.totals, state.actor.settings.tgi.max_concurrent_requests
        # The limit is for all gateways together.
        memory = state.actor.shared_memory
        self._open, self._number = memory.gauge("tgi_requests"), memory.number
        self._began_s = self._accepted_s = time.monotonic()

    def __enter__(self) -> "RequestTimer":
        self._totals.own.tgi_requests += 1
        self._totals.publish()
        self._open[self._number] += 1  # before the check, so that two gateways cannot both take the last place
        if self._max_open and sum(self._open) > self._max_open:
            self.__exit__(None, error := OverloadedError(f"{self._max_open} requests are open"))
            raise error
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self._open[self._number] -= 1
        if isinstance(error, ServingError):
            self.fail(error)

    def accept(self) -> None:
        self._accepted_s = time.monotonic()

    def fail(self, error: ServingError) -> None:
        failures, kind = self._totals.own.tgi_failures, error_type(error)
        failures[kind] = failures.get(kind, 0) + 1
        self._totals.publish()

    def succeed(self, sample: Sample) -> dict[str, str]:
        """Records a success, and returns TGI's timing headers."""
        self._totals.own.tgi_successes += 1
        total_s, validation_s = time.monotonic() - self._began_s, self._accepted_s - self._began_s
        inference_s = max(total_s - validation_s - sample.finished.queued_s, 0)
        times_s = (total_s, validation_s, sample.finished.queued_s, inference_s, inference_s / sample.generated_tokens)
        counts = (sample.accepted.prompt_tokens, sample.generated_tokens)
        for histogram, value in zip(self._totals.own.tgi_histograms, (*times_s, *counts), strict=True):
            histogram.add(value)
        self._totals.publish()
        names = ("total-time", "validation-time", "queue-time", "inference-time", "time-per-token")
        headers = {f"x-{name}": str(int(seconds * 1000)) for name, seconds in zip(names, times_s, strict=True)}
        tokens = {"x-prompt-tokens": str(counts[0]), "x-generated-tokens": str(counts[1])}
        return headers | tokens | {"x-compute-time": f"{total_s:.6f}"}
