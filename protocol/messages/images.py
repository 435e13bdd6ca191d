"""The images of a prompt, as the model's processor leaves them."""

from typing import TYPE_CHECKING, Any

import msgspec

from octavo.protocol.transport.codec import Message

if TYPE_CHECKING:
    from numpy.typing import NDArray

# numpy widens indices to 64 bits. This many of them stay in the processor's cache.
_LOOKUP_ELEMENTS = 1 << 16


class Array(msgspec.Struct, array_like=True):
    """A numpy array in C order."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes
    # If it is given, it holds up to 256 values of `dtype`, and `data` has a byte for each element that picks one.
    palette: bytes = b""

    def to_numpy(self) -> "NDArray[Any]":
        import numpy as np

        if not self.palette:
            return np.frombuffer(self.data, self.dtype).reshape(self.shape)
        palette, indices = np.frombuffer(self.palette, self.dtype), np.frombuffer(self.data, np.uint8)
        values = np.empty(len(indices), self.dtype)
        for start in range(0, len(indices), _LOOKUP_ELEMENTS):
            part = slice(start, start + _LOOKUP_ELEMENTS)
            palette.take(indices[part], out=values[part], mode="clip")
        return values.reshape(self.shape)


class PromptImage(msgspec.Struct, array_like=True):
    """One image, and the span of the prompt that stands for it.

    The span runs from the image's first placeholder token to its last. Its embeddings replace those tokens in order,
    and any other token in between, such as the mark of a row, stays as it is.
    """

    # A SHA-256 of all that shapes its embeddings.
    digest: bytes
    start: int
    length: int
    # The processor's outputs for this image alone, by the names that `transformers` gives them.
    # In a `Submit` it is empty if they came in a `ShareImage`.
    inputs: dict[str, Array]


class ShareImage(Message):
    """An image's inputs, for any number of `Submit`s to name by its digest. None releases them."""

    digest: bytes
    inputs: dict[str, Array] | None


class ImageWork(msgspec.Struct, array_like=True):
    """One step's share of encoding an image."""

    key: bytes
    # How many embeddings it must give.
    tokens: int
    # The part of all its work that is done after this step. At 1, the step's rows can use it.
    progress: float
    # Only in its first step.
    inputs: dict[str, Array]
