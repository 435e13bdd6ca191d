"""Reads an image from a data URL, or fetches it over HTTP."""

import asyncio
import binascii
import fnmatch
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from urllib.parse import unquote

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.protocol.time_slices import TimeSlice

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from yarl import URL

_SLICE_CHARS = 1 << 18
_HEADER_CHARS = 1024
_FROM_URL_SAFE, _NOT_DIGITS = bytes.maketrans(b"-_", b"+/"), b" \t\r\n="
_REDIRECTS = (301, 302, 303, 307, 308)
# Some hosts, such as Wikimedia's, refuse a client that does not name itself.
_HEADERS = {"User-Agent": "octavo", "Accept": "image/*, */*;q=0.5", "Accept-Encoding": "identity"}


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("data:", "http://", "https://"))


async def read_url(url: object, count: Callable[[int], None], allowed_domains: Sequence[str] | None) -> bytes:
    """Reads a URL, and never a local file. Only `allowed_domains` are asked, or any host if that is None."""
    if not isinstance(url, str) or not is_url(url):
        raise RequestError("must have a data URL, as in data:image/png;base64,..., or an http or https URL")
    if url[:5].lower() == "data:":
        return await _decode(url, count)
    try:
        async with asyncio.timeout(limits.IMAGE_FETCH_S):
            return await _fetch(url, count, allowed_domains)
    except TimeoutError:
        raise RequestError(f"could not be fetched within the limit of {limits.IMAGE_FETCH_S} s") from None


async def _decode(url: str, count: Callable[[int], None]) -> bytes:
    """Decodes in slices of time. It takes either alphabet, with or without line breaks and padding."""
    header, comma, _ = url[:_HEADER_CHARS].partition(",")
    if not (comma and header.lower().endswith("base64")):
        raise RequestError("has a data URL that is not of the form data:image/png;base64,...")
    pieces, digits, start, time_slice = [], b"", len(header) + 1, TimeSlice()
    try:
        while start < len(url):
            stop = start + _SLICE_CHARS
            stop += 2 * ("%" in url[stop - 2 : stop]) - (url[stop - 2 : stop - 1] == "%")  # keeps an escape whole
            digits += unquote(url[start:stop]).encode("ascii").translate(_FROM_URL_SAFE, _NOT_DIGITS)
            if stop >= len(url):
                digits += b"=" * (-len(digits) % 4)
            whole = len(digits) // 4 * 4
            pieces.append(binascii.a2b_base64(digits[:whole], strict_mode=True))
            digits, start = digits[whole:], stop
            count(len(pieces[-1]))
            await time_slice.renew()
    except (binascii.Error, UnicodeError):
        raise RequestError("has data that is not valid base64") from None
    return b"".join(pieces)


async def _fetch(address: str, count: Callable[[int], None], allowed_domains: Sequence[str] | None) -> bytes:
    import aiohttp
    from yarl import URL

    try:
        if len(address) > limits.IMAGE_URL_CHARS:
            raise ValueError(f"the URL is longer than the limit of {limits.IMAGE_URL_CHARS} characters")
        url = URL(address)
        # The environment holds proxies, but also .netrc's passwords, which a server must not lend to its clients.
        async with aiohttp.ClientSession(headers=_HEADERS, trust_env=allowed_domains is None) as session:
            for redirects in range(limits.IMAGE_REDIRECTS + 1):
                _check_host(url, allowed_domains, was_redirected=redirects > 0)
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                        return await _read_body(reply, count)
                    url = url.join(URL(reply.headers["Location"]))
    except RequestError:
        raise
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise RequestError(f"could not be fetched: {str(error)[:200] or type(error).__name__}") from None
    raise RequestError(f"could not be fetched within the limit of {limits.IMAGE_REDIRECTS} redirects")


def _check_host(url: "URL", allowed_domains: Sequence[str] | None, was_redirected: bool) -> None:
    """It takes the parsed URL that will be asked, since two parsers may find two hosts in one text."""
    verb = "redirects to" if was_redirected else "is at"
    if url.scheme not in ("http", "https") or not (host := url.raw_host):
        raise RequestError(f"{verb} an address that is not an http or https URL with a host")
    if allowed_domains is not None and not any(fnmatch.fnmatchcase(host, one.lower()) for one in allowed_domains):
        raise RequestError(f"{verb} {host[:200]!r}, which --allowed-media-domain does not list. Send a data URL")


async def _read_body(reply: "ClientResponse", count: Callable[[int], None]) -> bytes:
    if reply.status != 200:
        raise RequestError(f"could not be fetched: its host answered with status {reply.status}")
    pieces, uncounted_bytes = [], -(reply.content_length or 0)
    count(-uncounted_bytes)  # a file that is too large is refused unread
    async for piece in reply.content.iter_any():
        pieces.append(piece)
        if (uncounted_bytes := uncounted_bytes + len(piece)) > 0:
            count(uncounted_bytes)
            uncounted_bytes = 0
    return b"".join(pieces)
