"""What the tokenizer and the processes that decode images tell each other."""

from typing import Any

import msgspec

from octavo.protocol.messages.images import Array
from octavo.services.tokenizer.images.families import FAMILIES, Family

SEND_LESS = 'Send a smaller image, or "detail": "low", or start the server with --mm-processor-kwargs'


class Setup(msgspec.Struct):
    folder: str
    model_type: str
    config: dict[str, Any]
    overrides: dict[str, Any]

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type](self.config)


class Processed(msgspec.Struct):
    digest: bytes
    inputs: dict[str, Array]
    # What replaces the template's placeholder, and how many embeddings that has room for.
    text: str
    embeddings: int

    @property
    def size_bytes(self) -> int:
        return len(self.text) + sum(len(array.data) for array in self.inputs.values())
