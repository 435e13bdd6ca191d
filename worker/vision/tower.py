"""What the worker expects of a vision tower with its projector, and the table of all towers."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from octavo.protocol.errors import StartupError, blame_field
from octavo.worker.layers import Layer
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import DecoderConfig
from octavo.worker.vision.layers import Encoding, PatchBatch, VisionTransformer

Config = TypeVar("Config")
# One image, by the names that its processor in `transformers` gives.
ImageInputs = dict[str, NDArray[Any]]


class VisionTower(Layer):
    """Its constructor takes the whole config.json, the decoder's config and a loader.

    If that raises `StartupError`, the model serves text only.
    """

    # The placeholder that its embeddings replace.
    token_id: int
    transformer: VisionTransformer
    # How many patches become one embedding.
    patches_per_token: int
    # How many patches attend to each other, or 0 if all of an image's do.
    tile_patches = 0
    # An embedding is this many of the decoder's hidden states, side by side. The first replaces the placeholder's, and
    # the model finds them all in `Batch.images`.
    streams = 1
    # Set if the decoder's attention goes both ways within an image: the most tokens that such a span has.
    whole_span_tokens = 0
    # The decoder's layers in which it does: all, or those that have a sliding window.
    bidirectional_layers: Literal["all", "sliding"] = "all"
    # The most embeddings that its processor can ask of one image, if that has a bound.
    most_tokens: int | None = None
    # Set if the decoder looks up this token in place of a placeholder, for embeddings that are not replaced.
    embedded_token_id: int | None = None
    # For M-RoPE, how many of the decoder's frequencies go to time, to rows and to columns.
    mrope_section: tuple[int, int, int] | None = None

    def encode(self, inputs: ImageInputs, batch: PatchBatch) -> Encoding:
        """Returns a row for each placeholder. It pauses wherever `transformer` does, by `yield from`."""
        raise NotImplementedError

    def token_places(self, inputs: ImageInputs, tokens: int) -> NDArray[np.int64]:
        """For M-RoPE, [tokens, 3]: each embedding's time, row and column. It is given only the small inputs."""
        raise NotImplementedError


def read_config(stored: object, kind: type[Config]) -> Config:
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json: {blame_field(error)}") from None


MakeTower = Callable[[dict[str, Any], DecoderConfig, Loader], VisionTower]
TowerClass = TypeVar("TowerClass", bound=MakeTower)
# By config.json's outer `model_type`.
TOWERS: dict[str, MakeTower] = {}


def register_tower(*model_types: str) -> Callable[[TowerClass], TowerClass]:
    def add(tower_class: TowerClass) -> TowerClass:
        TOWERS.update(dict.fromkeys(model_types, tower_class))
        return tower_class

    return add
