"""LFM2 and LFM2.5, dense and with experts: a gated short convolution in most layers, and attention in the rest."""

from typing import Any, ClassVar, Literal

from torch import Tensor

from octavo.worker.layers import (
    MLP,
    Attention,
    Batch,
    CausalConv,
    ColumnParallelLinear,
    FusedMoE,
    Gate,
    Layer,
    RMSNorm,
    Router,
    RowParallelLinear,
)
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads, Shard, scaled
from octavo.worker.models.config import Size, register
from octavo.worker.models.hybrid import AttentionBlock, HybridConfig
from octavo.worker.models.llama import LlamaForCausalLM
from octavo.worker.models.mixtral import check_expert_counts

_MLP_NAMES = ("w1", "w3", "w2")


class _Lfm2Config(HybridConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias")
    other_names: ClassVar[dict[str, str]] = {
        "tie_embedding": "tie_word_embeddings",
        "block_ff_dim": "intermediate_size",
    }

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 128000
    tie_word_embeddings: bool = True
    norm_eps: float = 1e-5
    conv_bias: bool = False
    conv_L_cache: Size = 3
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        return read_rope(stored, self.max_position_embeddings, {"rope_theta": 1e6})

    def listed_layers(self) -> list[str]:
        layers = range(self.num_hidden_layers)
        attending = layers if self.full_attn_idxs is None else self.full_attn_idxs
        return [*(self.layer_types or ("full_attention" if layer in attending else "conv" for layer in layers))]

    def recurrent_heads(self, shard: Shard) -> Heads:
        return shard.heads(self.hidden_size, self.hidden_size)


class Lfm2Config(_Lfm2Config, kw_only=True):
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Size = 256

    @property
    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size, multiplier = 2 * self.intermediate_size // 3, self.block_ffn_dim_multiplier
        return size if multiplier is None else int(multiplier * size) + -int(multiplier * size) % self.block_multiple_of


class Lfm2MoeConfig(_Lfm2Config, kw_only=True):
    num_dense_layers: int = 2
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool = True

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.num_experts)


class ShortConv(Layer):
    """x + out_proj(C * conv(B * v)), where `in_proj` gives B, C and v."""

    def __init__(self, config: _Lfm2Config, loader: Loader, norm: RMSNorm) -> None:
        size, bias, share = config.hidden_size, config.conv_bias, loader.shard.features(config.hidden_size)
        thirds = (scaled(share, 1, part * size) for part in range(3))
        self.norm, self.gate = norm, Gate()
        self.in_proj = ColumnParallelLinear(loader, "in_proj", size, 3 * size, *thirds, bias=bias)
        self.conv = CausalConv(loader, "conv", size, config.conv_L_cache, share, bias=bias)
        self.out_proj = RowParallelLinear(loader, "out_proj", size, size, share, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        input_gate, output_gate, values = self.in_proj(x, batch, norm=self.norm).chunk(3, dim=1)
        mixed = self.conv(self.gate(values, input_gate, batch), batch=batch)
        return self.out_proj(self.gate(mixed, output_gate, batch), batch, residual=x)


def _attention(config: _Lfm2Config, loader: Loader, norm: RMSNorm) -> Layer:
    heads = loader.shard.heads(*config.heads, config.head_size)
    q_norm, k_norm = (RMSNorm(loader, f"{name}_layernorm", heads.dim, config.norm_eps) for name in "qk")
    attn = Attention(heads, rope=config.rope, qk_norms=(q_norm, k_norm))
    return AttentionBlock(loader, config.hidden_size, heads, norm, attn, output_name="out_proj")


@register("lfm2", Lfm2Config)
class Lfm2ForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: _Lfm2Config, loader: Loader, index: int) -> list[Layer]:
        first, second = (
            RMSNorm(loader, name, config.hidden_size, config.norm_eps) for name in ("operator_norm", "ffn_norm")
        )
        if config.attends(index):
            mixer = _attention(config, loader.scope("self_attn"), first)
        else:
            mixer = ShortConv(config, loader.scope("conv"), first)
        return [mixer, self.feed_forward(config, loader.scope("feed_forward"), second, index)]

    def feed_forward(self, config: Any, loader: Loader, norm: RMSNorm, index: int) -> Layer:
        return MLP(loader, config.hidden_size, config.mlp_size, "silu", norm, names=_MLP_NAMES)

    def final_norm(self, config: _Lfm2Config, loader: Loader) -> RMSNorm:
        return RMSNorm(loader, "model.embedding_norm", config.hidden_size, config.norm_eps)


@register("lfm2_moe", Lfm2MoeConfig)
class Lfm2MoeForCausalLM(Lfm2ForCausalLM):
    def feed_forward(self, config: Lfm2MoeConfig, loader: Loader, norm: RMSNorm, index: int) -> Layer:
        if index < config.num_dense_layers:
            return MLP(loader, config.hidden_size, config.intermediate_size, "silu", norm, names=_MLP_NAMES)
        router = Router(
            *(loader, "gate", config.hidden_size, config.num_experts, config.num_experts_per_tok),
            scoring="sigmoid",
            renormalize=config.norm_topk_prob,
            eps=1e-6,
            scale=config.routed_scaling_factor,
            correction_bias="expert_bias" if config.use_expert_bias else None,
        )
        return FusedMoE(
            loader, config.hidden_size, config.moe_intermediate_size, "silu", norm, router, names=_MLP_NAMES
        )
