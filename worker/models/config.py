"""The part of config.json that a family reads, typed, and the table of all families."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import msgspec

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError, blame_field
from octavo.worker.kernels.interface import Activation
from octavo.worker.layers.rope import ROPE_KEYS, Rope, read_rope
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.models.base import Model

Size = Annotated[int, msgspec.Meta(ge=1)]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported. These are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


class ModelConfig(msgspec.Struct, kw_only=True):
    """Fields and their defaults are those of the family's `transformers` configuration class.

    The worker does not import `transformers` to read them, since that would double its start-up time.
    """

    # `register` sets it.
    model_class: ClassVar[Callable[[Any, Loader], Model]]
    # The ending of the `transformers` class that generates text.
    architecture_suffix: ClassVar[str] = "ForCausalLM"
    overflows_float16: ClassVar[bool] = False
    # Whether a token's result on a CPU is the same to the last bit in any batch. Torch's matmuls and functions are not.
    is_batch_invariant: ClassVar[bool] = True
    # False for the `transformers` back end.
    is_native: ClassVar[bool] = True
    # Inherited fields that the family does not read. `--hf-overrides` refuses them.
    unused_fields: ClassVar[tuple[str, ...]] = ()
    # Keys that some checkpoints have in place of a field, each with that field. Such a key wins over the field's own.
    other_names: ClassVar[dict[str, str]] = {}

    vocab_size: Size

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        renamed = {field: stored[key] for key, field in cls.other_names.items() if key in stored}
        try:
            config = msgspec.convert(stored | renamed, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json: {blame_field(error)}") from None
        config.check()
        return config

    def open_checkpoint(self, name: str, paths: Iterable[Path]) -> Checkpoint:
        return Checkpoint(name, paths)

    def load(self, loader: Loader) -> Model:
        return type(self).model_class(self, loader)

    def check(self) -> None:
        """Refuses values that the fields' types allow and the family does not. It runs before any download."""

    def check_settings(self, settings: Settings) -> None:
        Shard(0, settings.tensor_parallel).heads(*self.heads)

    @property
    def keys_read(self) -> set[str]:
        return set(self.__struct_fields__).difference(self.unused_fields)

    @property
    def context(self) -> int | None:
        """The model's context length. None if its positions are relative, so that it has no limit of its own."""
        raise NotImplementedError

    @property
    def context_limit_reason(self) -> str | None:
        """Why `--max-length` cannot go past the context, if it cannot."""
        return "its positions are learned"

    @property
    def heads(self) -> tuple[int, int]:
        """Query heads and KV heads."""
        raise NotImplementedError

    @property
    def depth_and_width(self) -> tuple[int, int] | None:
        """By these, `--quantize fp8` spares some layers. None for a model with an encoder."""
        return None

    @property
    def pipeline_shape(self) -> tuple[int, int, int] | None:
        """The layers of the encoder and of the decoder, and their width. None for an encoder alone."""
        return self.depth_and_width and (0, *self.depth_and_width)

    @property
    def stage_width(self) -> int:
        """The numbers that a pipeline's stage passes on for each token."""
        assert self.pipeline_shape
        return self.pipeline_shape[2]

    def why_not_a_stage(self, layers: range) -> str | None:
        """Why these layers cannot be one stage of a pipeline, if they cannot."""
        return None

    @property
    def why_no_cuda_graphs(self) -> str | None:
        """What in the model waits for the device, if anything does."""
        return None

    @property
    def encoder_activations(self) -> int:
        """A bound on the numbers that an encoder holds for each token. 0 for a model without one."""
        return 0

    @property
    def audio_positions(self) -> int:
        """The encoder's positions in a window of sound. 0 for a model that takes none."""
        return 0


# By config.json's `model_type`.
FAMILIES: dict[str, type[ModelConfig]] = {}
ModelClass = TypeVar("ModelClass", bound=Callable[[Any, Loader], Model])


def register(model_type: str, config_class: type[ModelConfig]) -> Callable[[ModelClass], ModelClass]:
    """Makes a model class serve this `model_type`. Each family needs a config class of its own."""

    def add(model_class: ModelClass) -> ModelClass:
        assert config_class not in FAMILIES.values(), f"{model_type} needs its own subclass of {config_class.__name__}"
        FAMILIES[model_type], config_class.model_class = config_class, model_class
        return model_class

    return add


class DecoderConfig(ModelConfig, kw_only=True):
    """The fields of Llama, which most decoders with RoPE share."""

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    parsed_rope: Rope | None = None

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        config = super().read(stored)
        config.parsed_rope = config.read_rope(stored)
        return config

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        return read_rope(stored, self.max_position_embeddings, {})

    def check(self) -> None:
        _ = self.activation

    def check_layer_count(self, name: str, entries: list[Any] | str | None) -> None:
        """Refuses a setting that has an entry for each layer, if it has too few."""
        if entries is not None and len(entries) < self.num_hidden_layers:
            raise StartupError(f"config.json: {name} has {len(entries)} entries, for {self.num_hidden_layers} layers")

    def window(self, layer: int) -> int:
        """The layer's sliding window, or 0 if it has none."""
        return 0

    @property
    def activation(self) -> Activation:
        return activation_named(self.hidden_act)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        assert self.parsed_rope
        return self.parsed_rope

    @property
    def keys_read(self) -> set[str]:
        return (super().keys_read | ROPE_KEYS) - {"parsed_rope"}

    @property
    def context(self) -> int:
        return self.rope.context

    @property
    def context_limit_reason(self) -> str | None:
        return "dynamic RoPE scaling past it is not supported" if self.rope.rope_type == "dynamic" else None

    @property
    def heads(self) -> tuple[int, int]:
        return self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads

    @property
    def depth_and_width(self) -> tuple[int, int]:
        return self.num_hidden_layers, self.hidden_size


class SlidingWindowConfig(DecoderConfig, kw_only=True):
    """For a decoder in which some layers, or all, see only a window of keys."""

    sliding_window: Size | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def check(self) -> None:
        super().check()
        self.check_layer_count("layer_types", self.layer_types or None)

    def window(self, layer: int) -> int:
        return (self.sliding_window or 0) if self.slides(layer) else 0

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_default(layer)

    def slides_by_default(self, layer: int) -> bool:
        return True
