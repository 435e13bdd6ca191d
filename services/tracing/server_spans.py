"""The gateway's span for an HTTP or gRPC request, which is a child of the caller's `traceparent`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, Tracer, use_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from octavo.protocol.logs import Trace
from octavo.services.tracing.exporter import note_error

_GRPC_SERVICE = "inference.GRPCInferenceService"
_PROPAGATOR = TraceContextTextMapPropagator()


def _caller(header_values: Callable[[str], list[str]]) -> Context:
    """The caller's span. Without exactly one well-formed `traceparent`, the request begins a trace of its own."""
    if len(parents := header_values("traceparent")) != 1:
        return Context()
    return _PROPAGATOR.extract({"traceparent": parents, "tracestate": header_values("tracestate")})


class ServerSpans:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    @contextlib.contextmanager
    def span(
        self, protocol: str, header_values: Callable[[str], list[str]], fields: dict[str, Any], trace: Trace
    ) -> Iterator[None]:
        """Makes it the current span during the block. `fields` are those of the request's line in the log."""
        method, route = fields["method"], fields.get("route")
        if protocol == "grpc":
            name = f"{_GRPC_SERVICE}/{method}"
            attributes = {"rpc.system": "grpc", "rpc.service": _GRPC_SERVICE, "rpc.method": method}
        else:
            name = f"{method} {route}" if route else method
            attributes = {"http.request.method": method} | ({"http.route": route} if route else {})
        attributes["octavo.request_id"] = trace.request_id
        span = self._tracer.start_span(name, _caller(header_values), SpanKind.SERVER, attributes)
        if (context := span.get_span_context()).is_valid:
            trace.trace_id = f"{context.trace_id:032x}"
        # The SDK would otherwise record an exception's message, which may quote the request.
        with use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield
            finally:
                if "status" in fields:
                    span.set_attribute("http.response.status_code", fields["status"])
                if trace.model:
                    span.set_attribute("gen_ai.response.model", trace.model)
                if trace.error_kind:
                    note_error(span, trace.error_kind)
