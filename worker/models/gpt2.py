"""GPT-2, and GPTBigCode (StarCoder), which is GPT-2 with one KV head."""

from dataclasses import replace
from typing import ClassVar

from octavo.worker.kernels.interface import Norm
from octavo.worker.layers.handles import Attention, Linear
from octavo.worker.loading.loader import Loader
from octavo.worker.models.branches import Branch, Norms, SelfAttention
from octavo.worker.models.family import Family, Size, activation_named
from octavo.worker.models.layouts import AttentionLayers, MlpLayers
from octavo.worker.models.stacks import Decoder, Stack


class Gpt2(Family, kw_only=True):
    transposed: ClassVar[bool] = True

    n_embd: Size
    n_layer: Size
    n_head: Size
    n_inner: Size | None = None
    n_positions: Size = 1024
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def check(self) -> None:
        activation_named(self.activation_function)

    @property
    def context(self) -> int:
        return self.n_positions

    @property
    def heads(self) -> tuple[int, int]:
        return self.n_head, self.n_head

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_layer, self.n_embd

    def load(self, loader: Loader) -> Decoder:
        tied = self.tie_word_embeddings
        tokens, head = loader.vocabulary(["transformer.wte"], "lm_head", self.vocab_size, self.n_embd, tied=tied)
        embedding = replace(tokens, positions=loader.positions("transformer.wpe", self.n_positions, self.n_embd))
        branches = [branch for layer in range(self.n_layer) for branch in self._block(loader, layer)]
        return Decoder(Stack(embedding, branches), self._norm(loader, "transformer.ln_f"), head)

    def _block(self, loader: Loader, layer: int) -> list[Branch]:
        name, width, dim = f"transformer.h.{layer}", self.n_embd, self.n_embd // self.n_head
        layers = AttentionLayers(loader, f"{name}.attn", width, *self.heads, dim, True, self.transposed)
        scale = dim**-0.5 if self.scale_attn_weights else 1.0
        attention = Attention(layer, layers.rule(scale / (layer + 1 if self.scale_attn_by_inverse_layer_idx else 1)))
        activation = activation_named(self.activation_function)
        mlp = MlpLayers(loader, f"{name}.mlp", width, self.n_inner or 4 * width, activation, True, self.transposed)
        first, second = (Norms(self._norm(loader, f"{name}.ln_{place}")) for place in (1, 2))
        return [
            SelfAttention(first, self._qkv(layers), layers.out("c_proj"), attention),
            mlp.separate(second, ["c_fc"], "c_proj"),
        ]

    def _norm(self, loader: Loader, name: str) -> Norm:
        return loader.norm(name, self.n_embd, self.layer_norm_epsilon, has_bias=True)

    def _qkv(self, layers: AttentionLayers) -> Linear:
        return layers.fused("c_attn")


class GptBigCode(Gpt2, kw_only=True):
    transposed: ClassVar[bool] = False

    activation_function: str = "gelu_pytorch_tanh"
    multi_query: bool = True

    @property
    def heads(self) -> tuple[int, int]:
        return self.n_head, 1 if self.multi_query else self.n_head

    def _qkv(self, layers: AttentionLayers) -> Linear:
        return layers.fused("c_attn") if self.multi_query else layers.interleaved("c_attn")
