"""GPT-NeoX and Pythia: part of each head turns, and attention and the MLP usually run side by side."""

from dataclasses import replace
from typing import Any, ClassVar

from octavo.worker.kernels.interface import Norm
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loading.loader import Loader
from octavo.worker.models.branches import Branch, SelfAttention
from octavo.worker.models.llama import Llama
from octavo.worker.models.stacks import Decoder, Stack


class GptNeox(Llama, kw_only=True):
    unused: ClassVar[tuple[str, ...]] = ("num_key_value_heads", "rms_norm_eps")

    hidden_act: str = "gelu"
    attention_bias: bool = True
    mlp_bias: bool = True
    layer_norm_eps: float = 1e-5
    use_parallel_residual: bool = True
    rotary_emb_base: float = 10000.0
    rotary_pct: float = 0.25

    @property
    def heads(self) -> tuple[int, int]:
        return self.num_attention_heads, self.num_attention_heads

    def load(self, loader: Loader) -> Decoder:
        shape, tied = (self.vocab_size, self.hidden_size), self.tie_word_embeddings
        head = "lm_head" if loader.source.has("lm_head.weight") else "embed_out"
        embedding, logits = loader.vocabulary(["gpt_neox.embed_in"], head, *shape, tied=tied)
        branches = [branch for layer in range(self.num_hidden_layers) for branch in self._block(loader, layer)]
        return Decoder(Stack(embedding, branches), self._norm(loader, "gpt_neox.final_layer_norm"), logits)

    def _block(self, loader: Loader, layer: int) -> list[Branch]:
        name = f"gpt_neox.layers.{layer}"
        layers = self._attention_layers(loader, f"{name}.attention")
        qkv, out = layers.interleaved("query_key_value"), layers.out("dense")
        attention = SelfAttention(self._norms(loader, name, 0), qkv, out, self._attention(layers, layer))
        mlp = self._mlp_layers(loader, name).separate(self._norms(loader, name, 1), ["dense_h_to_4h"], "dense_4h_to_h")
        return [replace(attention, beside=mlp)] if self.use_parallel_residual else [attention, mlp]

    def _norm(self, loader: Loader, name: str, width: int | None = None) -> Norm:
        return loader.norm(name, self.hidden_size, self.layer_norm_eps, has_bias=True)

    def _read_rope(self, config: dict[str, Any]) -> Rope:
        defaults = {"rope_theta": self.rotary_emb_base, "partial_rotary_factor": self.rotary_pct}
        return read_rope(config, self.max_position_embeddings, defaults)
