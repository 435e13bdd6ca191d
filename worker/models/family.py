"""What every family provides: its part of config.json, typed, and the way to load a model from it."""

from typing import Annotated, Any, Self

import msgspec

from octavo.protocol.errors import StartupError, blame_field
from octavo.worker.kernels.interface import Activation
from octavo.worker.layers.rope import Rope
from octavo.worker.loading.loader import Loader
from octavo.worker.models.decoder import Decoder

Size = Annotated[int, msgspec.Meta(ge=1)]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported. These are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


class Family(msgspec.Struct, kw_only=True):
    """Fields and their defaults are those of the family's `transformers` configuration class.

    The worker does not import `transformers` to read them, since that would double its start-up time.
    """

    vocab_size: Size

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        try:
            return msgspec.convert(config, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json: {blame_field(error)}") from None

    @property
    def context(self) -> int:
        raise NotImplementedError

    @property
    def heads(self) -> tuple[int, int]:
        """Query heads and KV heads."""
        raise NotImplementedError

    @property
    def rope(self) -> Rope | None:
        return None

    def load(self, loader: Loader) -> Decoder:
        raise NotImplementedError
