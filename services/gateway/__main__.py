"""The gateway's process."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from octavo.protocol import limits
from octavo.protocol.actor import Actor, run_actor
from octavo.protocol.client.socket_driver import SocketDriver
from octavo.protocol.config.models import each_model
from octavo.protocol.errors import STOPPING, StartupError
from octavo.services.gateway.application import make_application
from octavo.services.gateway.http.apis import GatewayState
from octavo.services.gateway.hub import HubClient
from octavo.services.gateway.monitoring import open_files
from octavo.services.gateway.monitoring.tracker import RequestTracker, send_timeout_ms
from octavo.services.gateway.security import auth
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


def _listener(actor: Actor) -> socket.socket | None:
    settings = actor.settings
    if actor.listen_fd is not None:
        listener = socket.socket(fileno=actor.listen_fd)
    elif settings.port is not None:
        listener = socket.create_server((settings.host, settings.port))
    else:
        return None
    if sys.platform == "linux":  # connections inherit it, and the kernel drops one whose reader takes nothing
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, send_timeout_ms(settings))
    return listener


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _response_store(actor: Actor) -> ResponseStore:
    if (settings := actor.settings).gateways > 1:
        return HubClient(actor)
    return MemoryStore(int(settings.response_store_gb * 1e9), settings.response_lifetime_s)


async def _start_grpc(port: int, state: GatewayState, key: auth.ApiKey, tracker: RequestTracker) -> Any:
    try:
        from octavo.services.gateway.triton import grpc_server
    except ImportError as error:
        raise StartupError(f"--grpc-port needs the extra [grpc] ({error})") from None
    return await grpc_server.start(port, state, key, tracker)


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
    listener, files = _listener(actor), open_files.Monitor()
    on_loopback = _is_loopback(listener.getsockname()[0] if listener else settings.host)
    if not key and not on_loopback:
        log.warning("listening on %s without --api-key, so anyone who can reach it can use it", settings.host)
    shared_folder = None if actor.shared_folder == actor.folder else actor.shared_folder.path
    registry = ModelRegistry(
        ServedModel, actor.folder.path, shared_folder, actor.name, lambda: control.poke(), settings.max_unread_tokens
    )
    state = GatewayState(actor, registry, _response_store(actor))
    app = make_application(state, key, tracker := RequestTracker(registry), on_loopback)
    flush_spans = _start_tracing(actor, tracker)

    def poll() -> None:
        actor.poll_supervisor()
        files.check()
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
    http = listener and await loop.create_server(accept, sock=listener, backlog=limits.LISTEN_BACKLOG, ssl=tls)
    grpc = None if settings.grpc_port is None else await _start_grpc(settings.grpc_port, state, key, tracker)
    listening.set()
    control.poke()
    await stopping.wait()
    registry.close(STOPPING)
    if http:
        http.close()
    await asyncio.gather(runner.cleanup(), *([grpc.stop(_SHUTDOWN_S)] if grpc else []))
    flush_spans()


def main(actor: Actor) -> None:
    for settings in each_model(actor.settings):
        if (folder := settings.lora_folder) and not Path(folder).expanduser().is_dir():
            raise StartupError(f"--lora-folder: {folder} is not a folder")
    open_files.raise_limit()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    uvloop.run(serve(actor))


if __name__ == "__main__":
    run_actor("gateway", main)
