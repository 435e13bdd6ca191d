"""Qwen2 and Qwen3."""

from dataclasses import replace

from octavo.worker.layers.handles import Attention, Linear
from octavo.worker.models.family import Size
from octavo.worker.models.layouts import AttentionLayers
from octavo.worker.models.llama import LayerTypes, Llama, check_layer_types


class _Qwen(Llama, kw_only=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: LayerTypes = None

    def check(self) -> None:
        super().check()
        check_layer_types(self.layer_types, self.num_hidden_layers)

    def _window(self, layer: int) -> int:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return (self.sliding_window or 0) if self.use_sliding_window and slides else 0


class Qwen2(_Qwen, kw_only=True):
    def _projections(self, layers: AttentionLayers) -> tuple[Linear, Linear]:
        biased, plain = (replace(layers, has_bias=has_bias) for has_bias in (True, False))
        return biased.separate("q_proj", "k_proj", "v_proj"), plain.out("o_proj")


class Qwen3(_Qwen, kw_only=True):
    head_dim: Size | None = 128

    def _attention(self, layers: AttentionLayers, layer: int) -> Attention:
        return replace(super()._attention(layers, layer), qk_norms=self._qk_norms(layers))
