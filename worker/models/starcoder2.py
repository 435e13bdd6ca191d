"""StarCoder2: LayerNorm, biases, and an MLP without a gate."""

from dataclasses import replace
from typing import ClassVar

from octavo.worker.kernels.interface import Norm
from octavo.worker.loading.loader import Loader
from octavo.worker.models.branches import Branch
from octavo.worker.models.family import Size
from octavo.worker.models.layouts import AttentionLayers
from octavo.worker.models.llama import Mistral


class Starcoder2(Mistral, kw_only=True):
    unused: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias", "rms_norm_eps")

    num_key_value_heads: Size | None = 2
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 4096
    norm_epsilon: float = 1e-5
    sliding_window: Size | None = None
    tie_word_embeddings: bool = True
    use_bias: bool = True

    def _attention_layers(self, loader: Loader, name: str) -> AttentionLayers:
        return replace(super()._attention_layers(loader, name), has_bias=self.use_bias)

    def _feed_forward(self, loader: Loader, name: str, layer: int) -> Branch:
        layers = replace(self._mlp_layers(loader, name), has_bias=self.use_bias)
        return layers.separate(self._norms(loader, name, 1), ["c_fc"], "c_proj")

    def _norm(self, loader: Loader, name: str, width: int | None = None) -> Norm:
        return loader.norm(name, self.hidden_size, self.norm_epsilon, has_bias=True)
