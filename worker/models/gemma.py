"""Gemma 2 and Gemma 3: norms on both sides of each branch, and a window on most layers."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Activation, Norm
from octavo.worker.layers.handles import Attention
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loading.loader import Loader
from octavo.worker.models.branches import Norms
from octavo.worker.models.family import Size, activation_named
from octavo.worker.models.layouts import AttentionLayers
from octavo.worker.models.llama import Windowed
from octavo.worker.models.stacks import Decoder

IMAGE_MODULES = ("vision_tower.", "multi_modal_projector.")
_NORM_NAMES = (("input", "post_attention"), ("pre_feedforward", "post_feedforward"))


class Gemma2(Windowed, kw_only=True):
    overflows_float16: ClassVar[bool] = True
    unused: ClassVar[tuple[str, ...]] = ("hidden_act",)

    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Size = 256
    final_logit_softcapping: float | None = 30.0
    attn_logit_softcapping: float | None = 50.0
    use_bidirectional_attention: bool | None = None

    def check(self) -> None:
        super().check()
        if self.use_bidirectional_attention:
            raise StartupError("the checkpoint has use_bidirectional_attention, so it does not generate text")

    def _decoder(self, loader: Loader, body: str, head: str) -> Decoder:
        decoder = super()._decoder(loader, body, head)
        stack = replace(decoder.stack, embedding=replace(decoder.stack.embedding, scale=self.hidden_size**0.5))
        return replace(decoder, stack=stack, softcap=self.final_logit_softcapping or 0.0)

    def _attention(self, layers: AttentionLayers, layer: int) -> Attention:
        rule, window = layers.rule(self.query_pre_attn_scalar**-0.5), self._window(layer)
        return Attention(layer, replace(rule, window=window, softcap=self.attn_logit_softcapping or 0), rope=self.rope)

    def _slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def _norms(self, loader: Loader, name: str, branch: int) -> Norms:
        return Norms(*(self._norm(loader, f"{name}.{part}_layernorm") for part in _NORM_NAMES[branch]))

    def _norm(self, loader: Loader, name: str, width: int | None = None) -> Norm:
        return loader.adjusted_norm(name, width or self.hidden_size, self.rms_norm_eps, offset=1.0)

    def _activation(self) -> Activation:
        return activation_named(self.hidden_activation)


class Gemma3(Gemma2, kw_only=True):
    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    final_logit_softcapping: float | None = None
    attn_logit_softcapping: None = None
    sliding_window_pattern: Size = 6
    rope_local_base_freq: float = 10000.0
    rope_parameters: dict[Literal["full_attention", "sliding_attention"], dict[str, Any] | None] | None = None

    def _read_rope(self, config: dict[str, Any]) -> Rope:
        table = (self.rope_parameters or {}).get("full_attention")
        return read_rope(config | {"rope_parameters": table}, self.max_position_embeddings, {"rope_theta": 1e6})

    def _attention(self, layers: AttentionLayers, layer: int) -> Attention:
        attention = replace(super()._attention(layers, layer), qk_norms=self._qk_norms(layers))
        if not self._slides(layer):
            return attention
        local = {"rope_parameters": (self.rope_parameters or {}).get("sliding_attention")}
        return replace(attention, rope=read_rope(local, self.context, {"rope_theta": self.rope_local_base_freq}))

    def _slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern > 0


class Gemma3WithVision(Gemma3, kw_only=True):
    """The text model of a checkpoint that also has an image encoder, which is not loaded."""

    generator: ClassVar[str] = "ForConditionalGeneration"

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        if not isinstance(text := config.get("text_config"), dict):
            raise StartupError("config.json: text_config must be an object")
        return super().read(text | {key: value for key, value in config.items() if value is not None})

    def load(self, loader: Loader) -> Decoder:
        loader.source.skip(*IMAGE_MODULES)
        if loader.source.has("model.language_model.norm.weight"):
            return self._decoder(loader, "model.language_model", "lm_head")
        return self._decoder(loader, "language_model.model", "language_model.lm_head")
