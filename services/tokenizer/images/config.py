"""Finds how a checkpoint's images are processed. It imports no library for them."""

import base64
import contextlib

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import ServingError, StartupError
from octavo.protocol.messages.requests import ChatImage
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.images.families import FAMILIES
from octavo.services.tokenizer.images.messages import Setup
from octavo.services.tokenizer.images.pool import ProcessorPool
from octavo.services.tokenizer.vocabulary import Vocabulary

# 64 by 64 pixels.
_BLANK_GIF = base64.b64decode(
    "R0lGODdhQABAAIAAAAAAAAAAACwAAAAAQABAAEAIaQABCBxIsKDBgwgTKlzIsKHDhxAjSpxIsaLFixgzatzIsaPHjyBDihxJsqTJkyhTqlzJ"
    "sqXLlzBjypxJs6bNmzhz6tzJs6fPn0CDCh1KtKjRo0iTKl3KtKnTp1CjSp1KtarVq1izagUQEAA7"
)


def read_setup(settings: Settings, files: ModelFiles, vocabulary: Vocabulary | None) -> Setup | None:
    """Returns None for a model that has no image processor."""
    model_type = str((files.read_json("config.json") | settings.hf_overrides).get("model_type"))
    if vocabulary and model_type in FAMILIES:
        stated = files.read_json("processor_config.json", required=False)
        if files.fetch("preprocessor_config.json") or "image_processor" in stated:
            config = {
                name: stated.get(name) or getattr(vocabulary.tokenizer, name, None) or default
                for name, default in FAMILIES[model_type].defaults.items()
            }
            setup = Setup(str(files.folder), model_type, config, settings.mm_processor_kwargs)
            if setup.overrides:
                _try_overrides(setup)
            return setup
    if settings.mm_processor_kwargs:
        raise StartupError(f"--mm-processor-kwargs would have no effect, since {files.model} takes no images")
    return None


def _try_overrides(setup: Setup) -> None:
    """Processes a blank image, so that a wrong option stops the start, and not a user's request."""
    with contextlib.closing(ProcessorPool(setup)) as pool:
        try:
            pool.process(ChatImage(_BLANK_GIF, ""))
        except ServingError as error:
            raise StartupError(f"--mm-processor-kwargs: {error}") from None
