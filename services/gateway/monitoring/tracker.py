"""Tracks each request: gives it an id, logs it, counts its failure, and knows when none is open."""

import contextlib
import math
import re
import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import ServingError
from octavo.protocol.logs import REQUESTS, TRACE, Trace, log_request
from octavo.protocol.shared_memory import Totals
from octavo.services.gateway.security.auth import PROBES
from octavo.services.gateway.totals import GatewayMetrics
from octavo.services.serving.models import ModelRegistry

if TYPE_CHECKING:
    from octavo.services.tracing.server_spans import ServerSpans

_NO_SPAN = contextlib.nullcontext()
_PLAIN_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)
_UNLOGGED = {("POST", "/ui/markdown"), *(("GET", path) for path in (*PROBES, "/metrics", "/status", "/ui/state"))}


class RequestTracker:
    def __init__(self, registry: ModelRegistry, totals: Totals[GatewayMetrics]) -> None:
        self._registry, self._totals = registry, totals
        self._open_requests = 0
        self.spans: ServerSpans | None = None

    @contextlib.contextmanager
    def track(
        self, given_id: str, header_values: Callable[[str], list[str]], line: str | None, counts: bool, **fields: object
    ) -> Iterator[dict[str, object]]:
        """Tracks a request during the block. It is logged and traced as `line`. With `counts` a failure is counted."""
        # A client's own id is kept if it is plain enough for a header and a log.
        TRACE.set(trace := Trace(given_id if _PLAIN_ID.fullmatch(given_id) else secrets.token_hex(16)))
        began_s = time.monotonic()
        self._open_requests += 1
        try:
            with self.spans.span(line, header_values, fields, trace) if self.spans and line else _NO_SPAN:
                try:
                    yield fields
                except ServingError as error:
                    trace.fail(error.kind, str(error))
                    raise
                except Exception as error:
                    trace.fail("failed", f"internal error: {type(error).__name__}")
                    raise
        finally:
            self._open_requests -= 1
            if counts and trace.error_kind and not trace.counted:
                self._count_failure(trace.model, trace.error_kind)
            if line and not REQUESTS.disabled:
                ids = {"request_id": trace.request_id, "reply_id": trace.reply_id or None}
                ids["trace_id"] = trace.trace_id or None
                ids["model"] = None if self._registry.is_single else trace.model or None
                log_request(line, **ids, **fields, duration_s=time.monotonic() - began_s, error=trace.error or None)

    def _count_failure(self, model_name: str, kind: str) -> None:
        """Adds a failure that no tokenizer saw to a model's totals: the named one's, or else the first's."""
        if (model := self._registry.get(model_name) or next(iter(self._registry.models), None)) is None:
            return
        if self._registry.is_single or model.connection.info:
            model.connection.count_failure(kind)
        else:
            failures = self._totals.own.failures.setdefault(model.name, {})
            failures[kind] = failures.get(kind, 0) + 1
            self._totals.publish()

    def is_idle(self, server: web.Server) -> bool:
        """Whether no request is open, and all output is with the kernel, which sends it even if this process ends."""
        unsent = (one.transport.get_write_buffer_size() for one in server.connections if one.transport)
        return not self._open_requests and not any(unsent)

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        line = None if (request.method, request.path) in _UNLOGGED else "http"
        given_id, counts = request.headers.get("X-Request-Id", ""), bool(line) and request.method == "POST"
        # The route's pattern stands in for the path, which is a client's own text.
        route = resource.canonical if (resource := request.match_info.route.resource) else None
        values = partial(request.headers.getall, default=[])
        with self.track(given_id, values, line, counts, method=request.method, route=route, status=499) as fields:
            try:
                response = await handler(request)
                fields["status"] = response.status
                # Otherwise aiohttp sends it after this returns, when a drain may think that all is done.
                await response.prepare(request)
                await response.write_eof()
            except ConnectionError:
                return web.Response(status=499)
            return response


def send_timeout_ms(settings: Settings) -> int:
    """`--send-timeout-s`, in the form that a socket option takes."""
    return min(math.ceil(settings.send_timeout_s * 1000), 2**31 - 1)


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if trace := TRACE.get(None):  # aiohttp answers malformed HTTP before any middleware runs
        response.headers["X-Request-Id"] = trace.request_id
        if "Anthropic-Version" in request.headers:
            response.headers["Request-Id"] = trace.request_id
