"""Reads an image for the SDK, in the caller's own process: from a file, from memory, or from any URL."""

import asyncio
import io
import os
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from octavo.protocol import limits
from octavo.protocol.client.images.parts import attach_images
from octavo.protocol.client.images.urls import is_url, read_url
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.requests import Chat, ModelInfo

P = TypeVar("P")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


async def with_local_images(prompt: P, info: ModelInfo) -> P | Chat:
    return await attach_images(prompt, info, _read)


async def _read(source: object, count: Callable[[int], None]) -> bytes:
    if isinstance(source, str) and is_url(source):
        return await read_url(source, count, allowed_domains=None)
    if isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
    elif isinstance(source, str | os.PathLike):
        content = await asyncio.to_thread(_read_file, os.fspath(source))
    elif hasattr(source, "getbands") or hasattr(type(source), "__array_interface__"):
        content = await asyncio.to_thread(_save, source)
    else:
        raise RequestError(f"must have a path, a URL, bytes, a PIL image or an array, not {type(source).__name__}")
    count(len(content))
    return content


def _read_file(path: str) -> bytes:
    path = unquote(urlsplit(path).path) if path.startswith("file://") else os.path.expanduser(path)
    try:
        with open(path, "rb") as file:
            return file.read(limits.IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {path[:200]!r}: {getattr(error, 'strerror', error)}") from None


def _save(source: Any) -> bytes:
    """Saves without loss. The file keeps the EXIF tags, so that it is turned upright like any other."""
    from PIL import Image

    try:
        image, file = source if isinstance(source, Image.Image) else Image.fromarray(source), io.BytesIO()
        if image.mode in ("YCbCr", "HSV"):
            image = image.convert("RGB")
        image.save(file, "PNG" if image.mode in _PNG_MODES else "TIFF", exif=image.getexif(), compress_level=1)
    except (OSError, ValueError, TypeError) as error:
        raise RequestError(f"cannot be read as an image: {error}") from None
    return file.getvalue()
