"""What the worker expects of an encoder that has no decoder, such as BERT, and the table of those families."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Ints
from octavo.worker.layers import LayerNorm
from octavo.worker.layers.heads import HeadLayer
from octavo.worker.loader.loader import Loader
from octavo.worker.models.base import Model
from octavo.worker.models.config import ModelConfig, Size


class EncoderConfig(ModelConfig, kw_only=True):
    # The module that holds the encoder in a checkpoint that has a head, and the modules of all its possible heads.
    base_name: ClassVar[str]
    head_names: ClassVar[tuple[str, ...]]

    hidden_size: Size = 768
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 512

    def check(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise StartupError("config.json: hidden_size must be a multiple of num_attention_heads")

    def load(self, loader: Loader) -> Model:
        loader.source.skip(*self.head_names, *(f"{self.base_name}.{name}" for name in self.head_names))
        return super().load(self.base(loader))

    def base(self, loader: Loader) -> Loader:
        """A loader for the encoder itself."""
        names = (f"{self.base_name}.embeddings.{one}_embeddings.weight" for one in ("word", "tok"))
        return loader.scope(self.base_name) if any(map(loader.has, names)) else loader

    def classifier(self, loader: Loader, labels: int) -> list[HeadLayer]:
        """The layers of its `ForSequenceClassification` class that follow pooling."""
        raise NotImplementedError

    @property
    def context(self) -> int:
        return self.max_position_embeddings

    @property
    def heads(self) -> tuple[int, int]:
        return self.num_attention_heads, self.num_attention_heads


class Encoder(Model):
    """Its `forward` stops before the last MLP, which `final_states` runs only for the tokens that are pooled."""

    def positions(self, token_ids: Ints, second_segment: int | None) -> Ints:
        """`Batch.positions` for one input. A pair's second token type begins at `second_segment`."""
        return np.arange(len(token_ids), dtype=np.int32)


def layer_norm(loader: Loader, name: str, size: int, eps: float) -> LayerNorm:
    """Checkpoints that were converted from TensorFlow keep its names for the weight and the bias."""
    return LayerNorm(loader, name, size, eps, ("gamma", "beta") if loader.has(f"{name}.gamma") else ("weight", "bias"))


# By config.json's `model_type`.
ENCODERS: dict[str, type[EncoderConfig]] = {}
EncoderClass = TypeVar("EncoderClass", bound=Callable[[Any, Loader], Encoder])


def register_encoder(model_type: str, config_class: type[EncoderConfig]) -> Callable[[EncoderClass], EncoderClass]:
    def add(model_class: EncoderClass) -> EncoderClass:
        ENCODERS[model_type], config_class.model_class = config_class, model_class
        return model_class

    return add
