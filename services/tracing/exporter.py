"""Sends a process's spans to the collector, in batches and on a thread, so that no request waits for it."""

import enum
import importlib.metadata
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Sequence

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import Span, StatusCode
from opentelemetry.util.re import parse_env_headers

from octavo.protocol.actor import Actor
from octavo.protocol.config.otlp import Collector, find_collector
from octavo.protocol.errors import StartupError

log = logging.getLogger(__name__)

# The SDK's own bound would lose spans whenever 512 requests end in one step.
_QUEUED_SPANS = 8192
# The supervisor allows a process a second to end.
_FLUSH_S = 0.7
_REPEAT_WARNING_S = 60.0
_HEADERS_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS")
_CLIENTS_FAULTS = ("invalid", "unknown", "unauthorized")


def note_error(span: Span, kind: str) -> None:
    """Only the error's kind is recorded, since its message may quote the request. A client's fault is no failure."""
    span.set_attribute("error.type", kind)
    if kind not in _CLIENTS_FAULTS:
        span.set_status(StatusCode.ERROR, kind)


class _SdkLog(logging.Handler):
    """Takes the SDK's log in place of ours. Its own lines quote endpoints, keys and callers' headers."""

    def __init__(self, collector: Collector) -> None:
        super().__init__(logging.WARNING)
        self.is_failing = False
        self._address = collector.address
        self._warned_s: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.exporter") and threading.current_thread() != threading.main_thread():
            self.is_failing = True
            # A status code or an exception's type holds no text of anyone's.
            causes = [one for one in record.args or () if isinstance(one, int | enum.Enum | Exception)]
            names = (type(one).__name__ if isinstance(one, Exception) else str(one) for one in causes)
            cause = next(names, "it does not answer, or asks to retry")
            self._warn("export", f"cannot send spans to {self._address} ({cause}), so some may be lost")
        elif record.name == "opentelemetry.util.re":
            self._warn("headers", f"an entry of {' or '.join(_HEADERS_VARIABLES)} is not NAME=VALUE, and is left out")
        elif not record.name.startswith("opentelemetry.trace"):  # W3C has a caller's malformed header ignored
            self._warn(str(record.msg), f"OpenTelemetry: {record.getMessage()}")

    def note_success(self) -> None:
        if self._warned_s.pop("export", None) is not None:
            log.info("spans reach %s again", self._address)
        self.is_failing = False

    def _warn(self, topic: str, message: str) -> None:
        if (now_s := time.monotonic()) - self._warned_s.get(topic, -math.inf) > _REPEAT_WARNING_S:
            self._warned_s[topic] = now_s
            log.warning("%s", message)


class _Watched(SpanExporter):
    """Tells the log of each success, of which the SDK says nothing."""

    def __init__(self, exporter: SpanExporter, sdk_log: _SdkLog) -> None:
        self._exporter, self._sdk_log = exporter, sdk_log

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if (result := self._exporter.export(spans)) is SpanExportResult.SUCCESS:
            self._sdk_log.note_success()
        return result


def _otlp_exporter(collector: Collector) -> SpanExporter:
    headers = dict(parse_env_headers(next(filter(None, map(os.environ.get, _HEADERS_VARIABLES)), ""), liberal=True))
    if collector.authorization:
        headers["authorization"] = collector.authorization
    # Only one is imported, since either takes megabytes.
    if collector.http_url:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        logging.getLogger("urllib3").setLevel(logging.ERROR)  # its warnings quote the whole URL
        return http.OTLPSpanExporter(collector.http_url, headers=headers)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    return grpc.OTLPSpanExporter(f"//{collector.address}", insecure=not collector.uses_tls, headers=headers)


def _resource(actor: Actor, version: str) -> Resource:
    """`--otlp-service-name` comes before the standard variables, and they before the defaults."""
    defaults = {"service.name": "octavo", "service.version": version, "host.name": socket.gethostname()}
    own: dict[str, str | int] = {"process.pid": os.getpid(), "octavo.actor": actor.name}
    named = {"service.name": name} if (name := actor.settings.otlp_service_name) else {}
    return Resource.create({**defaults, **own, **OTELResourceDetector().detect().attributes, **named})


class Exporter:
    def __init__(self, actor: Actor) -> None:
        version = importlib.metadata.version("octavo")
        try:
            collector = find_collector(actor.settings.otlp_traces_endpoint or "")
            self._sdk_log = _SdkLog(collector)
            (sdk_logger := logging.getLogger("opentelemetry")).addHandler(self._sdk_log)
            sdk_logger.propagate = False
            self._provider = TracerProvider(resource=_resource(actor, version), shutdown_on_exit=False)
            queued_spans = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else _QUEUED_SPANS
            exporter = _Watched(_otlp_exporter(collector), self._sdk_log)
            self._provider.add_span_processor(BatchSpanProcessor(exporter, queued_spans))
        except ValueError as error:
            raise StartupError(f"cannot send traces: {error}") from None
        self.tracer = self._provider.get_tracer("octavo", version)

    def close(self) -> None:
        """Sends the spans that are left. It waits only briefly, and not at all for a collector that is failing."""
        if not self._sdk_log.is_failing:
            (flushing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
            flushing.join(_FLUSH_S)
