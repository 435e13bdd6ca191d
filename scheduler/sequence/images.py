"""A request's images, as the scheduler keeps them. Their pixels stay until it ends, since it may have to start over."""

import bisect
import hashlib
import struct
from operator import attrgetter
from typing import NamedTuple

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.images import Array, PromptImage
from octavo.protocol.messages.sequences import Submit
from octavo.protocol.transport import codec

# An input this small, such as a grid's size, comes with every admission.
_SMALL_INPUT_BYTES = 64
_BY_START, _BY_END = attrgetter("start"), attrgetter("end")


class Image(NamedTuple):
    # Its embeddings are shared only within a cache scope, as pages are.
    key: bytes
    start: int
    end: int
    placeholders: int
    inputs: dict[str, Array]

    @property
    def size_bytes(self) -> int:
        return sum(len(array.data) for array in self.inputs.values())

    def without_pixels(self) -> PromptImage:
        small = {name: array for name, array in self.inputs.items() if len(array.data) <= _SMALL_INPUT_BYTES}
        return PromptImage(self.key, self.start, self.end - self.start, small)


def read_images(request: Submit, token_id: int) -> list[Image]:
    images = []
    for image in request.images:
        key, end = hashlib.sha256(request.cache_scope + image.digest).digest(), image.start + image.length
        span = request.prompt[4 * image.start : 4 * end]
        placeholders = codec.unpack(span[: len(span) // 4 * 4]).count(token_id)
        images.append(Image(key, image.start, end, placeholders, image.inputs))
    return images


def why_not_served(images: list[Image], prompt_tokens: int, capacity: Capacity) -> str | None:
    """The tokenizer gives users the detailed refusals. This check keeps the queue live whatever is sent."""
    if not (own := capacity.images):
        return "this model takes no images"
    earliest = 0
    for image in images:
        if not earliest <= image.start < image.end < prompt_tokens:
            return "the images must lie in order within the prompt, and some token must follow the last"
        if not 0 < image.placeholders <= own.cache_tokens:
            return f"an image takes {image.placeholders} tokens, and the limit is {own.cache_tokens}"
        if own.whole_spans and (tokens := image.end - image.start) > (most := capacity.step_tokens - capacity.slots):
            return f"an image takes {tokens} tokens, and a step has room for {most}. Raise --step-tokens"
        earliest = image.end
    return None


def overlapping(images: list[Image], start: int, end: int) -> list[Image]:
    """Those that have a token in this range of positions."""
    return images[bisect.bisect_right(images, start, key=_BY_END) : bisect.bisect_left(images, end, key=_BY_START)]


def page_identity(images: list[Image], start: int, end: int) -> bytes:
    """What tells the page of these positions from one that has the same placeholders for other images."""
    return b"".join(one.key + struct.pack("<ii", one.start, one.end) for one in overlapping(images, start, end))
