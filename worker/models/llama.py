"""Llama 2 and 3, SmolLM2 and Mistral. The other families with RoPE override the parts in which they differ."""

from dataclasses import replace
from typing import Any, Literal, Self

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Activation, Norm
from octavo.worker.layers.handles import Attention, Linear
from octavo.worker.layers.rope import ROPE_KEYS, Rope, read_rope
from octavo.worker.loading.loader import Loader
from octavo.worker.models.branches import Branch, Norms, SelfAttention
from octavo.worker.models.family import Family, Size, activation_named
from octavo.worker.models.layouts import AttentionLayers, MlpLayers
from octavo.worker.models.stacks import Decoder, Stack


class Llama(Family, kw_only=True):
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
    def read(cls, config: dict[str, Any]) -> Self:
        family = super().read(config)
        family.parsed_rope = family._read_rope(config)
        return family

    def check(self) -> None:
        self._activation()

    @property
    def keys_read(self) -> set[str]:
        return (super().keys_read | ROPE_KEYS) - {"parsed_rope"}

    @property
    def rope(self) -> Rope:
        assert self.parsed_rope
        return self.parsed_rope

    @property
    def context(self) -> int:
        return self.rope.context

    @property
    def why_bounded(self) -> str | None:
        return "dynamic RoPE scaling past it is not supported" if self.rope.rope_type == "dynamic" else None

    @property
    def heads(self) -> tuple[int, int]:
        return self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_hidden_layers, self.hidden_size

    def load(self, loader: Loader) -> Decoder:
        return self._decoder(loader, "model", "lm_head")

    def _decoder(self, loader: Loader, body: str, head: str) -> Decoder:
        shape, tied = (self.vocab_size, self.hidden_size), self.tie_word_embeddings
        embedding, logits = loader.vocabulary([f"{body}.embed_tokens"], head, *shape, tied=tied)
        branches = [
            load(loader, f"{body}.layers.{layer}", layer)
            for layer in range(self.num_hidden_layers)
            for load in (self._self_attention, self._feed_forward)
        ]
        return Decoder(Stack(embedding, branches), self._norm(loader, f"{body}.norm"), logits)

    def _self_attention(self, loader: Loader, name: str, layer: int) -> Branch:
        layers = self._attention_layers(loader, f"{name}.self_attn")
        return SelfAttention(self._norms(loader, name, 0), *self._projections(layers), self._attention(layers, layer))

    def _feed_forward(self, loader: Loader, name: str, layer: int) -> Branch:
        layers = self._mlp_layers(loader, name)
        return layers.separate(self._norms(loader, name, 1), ["gate_proj", "up_proj"], "down_proj")

    def _attention_layers(self, loader: Loader, name: str) -> AttentionLayers:
        dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return AttentionLayers(loader, name, self.hidden_size, *self.heads, dim, self.attention_bias)

    def _mlp_layers(self, loader: Loader, name: str) -> MlpLayers:
        shape = (self.hidden_size, self.intermediate_size)
        return MlpLayers(loader, f"{name}.mlp", *shape, self._activation(), self.mlp_bias)

    def _projections(self, layers: AttentionLayers) -> tuple[Linear, Linear]:
        return layers.separate("q_proj", "k_proj", "v_proj"), layers.out("o_proj")

    def _attention(self, layers: AttentionLayers, layer: int) -> Attention:
        return Attention(layer, replace(layers.rule(), window=self._window(layer)), rope=self.rope)

    def _norms(self, loader: Loader, name: str, branch: int) -> Norms:
        return Norms(self._norm(loader, f"{name}.{('input', 'post_attention')[branch]}_layernorm"))

    def _norm(self, loader: Loader, name: str, width: int | None = None) -> Norm:
        return loader.norm(name, width or self.hidden_size, self.rms_norm_eps)

    def _qk_norms(self, layers: AttentionLayers) -> tuple[Norm, Norm]:
        query, key = (self._norm(layers.loader, f"{layers.prefix}.{part}_norm", layers.head_dim) for part in "qk")
        return query, key

    def _activation(self) -> Activation:
        return activation_named(self.hidden_act)

    def _read_rope(self, config: dict[str, Any]) -> Rope:
        return read_rope(config, self.max_position_embeddings, {})

    def _window(self, layer: int) -> int:
        return 0


class Windowed(Llama, kw_only=True):
    """Some layers, or all, see only a window of keys."""

    sliding_window: Size | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def check(self) -> None:
        super().check()
        if self.layer_types and (count := len(self.layer_types)) < self.num_hidden_layers:
            raise StartupError(f"config.json: layer_types has {count} entries, for {self.num_hidden_layers} layers")

    def _window(self, layer: int) -> int:
        return (self.sliding_window or 0) if self._slides(layer) else 0

    def _slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self._slides_by_default(layer)

    def _slides_by_default(self, layer: int) -> bool:
        return True


class Mistral(Windowed, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
