"""The images of a prompt, as the model's processor leaves them."""

import msgspec


class Array(msgspec.Struct, array_like=True):
    """A numpy array in C order."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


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
    inputs: dict[str, Array]


class ImageWork(msgspec.Struct, array_like=True):
    """One step's share of encoding an image."""

    key: bytes
    # How many embeddings it must give.
    tokens: int
    # The part of all its work that is done after this step. At 1, the step's rows can use it.
    progress: float
    # Only in its first step.
    inputs: dict[str, Array]
