"""The span that a request was made under. It travels with the request, so that the tokenizer's spans join its trace."""

import sys

import msgspec


class ParentSpan(msgspec.Struct, array_like=True, frozen=True):
    """What W3C's `traceparent` and `tracestate` hold."""

    # In hexadecimal, since msgpack has no integers of 128 bits.
    trace_id: str
    span_id: int
    flags: int
    state: str

    @property
    def is_sampled(self) -> bool:
        return bool(self.flags & 1)


def current_span() -> ParentSpan | None:
    """OpenTelemetry's current span: the gateway's, or that of a program that uses the SDK. This imports nothing."""
    if (api := sys.modules.get("opentelemetry.trace")) is None:
        return None
    if not (span := api.get_current_span().get_span_context()).is_valid:
        return None
    return ParentSpan(f"{span.trace_id:032x}", span.span_id, int(span.trace_flags), span.trace_state.to_header())
