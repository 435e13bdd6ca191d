"""The gateway's process."""

import asyncio
import ipaddress
import logging
import signal
from collections.abc import Callable
from pathlib import Path

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from octavo.protocol.actor import Actor, run_actor
from octavo.protocol.client.socket_driver import SocketDriver
from octavo.protocol.config.models import each_model
from octavo.protocol.errors import STOPPING, StartupError
from octavo.protocol.shared_memory import Totals
from octavo.protocol.transport.sockets import raise_socket_limit
from octavo.services.gateway.application import make_application
from octavo.services.gateway.http.apis import GatewayState
from octavo.services.gateway.hub import HubClient
from octavo.services.gateway.monitoring import open_files
from octavo.services.gateway.monitoring.tracker import RequestTracker
from octavo.services.gateway.ports.ports import Ports
from octavo.services.gateway.security import auth
from octavo.services.gateway.totals import GatewayMetrics
from octavo.services.serving.models import ModelRegistry, ServedModel
from octavo.services.serving.responses.store import MemoryStore, ResponseStore
from octavo.services.tracing import importing_extra

log = logging.getLogger(__name__)

_DRAIN_POLL_S = 0.02
# After a restart, clients are already waiting at the port, and should not be refused for want of a handshake.
_FIRST_CONTACT_S = 0.2
# Time for open streams to send their error events. The supervisor allows a second.
_SHUTDOWN_S = 0.3


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Filters out aiohttp's records of malformed HTTP, which it answers with a 400 and then logs as a failure."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _response_store(actor: Actor) -> ResponseStore:
    if (settings := actor.settings).gateways > 1:
        return HubClient(actor)
    return MemoryStore(int(settings.response_store_gb * 1e9), settings.response_lifetime_s)


def _start_tracing(actor: Actor, tracker: RequestTracker) -> Callable[[], None]:
    """Returns the function that sends the last spans."""
    if not actor.settings.otlp_traces_endpoint:
        return lambda: None
    with importing_extra():
        from octavo.services.tracing.exporter import Exporter
        from octavo.services.tracing.server_spans import ServerSpans

        exporter = Exporter(actor)
    tracker.spans = ServerSpans(exporter.tracer)
    return exporter.close


async def serve(actor: Actor) -> None:
    settings, loop = actor.settings, asyncio.get_running_loop()
    listening, stopping = asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    key, tls = auth.ApiKey(settings), auth.tls_context(settings)
    ports, files = Ports(actor), open_files.Monitor()
    on_loopback = _is_loopback(ports.host)
    if not (key or on_loopback or actor.number):
        log.warning("listening on %s without --api-key, so anyone who can reach it can use it", settings.host)
    shared_folder = None if actor.shared_folder == actor.folder else actor.shared_folder.path
    registry = ModelRegistry(
        ServedModel, actor.folder.path, shared_folder, actor.name, lambda: control.poke(), settings.max_unread_tokens
    )
    state = GatewayState(actor, registry, _response_store(actor), totals := Totals(GatewayMetrics()))
    totals.share(actor.shared_memory)
    actor.shared_memory.gauge("tgi_requests")[actor.shared_memory.number] = 0  # its predecessor's have ended
    app = make_application(state, key, tracker := RequestTracker(registry, totals), on_loopback)
    flush_spans = _start_tracing(actor, tracker)

    def poll() -> None:
        actor.poll_supervisor()
        files.check()
        ports.publish_loads()
        registry.set_draining(actor.draining)
        if not actor.draining:
            if listening.is_set() and (not registry.is_single or registry.default.connection.info):
                actor.report_ready()
        elif registry.is_idle and runner.server and tracker.is_idle(runner.server):
            actor.report_drained()
        else:
            loop.call_later(_DRAIN_POLL_S, control.poke)

    def accept() -> asyncio.Protocol:
        files.check()  # a burst of connections may be over before the next call of `poll`
        assert runner.server
        return runner.server()

    # Cancelling a handler when its client hangs up is what aborts a request, streamed or not.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_S)
    control = SocketDriver(actor.control, poll)
    await runner.setup()
    registry.follow()
    await asyncio.gather(*(model.connection.wait_until_serving(_FIRST_CONTACT_S) for model in registry.models))
    await ports.open_http(accept, lambda: len(runner.server.connections) if runner.server else 0, tls)
    await ports.open_grpc(state, key, tracker)
    listening.set()
    control.poke()
    await stopping.wait()
    registry.close(STOPPING)
    ports.stop_accepting()
    await asyncio.gather(runner.cleanup(), ports.stop_grpc(_SHUTDOWN_S))
    flush_spans()


def main(actor: Actor) -> None:
    for settings in each_model(actor.settings):
        if (folder := settings.lora_folder) and not Path(folder).expanduser().is_dir():
            raise StartupError(f"--lora-folder: {folder} is not a folder")
    open_files.raise_limit()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    uvloop.run(serve(actor))


if __name__ == "__main__":
    raise_socket_limit()
    run_actor("gateway", main)
