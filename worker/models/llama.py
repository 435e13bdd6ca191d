"""Llama 2 and 3, SmolLM2, Qwen2 and Qwen3."""

from typing import Any, Literal, Self

from octavo.worker.kernels.interface import AttentionRule, Norm
from octavo.worker.layers.handles import Attention
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.layers.sharding import scaled
from octavo.worker.loading.loader import Loader, Stored
from octavo.worker.models.decoder import Block, Decoder
from octavo.worker.models.family import Family, Size, activation_named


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
        family.parsed_rope = read_rope(config, family.max_position_embeddings)
        activation_named(family.hidden_act)
        return family

    @property
    def rope(self) -> Rope:
        assert self.parsed_rope
        return self.parsed_rope

    @property
    def context(self) -> int:
        return self.rope.context

    @property
    def heads(self) -> tuple[int, int]:
        return self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads

    def load(self, loader: Loader) -> Decoder:
        embedding, head = loader.vocabulary(
            "model.embed_tokens", "lm_head", self.vocab_size, self.hidden_size, tied=self.tie_word_embeddings
        )
        blocks = [self._block(loader, layer) for layer in range(self.num_hidden_layers)]
        final_norm = loader.norm("model.norm", self.hidden_size, self.rms_norm_eps)
        return Decoder(embedding, blocks, final_norm, head, activation_named(self.hidden_act), gated=True)

    def _block(self, loader: Loader, layer: int) -> Block:
        name, width, inner = f"model.layers.{layer}", self.hidden_size, self.intermediate_size
        (heads, kv_heads), dim = self.heads, self.head_dim or width // self.num_attention_heads
        own, features = loader.shard.heads(heads, kv_heads), loader.shard.features(inner)
        qkv_bias, out_bias = self._attention_biases()
        qkv = [
            (Stored(f"{name}.self_attn.{part}_proj", width, count * dim, qkv_bias), scaled(span, dim))
            for part, count, span in (("q", heads, own.queries), ("k", kv_heads, own.kv), ("v", kv_heads, own.kv))
        ]
        up = [(Stored(f"{name}.mlp.{part}_proj", width, inner, self.mlp_bias), features) for part in ("gate", "up")]
        out = Stored(f"{name}.self_attn.o_proj", heads * dim, width, out_bias)
        rule = AttentionRule(len(own.queries), len(own.kv), dim, dim**-0.5, window=self._window(layer))
        return Block(
            attention_norm=loader.norm(f"{name}.input_layernorm", width, self.rms_norm_eps),
            qkv=loader.split_outputs(qkv),
            attention=Attention(layer, rule, self._qk_norms(loader, f"{name}.self_attn", dim)),
            out=loader.split_inputs(out, scaled(own.queries, dim)),
            mlp_norm=loader.norm(f"{name}.post_attention_layernorm", width, self.rms_norm_eps),
            up=loader.split_outputs(up),
            down=loader.split_inputs(Stored(f"{name}.mlp.down_proj", inner, width, self.mlp_bias), features),
        )

    def _attention_biases(self) -> tuple[bool, bool]:
        """Whether the query, key and value layers have biases, and whether the output layer has."""
        return self.attention_bias, self.attention_bias

    def _window(self, layer: int) -> int:
        return 0

    def _qk_norms(self, loader: Loader, name: str, dim: int) -> tuple[Norm, Norm] | None:
        return None


class _Qwen(Llama, kw_only=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def _window(self, layer: int) -> int:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return (self.sliding_window or 0) if self.use_sliding_window and slides else 0


class Qwen2(_Qwen, kw_only=True):
    def _attention_biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen3(_Qwen, kw_only=True):
    head_dim: Size | None = 128

    def _qk_norms(self, loader: Loader, name: str, dim: int) -> tuple[Norm, Norm]:
        eps = self.rms_norm_eps
        return loader.norm(f"{name}.q_norm", dim, eps), loader.norm(f"{name}.k_norm", dim, eps)
