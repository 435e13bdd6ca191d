"""An OpenTelemetry collector on loopback. It takes OTLP over gRPC and over HTTP, and decodes the real protobuf."""

import gzip
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from support.servers import wait_until

# Spans leave a server at once, and not every five seconds.
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


def _value(value):
    content = getattr(value, kind := value.WhichOneof("value"))
    return [_value(one) for one in content.values] if kind == "array_value" else content


def _attributes(owner):
    return {one.key: _value(one.value) for one in owner.attributes}


@dataclass
class Span:
    name: str
    trace_id: str
    id: str
    parent_id: str
    state: str
    start_s: float
    end_s: float
    attributes: dict
    resource: dict
    failed: bool


class Caller:
    """The span of a program that calls the server."""

    def __init__(self, flags="01"):
        self.trace_id, self.id = secrets.token_hex(16), secrets.token_hex(8)
        self.headers = {"traceparent": f"00-{self.trace_id}-{self.id}-{flags}"}


class Collector:
    def __init__(self):
        self.spans, self.received, self.headers, self.paths = [], b"", {}, set()
        # How HTTP answers. While `is_open` is clear, neither protocol answers at all.
        self.http_status, self.is_open = 200, threading.Event()
        self.is_open.set()
        self._lock, collector = threading.Lock(), self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                collector.paths.add(self.path)
                collector._take(ExportTraceServiceRequest.FromString(body), self.headers.items())
                # Some collectors quote what they refuse.
                self.send_response(collector.http_status, f"for {self.path} {self.headers['Authorization']}")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http, self._grpc = ThreadingHTTPServer(("127.0.0.1", 0), Handler), grpc.server(ThreadPoolExecutor(8))
        add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_address = f"127.0.0.1:{self._http.server_port}"
        self.grpc_address = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.05], daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *_):
        self.is_open.set()
        self._grpc.stop(0)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        self._take(request, context.invocation_metadata())
        return ExportTraceServiceResponse()

    def _take(self, request, headers):
        self.headers = {name.lower(): value for name, value in headers}
        self.is_open.wait()
        with self._lock:
            self.received += request.SerializeToString()
            for group in request.resource_spans:
                for one in (span for scope in group.scope_spans for span in scope.spans):
                    ids = (one.trace_id.hex(), one.span_id.hex(), one.parent_span_id.hex(), one.trace_state)
                    times_s = (one.start_time_unix_nano / 1e9, one.end_time_unix_nano / 1e9)
                    facts = (_attributes(one), _attributes(group.resource), one.status.code == Status.STATUS_CODE_ERROR)
                    self.spans.append(Span(one.name, *ids, *times_s, *facts))

    def children(self, parent, count=None):
        """A span's children in order of time, once there are `count` of them. Without one, those that have come."""

        def found():
            return sorted((one for one in self.spans if one.parent_id == parent.id), key=lambda one: one.start_s)

        wait_until(lambda: len(found()) >= (count or 0), 30)
        assert count in (None, len(found())) and all(one.trace_id == parent.trace_id for one in found())
        return found()

    def request(self, caller):
        """The gateway's span, the one `llm_request` in it, and the names of its phases, which are sent before it."""
        [served] = self.children(caller, 1)
        [request] = self.children(served, 1)
        assert request.name == "llm_request"
        return served, request, [one.name for one in self.children(request)]
