"""Runs a model's image processor from `transformers`, and packs its outputs for the wire."""

import hashlib
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from octavo.protocol import limits
from octavo.protocol.errors import GenerationError, RequestError
from octavo.protocol.messages.images import Array
from octavo.protocol.messages.requests import ChatImage
from octavo.services.tokenizer.images.decoding import decode
from octavo.services.tokenizer.images.messages import SEND_LESS, Processed, Setup

# As in OpenAI's API.
_LOW_DETAIL_SIZE = (512, 512)


class Processor:
    def __init__(self, setup: Setup) -> None:
        import transformers

        self._family = family = setup.family
        kind = getattr(transformers, family.image_processor)
        try:
            self._processor = kind.from_pretrained(setup.folder, **setup.overrides)
        except Exception as error:
            raise GenerationError(f"cannot load the model's image processor: {error}") from None
        self._options = family.options(self._processor) | {"return_tensors": "np"}
        if wrong := sorted(setup.overrides.keys() - (kind.valid_kwargs.__annotations__.keys() - self._options.keys())):
            raise GenerationError(f"{wrong[0]} is not an option that can be set for {family.image_processor}")
        # With one palette for all channels, the pixels stay in 8 bits until a worker looks them up.
        self._palettes = {"pixel_attention_mask": np.arange(2)}
        if ((levels := self._levels()) == levels[0]).all():
            self._palettes["pixel_values"] = levels[0]
            self._options |= {"do_rescale": False, "do_normalize": False}

    def process(self, given: ChatImage) -> Processed:
        image, family, options = decode(given.data), self._family, self._options
        if given.low_detail:
            image.thumbnail(_LOW_DETAIL_SIZE)
            options = options | family.low_detail
        try:
            outputs = dict(self._processor([[image]], **options))
        except ValueError as error:  # as for a strip that is too thin
            reason = f"has {image.width} by {image.height} pixels, and the model's processor refused it"
            raise RequestError(f"{reason}: {str(error)[:200]}") from None
        text = family.expand(outputs, self._processor)
        inputs = {name: _pack(values, self._palettes.get(name)) for name, values in outputs.items()}
        digest = hashlib.sha256(msgspec.msgpack.encode(inputs)).digest()
        processed = Processed(digest, inputs, text, text.count(family.image_token))
        if processed.size_bytes > (limit := limits.PROCESSED_IMAGE_BYTES):
            raise RequestError(f"is {processed.size_bytes} bytes once processed, and the limit is {limit}. {SEND_LESS}")
        return processed

    def _levels(self) -> NDArray[np.float32]:
        """What the processor makes of each of the 256 levels, in each channel."""
        processor, levels = self._processor, np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if processor.do_rescale:
            levels = processor.rescale(levels, processor.rescale_factor)
        if processor.do_normalize:
            levels = processor.normalize(levels, processor.image_mean, processor.image_std)
        return np.asarray(levels[:, 0], np.float32)


def _pack(values: NDArray[Any], palette: NDArray[Any] | None) -> Array:
    if palette is None:
        return Array(values.dtype.name, values.shape, values.tobytes())
    return Array(palette.dtype.name, values.shape, values.astype(np.uint8).tobytes(), palette.tobytes())
