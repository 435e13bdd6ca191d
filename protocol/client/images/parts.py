"""Finds the image parts of a chat, and moves their content to `Chat.images`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from octavo.protocol import limits
from octavo.protocol.errors import RequestError, field_names
from octavo.protocol.messages.requests import Chat, ChatImage, ModelInfo
from octavo.protocol.time_slices import TimeSlice

P = TypeVar("P")
# Gives the file that a part names, such as by a URL, and reports the size of each piece as it comes.
Reader = Callable[[object, Callable[[int], None]], Awaitable[bytes]]

# OpenAI's type, then those of `transformers` and of vLLM's `LLM.chat`, each with the keys that may hold the image.
_SOURCE_KEYS = {"image_url": ("image_url",), "image": ("image", "url", "path"), "image_pil": ("image_pil",)}
_DETAILS = ("auto", "low", "high", "original")
_READ_AT_ONCE = 8


async def attach_images(prompt: P, info: ModelInfo, read: Reader) -> P | Chat:
    """Returns the prompt with each image read, and `{"type": "image", "index": ...}` in place of its part."""
    if not isinstance(prompt, Chat):
        return prompt
    messages, images, sources, time_slice = list(prompt.messages), list[ChatImage](), [], TimeSlice()
    for number, message in enumerate(prompt.messages):
        if not isinstance(content := message.get("content"), list | tuple):
            continue
        messages[number] = message | {"content": (parts := list(content))}
        for place, part in enumerate(content):
            if isinstance(part, dict) and isinstance(kind := part.get("type"), str) and kind in _SOURCE_KEYS:
                field = f"messages[{number}].content[{place}]"
                _check_place(info, message.get("role"), len(images), field)
                source, low_detail = _read_part(part, field)
                parts[place] = {"type": "image", "index": len(images)}
                images.append(ChatImage(b"", field, low_detail))
                sources.append(source)
        await time_slice.renew()
    if not images:
        return prompt
    await _read_all(images, sources, read)
    return replace(prompt, messages=messages, images=images)


def _check_place(info: ModelInfo, role: object, earlier: int, field: str) -> None:
    if not info.takes_images:
        cause = f": {info.why_no_images}" if info.why_no_images else ""
        raise RequestError(f"is an image, and {info.model} takes no images{cause}", field)
    if role not in ("user", "tool", "function"):
        raise RequestError("is an image, which only a user's message or a tool's result may hold", field)
    if earlier >= limits.IMAGES:
        raise RequestError(f"is past the limit of {limits.IMAGES} images in a chat", field)


def _read_part(part: dict[str, Any], field: str) -> tuple[object, bool]:
    """Returns what the part names, and whether it asks for low detail."""
    keys = _SOURCE_KEYS[part["type"]]
    if len(given := [part[key] for key in keys if part.get(key) is not None]) != 1:
        raise RequestError(f"must have {'exactly one of ' * (len(keys) > 1)}{', '.join(keys)}", field)
    source, detail = given[0], part.get("detail")
    if isinstance(source, dict):
        detail, source = source.get("detail") or detail, source.get("url")
    if detail not in (None, *_DETAILS):
        raise RequestError(f"its detail must be one of {', '.join(_DETAILS)}", field)
    return source, detail == "low"


async def _read_all(images: list[ChatImage], sources: list[object], read: Reader) -> None:
    unread, total_bytes = zip(images, sources, strict=True), 0

    def count(size_bytes: int) -> None:
        nonlocal total_bytes
        if (total_bytes := total_bytes + size_bytes) > limits.IMAGE_BYTES:
            raise RequestError(f"takes the chat's images past their limit of {limits.IMAGE_BYTES} bytes")

    async def read_some() -> None:
        for image, source in unread:
            with field_names({"": image.field}):
                image.data = await read(source, count)

    tasks = [asyncio.ensure_future(read_some()) for _ in images[:_READ_AT_ONCE]]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
