"""Keeps other sites' pages from using the server through a visitor's browser: CORS, CSRF and DNS rebinding."""

import fnmatch
import ipaddress
import re

from aiohttp import web
from aiohttp.typedefs import Handler

from octavo.protocol.config.settings import Settings
from octavo.services.serving.errors import StatusError

# Sent by the page at /ui. Another origin can send it only after a preflight, which needs --cors-origin.
PAGE_HEADER = "X-Octavo-Page"
# No public DNS server answers for these. Docker's and Podman's containers call their host by the last two.
_LOCAL_HOSTS = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True


def allowed_hosts(settings: Settings) -> re.Pattern[str]:
    patterns = (*_LOCAL_HOSTS, settings.host, *settings.allowed_host)
    return re.compile("|".join(map(fnmatch.translate, patterns)), re.IGNORECASE)


def check_host(request: web.Request, allowed: re.Pattern[str]) -> None:
    """Refuses a name that a site may have pointed at this server, which would make its pages same-origin with it.

    An IP address cannot be pointed elsewhere, so any is allowed.
    """
    host = re.sub(r":\d*$", "", request.headers.get("Host", "")).removesuffix(".")
    if host and not allowed.match(host) and not _is_address(host):
        reason = f"the Host {host[:200]!r} is not allowed. If that name is this server's, list it in --allowed-host"
        raise StatusError(reason, 403)


def _is_same_origin(request: web.Request, origin: str) -> bool:
    if site := request.headers.get("Sec-Fetch-Site"):
        return site in ("same-origin", "none")
    # Over plain HTTP, browsers send that header to loopback alone. A proxy may also have rewritten Host.
    return origin.partition("://")[2] == request.headers.get("Host") or PAGE_HEADER in request.headers


def check_origin(request: web.Request, allowed: list[str]) -> None:
    """Refuses other sites' requests. CORS only hides the response, so a form or a `text/plain` POST would still run.

    Browsers send `Origin` with every POST and DELETE. A GET without it changes nothing, or calls `refuse_links`.
    """
    origin = request.headers.get("Origin")
    if not (origin is None or "*" in allowed or origin in allowed or _is_same_origin(request, origin)):
        raise StatusError(f"the Origin {origin[:200]!r} is not allowed. To let its pages call, use --cors-origin", 403)


def refuse_links(request: web.Request) -> None:
    """Guards a GET that changes something. Any site can make a browser send one, as a link, image or redirect."""
    headers = request.headers
    # Over plain HTTP, with the referrer hidden, only the last two mark a browser. PowerShell sends the first alone.
    is_browser = (
        "Sec-Fetch-Site" in headers
        or "Referer" in headers
        or (headers.get("User-Agent", "").startswith("Mozilla/") and "Accept-Language" in headers)
    )
    if is_browser and "Origin" not in headers:
        raise StatusError("any site can send a browser here, so call this route from a program, such as curl", 403)


def allow_origins(app: web.Application, origins: list[str]) -> None:
    """Turns on CORS. A browser's preflight carries no API key, so it is answered before the key is checked."""

    def allowed(request: web.Request) -> str | None:
        origin = request.headers.get("Origin")
        return origin and ("*" if "*" in origins else origin if origin in origins else None)

    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or not allowed(request):
            return await handler(request)
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {"Methods": "GET, POST, DELETE", "Headers": asked if asked.isascii() and asked.isprintable() else ""}
        allowing = {f"Access-Control-Allow-{name}": value for name, value in headers.items()}
        return web.Response(status=204, headers=allowing | {"Access-Control-Max-Age": "600"})

    async def mark(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if origin := allowed(request):
            response.headers.update({"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"})

    app.middlewares.insert(0, preflight)
    app.on_response_prepare.append(mark)
