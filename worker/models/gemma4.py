"""Gemma 4: wider heads in the layers without a window, and by size, experts, per-layer embeddings and shared KV."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Activation, Norm
from octavo.worker.layers import (
    MLP,
    Attention,
    Batch,
    ColumnParallelLinear,
    FusedMoE,
    Gate,
    Layer,
    QKVParallelLinear,
    RMSNorm,
    Router,
    RowParallelLinear,
    SharedKVAttention,
    VocabParallelEmbedding,
    load_vocabulary,
)
from octavo.worker.layers.norm import NormLayer
from octavo.worker.layers.rope import LOOSE_KEYS, Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.models.base import CausalLM
from octavo.worker.models.config import Size, SlidingWindowConfig, activation_named, register
from octavo.worker.models.mixtral import check_expert_counts

Count = Annotated[int, msgspec.Meta(ge=0)]
_PER_LAYER_MODULES = ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")
_DEFAULT_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _LayerSizes(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(SlidingWindowConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("hidden_act", "mlp_bias")

    vocab_size: Size = 262144
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 30
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    sliding_window: Size | None = 512
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: Literal["all", "vision"] | None = None
    rope_parameters: dict[Literal["full_attention", "sliding_attention"], dict[str, Any]] | None = None
    # Published checkpoints have the first two, and `transformers` now saves the third in their place.
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,9}$")], _LayerSizes] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Count = 262144
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        self.layer_rope("sliding_attention")
        return self.layer_rope("full_attention")

    def layer_rope(self, layer_type: str) -> Rope:
        stored = {"rope_parameters": _DEFAULT_ROPES | (self.rope_parameters or {})}
        return read_rope(stored, self.max_position_embeddings, {}, layer_type)

    def check(self) -> None:
        super().check()
        if self.use_bidirectional_attention == "all":
            raise StartupError("the checkpoint has use_bidirectional_attention, so it does not generate text")
        if self.enable_moe_block:
            if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
                raise StartupError("config.json: experts need num_experts, top_k_experts and moe_intermediate_size")
            check_expert_counts(self.top_k_experts, self.num_experts)
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise StartupError("config.json: vocab_size_per_layer_input is less than vocab_size")
        for layer in range(self.num_hidden_layers):
            if self.layer_heads(self.kv_source(layer)) != self.layer_heads(layer):
                raise StartupError(f"config.json: layer {layer} shares the KV of a layer with other heads")

    def check_settings(self, settings: Settings) -> None:
        for layer in range(self.num_hidden_layers):
            Shard(0, settings.tensor_parallel).heads(*self.layer_heads(layer))

    @property
    def keys_read(self) -> set[str]:
        replaced = {"global_head_dim", "num_global_key_value_heads"} if self.per_layer_config is not None else set()
        return super().keys_read - LOOSE_KEYS - {"rope_scaling"} - replaced

    @property
    def activation(self) -> Activation:
        return activation_named(self.hidden_activation)

    @property
    def stage_width(self) -> int:
        """The per-layer embeddings travel beside the hidden states."""
        return self.hidden_size + self.num_hidden_layers * self.hidden_size_per_layer_input

    def why_not_a_stage(self, layers: range) -> str | None:
        has_sources = all(self.kv_source(layer) in layers for layer in layers)
        return None if has_sources else "a layer must be with the one whose KV it shares"

    def slides(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 > 0

    def layer_heads(self, layer: int) -> tuple[int, int, int]:
        """Query heads, KV heads and their size."""
        (heads, kv_heads), own = self.heads, _LayerSizes()
        if self.per_layer_config is not None:
            own = next((sizes for key, sizes in self.per_layer_config.items() if int(key) == layer), own)
        elif not self.slides(layer):
            own = _LayerSizes(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        return heads, own.num_key_value_heads or kv_heads, own.head_dim or self.head_size

    def kv_source(self, layer: int) -> int:
        """The layer whose KV it reads: itself, or else the last layer of its type that has any."""
        if layer < (first_shared := self.num_hidden_layers - self.num_kv_shared_layers):
            return layer
        if not (alike := [one for one in range(first_shared) if self.slides(one) == self.slides(layer)]):
            raise StartupError(f"config.json: num_kv_shared_layers leaves no layer whose KV layer {layer} could share")
        return alike[-1]


class Gemma4UnifiedConfig(Gemma4Config, kw_only=True):
    """It has neither experts nor per-layer embeddings."""

    unused_fields: ClassVar[tuple[str, ...]] = (
        *Gemma4Config.unused_fields,
        *("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
    )

    max_position_embeddings: Size = 262144
    sliding_window: Size | None = 1024
    use_bidirectional_attention: Literal["all", "vision"] | None = "vision"

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Gemma4UnifiedConfig":
        stored = {key: value for key, value in stored.items() if key not in cls.unused_fields}
        return super().read(stored | {"hidden_size_per_layer_input": 0})


def _norm(config: Gemma4Config, loader: Loader, name: str, size: int | None = None) -> RMSNorm:
    return RMSNorm(loader, name, size or config.hidden_size, config.rms_norm_eps)


class Gemma4Attention(Layer):
    """With a `source`, it has only queries of its own."""

    def __init__(self, config: Gemma4Config, loader: Loader, index: int, source: Attention | None) -> None:
        size, bias, own = config.hidden_size, config.attention_bias, loader.scope("self_attn")
        heads, slides = loader.shard.heads(*config.layer_heads(index)), config.slides(index)
        self.input_layernorm = _norm(config, loader, "input_layernorm")
        q_norm = _norm(config, own, "q_norm", heads.dim)
        self.qkv_proj: Layer
        if source:
            self.qkv_proj = ColumnParallelLinear(own, "q_proj", size, heads.size, heads.share, bias=bias)
            self.attn: Attention = SharedKVAttention(source, q_norm)
            loader.source.skip(*(own.prefix + name for name in ("k_proj", "v_proj", "k_norm", "v_norm")))
        else:
            # Values that are the keys' projection are still normed otherwise and not rotated, so both are cached.
            values = "k_proj" if config.attention_k_eq_v and not slides else "v_proj"
            self.qkv_proj = QKVParallelLinear(own, ["q_proj", "k_proj", values], size, heads, bias=bias)
            self.attn = Attention(
                heads,
                scale=1.0,
                rope=config.layer_rope("sliding_attention") if slides else config.rope,
                qk_norms=(q_norm, _norm(config, own, "k_norm", heads.dim)),
                norms_values=True,
                window=config.window(index),
            )
        self.o_proj = RowParallelLinear(own, "o_proj", heads.size, size, heads.share, bias=bias)
        self.post_attention_layernorm = _norm(config, loader, "post_attention_layernorm")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        attended = self.attn(self.qkv_proj(x, batch, norm=self.input_layernorm), batch)
        return self.post_attention_layernorm.add_to(x, self.o_proj(attended, batch), batch)


class Gemma4Experts(Layer):
    """They run beside the dense MLP, and each of the two outputs has its own norm."""

    def __init__(self, config: Gemma4Config, loader: Loader) -> None:
        size, inner_size = config.hidden_size, config.moe_intermediate_size
        assert config.num_experts and config.top_k_experts and inner_size
        gain = loader.tensor("router.scale", size, dtype=torch.float32).mul_(size**-0.5)
        router = Router(
            loader.scope("router"),
            "proj",
            size,
            config.num_experts,
            config.top_k_experts,
            expert_scales="per_expert_scale",
            norm=NormLayer(Norm(gain, None, config.rms_norm_eps)),
        )
        norm = _norm(config, loader, "pre_feedforward_layernorm_2")
        self.experts = FusedMoE(loader, size, inner_size, config.activation, norm, router)
        self.dense_norm, self.experts_norm = (_norm(config, loader, f"post_feedforward_layernorm_{n}") for n in "12")

    def forward(self, x: Tensor, dense: Tensor, batch: Batch) -> Tensor:
        return self.experts_norm.add_to(self.dense_norm(dense, batch), self.experts.output(x, batch), batch)


class PerLayerEmbedding(Layer):
    """Gives every layer its own small input for each token, side by side: a lookup plus a projection."""

    def __init__(self, config: Gemma4Config, loader: Loader) -> None:
        size, own_size = config.hidden_size, config.hidden_size_per_layer_input
        width = config.num_hidden_layers * own_size
        self.table = VocabParallelEmbedding(loader, "embed_tokens_per_layer", config.vocab_size_per_layer_input, width)
        self.projection = ColumnParallelLinear(loader, "per_layer_model_projection", size, width)
        # (lookup * sqrt(own_size) + norm(projected / sqrt(size))) / sqrt(2), with its factors moved into the norm.
        self.norm = RMSNorm(
            loader, "per_layer_projection_norm", own_size, config.rms_norm_eps * size, scale=own_size**-0.5
        )
        self.scale = torch.full([1], (own_size / 2) ** 0.5, device=loader.device)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.norm.add_to(self.table(batch), self.projection(x, batch), batch, self.scale)


class PerLayerInput(Layer):
    """Gates the layer's part of the per-layer embeddings. It is small, so every rank computes all of it."""

    def __init__(self, config: Gemma4Config, loader: Loader, index: int) -> None:
        size, own_size = config.hidden_size, config.hidden_size_per_layer_input
        self.columns = slice(index * own_size, (index + 1) * own_size)
        self.gate_proj = ColumnParallelLinear(loader, "per_layer_input_gate", size, own_size)
        self.gate = Gate(config.activation)
        self.projection = ColumnParallelLinear(loader, "per_layer_projection", own_size, size)
        self.norm = _norm(config, loader, "post_per_layer_input_norm")

    def forward(self, x: Tensor, embeddings: Tensor, batch: Batch, scale: Tensor) -> Tensor:
        gated = self.gate(embeddings[:, self.columns], self.gate_proj(x, batch), batch)
        return self.norm.add_to(x, self.projection(gated, batch), batch, scale)


class Gemma4DecoderLayer(Layer):
    def __init__(self, config: Gemma4Config, loader: Loader, index: int, source: Attention | None) -> None:
        inner_size = config.intermediate_size * (2 if source and config.use_double_wide_mlp else 1)
        self.self_attn = Gemma4Attention(config, loader, index, source)
        norm = _norm(config, loader, "pre_feedforward_layernorm")
        self.mlp = MLP(loader.scope("mlp"), config.hidden_size, inner_size, config.activation, norm)
        self.experts = Gemma4Experts(config, loader) if config.enable_moe_block else None
        self.post_feedforward_layernorm = _norm(config, loader, "post_feedforward_layernorm")
        self.per_layer_input = PerLayerInput(config, loader, index) if config.hidden_size_per_layer_input else None
        self.layer_scalar = loader.tensor("layer_scalar", 1, dtype=torch.float32)

    def forward(self, x: Tensor, embeddings: Tensor | None, batch: Batch) -> Tensor:
        x = self.self_attn(x, batch)
        output = self.mlp.output(x, batch)
        if self.experts:
            output = self.experts(x, output, batch)
        if not self.per_layer_input:
            return self.post_feedforward_layernorm.add_to(x, output, batch, self.layer_scalar)
        x = self.post_feedforward_layernorm.add_to(x, output, batch)
        return self.per_layer_input(x, embeddings, batch, self.layer_scalar)


@register("gemma4_text", Gemma4Config)
@register("gemma4_unified_text", Gemma4UnifiedConfig)
class Gemma4ForCausalLM(CausalLM):
    def __init__(self, config: Gemma4Config, loader: Loader) -> None:
        sizes, tied, body = (config.vocab_size, config.hidden_size), config.tie_word_embeddings, loader.scope("model")
        embed_tokens, lm_head = load_vocabulary(loader, ["model.embed_tokens"], "lm_head", *sizes, tied=tied)
        embeds_each = config.hidden_size_per_layer_input and body.owns_first(*_PER_LAYER_MODULES)
        self.per_layer_embedding, self._size = PerLayerEmbedding(config, body) if embeds_each else None, sizes[1]
        layers: dict[int, Gemma4DecoderLayer] = {}
        for index, own in body.layers("layers", config.num_hidden_layers):
            source = layers[shared].self_attn.attn if (shared := config.kv_source(index)) < index else None
            layers[index] = Gemma4DecoderLayer(config, own, index, source)
        super().__init__(embed_tokens, [*layers.values()], _norm(config, body, "norm"), lm_head)
        self.embedding_scale, self.softcap = config.hidden_size**0.5, config.final_logit_softcapping

    def forward(self, batch: Batch) -> Tensor:
        x = self.first_states(batch)
        embeddings = self.per_layer_embedding(x, batch) if self.per_layer_embedding else None
        if x.shape[1] > self._size:
            x, embeddings = x[:, : self._size].contiguous(), x[:, self._size :].contiguous()
        for layer in self.layers:
            x = layer(x, embeddings, batch)
        return x if self.is_last_stage or embeddings is None else torch.cat([x, embeddings], dim=1)
