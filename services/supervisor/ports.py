"""Takes the HTTP port before anything loads, so that a clash is found at once."""

import contextlib
import errno
import socket

import psutil

from octavo.protocol import limits
from octavo.protocol.deployments import list_deployments
from octavo.protocol.errors import StartupError


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=limits.LISTEN_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} is in use by {_holder(port)}. Choose another with --port") from None
        raise StartupError(f"cannot listen on {host} port {port}: {error}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _holder(port: int) -> str:
    for record in list_deployments():
        if record.url and record.url.endswith(f":{port}"):
            return f"the deployment {record.name!r} (process {record.pid})"
    with contextlib.suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,) and connection.pid:
                return f"{psutil.Process(connection.pid).name()} (process {connection.pid})"
    return "another program"
