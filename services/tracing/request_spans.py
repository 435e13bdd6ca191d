"""The tokenizer's spans: vLLM's `llm_request` for each prompt, over its queueing, prefill and decoding.

They are made when the request ends, from times that the metrics need anyway, so a token costs nothing.
"""

import time
from collections.abc import Iterable, Mapping

from opentelemetry.context import Context
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    TraceFlags,
    Tracer,
    TraceState,
    set_span_in_context,
)

from octavo.protocol.tracing import ParentSpan
from octavo.services.tracing.exporter import note_error


def _context(parent: ParentSpan | None) -> Context:
    if parent is None:
        return Context()
    state = TraceState.from_header([parent.state]) if parent.state else None
    span = SpanContext(int(parent.trace_id, 16), parent.span_id, True, TraceFlags(parent.flags), state)
    return set_span_in_context(NonRecordingSpan(span), Context())


class RequestSpans:
    def __init__(self, tracer: Tracer, model: str) -> None:
        self._tracer, self._model = tracer, model

    def record(
        self,
        parent: ParentSpan | None,
        times_s: tuple[float, float],
        phases: Iterable[tuple[str, float, float]],
        attributes: Mapping[str, str | float | list[str] | None],
        error_kind: str | None,
    ) -> str | None:
        """Records an ended request, and returns its trace's id. All times are of the monotonic clock."""
        offset_ns = time.time_ns() - time.monotonic_ns()

        def since_epoch_ns(time_s: float) -> int:
            return offset_ns + int(time_s * 1e9)

        arrived_ns, ended_ns = map(since_epoch_ns, times_s)
        known = {name: value for name, value in attributes.items() if value is not None}
        known["gen_ai.response.model"] = self._model
        span = self._tracer.start_span("llm_request", _context(parent), SpanKind.SERVER, known, start_time=arrived_ns)
        if span.is_recording():
            inside = set_span_in_context(span, Context())
            for name, start_s, end_s in phases:
                self._tracer.start_span(name, inside, start_time=since_epoch_ns(start_s)).end(since_epoch_ns(end_s))
            if error_kind:
                note_error(span, error_kind)
        span.end(ended_ns)
        return f"{context.trace_id:032x}" if (context := span.get_span_context()).is_valid else None
