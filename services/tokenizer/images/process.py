"""A process that decodes images and runs the model's image processor on them.

A decoder may crash on a damaged file, and resizing holds the GIL, so neither runs in the tokenizer. Its input is a
`Setup` and then `ChatImage`s, and it exits when that closes.
"""

import contextlib
import hashlib
import os
import resource
import signal
import sys
from typing import Any

import msgspec

from octavo.protocol import limits
from octavo.protocol.errors import ErrorInfo, GenerationError, RequestError, ServingError
from octavo.protocol.messages.images import Array
from octavo.protocol.messages.requests import ChatImage
from octavo.protocol.transport.pipes import read_frame, write_frame
from octavo.services.tokenizer.images.families import FAMILIES, Family

# As in OpenAI's API.
_LOW_DETAIL_SIZE = (512, 512)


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


class Processor:
    def __init__(self, setup: Setup) -> None:
        import transformers

        self._family = family = setup.family
        try:
            self._processor = getattr(transformers, family.image_processor).from_pretrained(setup.folder)
        except Exception as error:
            raise GenerationError(f"cannot load the model's image processor: {error}") from None
        own = family.options(self._processor) | {"return_tensors": "np"}
        if wrong := sorted(setup.overrides.keys() - (self._processor.valid_kwargs.__annotations__.keys() - own.keys())):
            raise GenerationError(f"{wrong[0]} is not an option that can be set for {family.image_processor}")
        self._options = setup.overrides | own

    def process(self, given: ChatImage) -> Processed:
        from octavo.services.tokenizer.images.decoding import decode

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
        inputs = {name: Array(array.dtype.name, array.shape, array.tobytes()) for name, array in outputs.items()}
        digest = hashlib.sha256(msgspec.msgpack.encode(inputs)).digest()
        return Processed(digest, inputs, text, text.count(family.image_token))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for which, limit in ((resource.RLIMIT_DATA, limits.IMAGE_PROCESS_BYTES), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError, OSError):  # a lower limit is in force
            resource.setrlimit(which, (limit, limit))
    sys.modules["torch"] = None  # type: ignore[assignment]
    # A library that prints must not write into the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    setup, processor = read_frame(sys.stdin.buffer, Setup), None
    while image := read_frame(sys.stdin.buffer, ChatImage):
        try:
            processor = processor or Processor(setup)
            write_frame(answers, (processor.process(image), None))
        except ServingError as error:
            write_frame(answers, (None, error.info()))
        except MemoryError:
            reason = f"needs more memory to process than the limit of {limits.IMAGE_PROCESS_BYTES >> 30} GiB"
            write_frame(answers, (None, ErrorInfo("invalid", reason)))
        except Exception as error:
            write_frame(answers, (None, ErrorInfo("failed", f"{type(error).__name__}: {str(error)[:200]}")))


if __name__ == "__main__":
    main()
