"""Qwen2 and Qwen3."""

from dataclasses import replace
from typing import ClassVar

from octavo.worker.layers.handles import Attention, Linear
from octavo.worker.models.family import Size
from octavo.worker.models.layouts import AttentionLayers
from octavo.worker.models.llama import Windowed


class _Qwen(Windowed, kw_only=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def _slides(self, layer: int) -> bool:
        return self.use_sliding_window and super()._slides(layer)

    def _slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen2(_Qwen, kw_only=True):
    unused: ClassVar[tuple[str, ...]] = ("attention_bias",)

    def _projections(self, layers: AttentionLayers) -> tuple[Linear, Linear]:
        biased, plain = (replace(layers, has_bias=has_bias) for has_bias in (True, False))
        return biased.separate("q_proj", "k_proj", "v_proj"), plain.out("o_proj")


class Qwen3(_Qwen, kw_only=True):
    head_dim: Size | None = 128

    def _attention(self, layers: AttentionLayers, layer: int) -> Attention:
        return replace(super()._attention(layers, layer), qk_norms=self._qk_norms(layers))
