"""The gateway's process."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
from pathlib import Path

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from octavo.connection import Connection, LinkDriver
from octavo.protocol import limits
from octavo.protocol.actor import Actor, run_actor
from octavo.protocol.adapter_store import AdapterStore
from octavo.protocol.errors import StartupError
from octavo.services.gateway import probes
from octavo.services.gateway.dialects import shape_errors
from octavo.services.gateway.openai import routes as openai
from octavo.services.gateway.state import CLUSTER, Cluster

DIALECTS = [openai.DIALECT]

# Time for open streams to send their error events. The supervisor allows a second.
_FAREWELL_S = 0.3


def _allow_many_connections() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard == resource.RLIM_INFINITY else hard, hard))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers malformed HTTP with a 400, and then logs it as if the server had failed."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)


async def serve(actor: Actor) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)

    def tend() -> None:
        if connection.serving:
            actor.report_ready()
        actor.tend()

    control = LinkDriver(actor.control, tend)
    connection = Connection(actor.folder.address("tokenizer"), actor.name, on_change=control.poke)
    app = web.Application(middlewares=[shape_errors(DIALECTS)])
    app[CLUSTER] = Cluster(actor, connection, AdapterStore(actor.folder.path))
    app.add_routes([*probes.routes, *(route for dialect in DIALECTS for route in dialect.routes)])
    # Cancelling a handler when its client hangs up is what aborts a request, streamed or not.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_FAREWELL_S)
    await runner.setup()
    if actor.listen_fd is not None:
        await web.SockSite(runner, socket.socket(fileno=actor.listen_fd), backlog=limits.LISTEN_BACKLOG).start()
    elif actor.settings.port is not None:
        await web.TCPSite(runner, actor.settings.host, actor.settings.port, backlog=limits.LISTEN_BACKLOG).start()
    await stopping.wait()
    connection.close("the server is stopping")
    await runner.cleanup()


def main(actor: Actor) -> None:
    if (folder := actor.settings.lora_folder) and not Path(folder).expanduser().is_dir():
        raise StartupError(f"--lora-folder: {folder} is not a folder")
    _allow_many_connections()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    uvloop.run(serve(actor))


if __name__ == "__main__":
    run_actor("gateway", main)
