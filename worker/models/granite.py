"""Granite 4: Mamba2 or attention, then a shared MLP with or without experts.

Its blocks' outputs are scaled by `residual_multiplier`. Here the residual stream is divided by that instead, once, at
the embedding. Only RMSNorms read the stream, and with their epsilon scaled to match they give the same result.
"""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from octavo.worker.layers import MLP, Attention, FusedMoE, Layer, RMSNorm, Router
from octavo.worker.layers.mamba2 import Mamba2, StepLimits
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads, Shard
from octavo.worker.models.config import Size, register
from octavo.worker.models.hybrid import AttentionBlock, HybridConfig
from octavo.worker.models.llama import LlamaForCausalLM
from octavo.worker.models.mixtral import check_expert_counts

_Factor = Annotated[float, Meta(gt=0)]
_MLP_NAMES = ("input_linear", "output_linear")


class GraniteHybridConfig(HybridConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("mlp_bias",)

    layer_types: list[Literal["mamba", "linear_attention", "attention", "full_attention"]]
    hidden_act: Literal["silu", "swish"] = "silu"
    position_embedding_type: str | None = None
    embedding_multiplier: _Factor = 1.0
    attention_multiplier: _Factor = 1.0
    residual_multiplier: _Factor = 1.0
    logits_scaling: _Factor = 1.0
    shared_intermediate_size: Size = 1024
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Size = 4
    mamba_expand: Size = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimits | None = None

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.num_local_experts)

    def listed_layers(self) -> list[str]:
        return [*self.layer_types]

    def recurrent_heads(self, shard: Shard) -> Heads:
        dim = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return shard.heads(self.mamba_n_heads, self.mamba_n_groups, dim)


def _norm(config: GraniteHybridConfig, loader: Loader, name: str, scale: float = 1.0) -> RMSNorm:
    return RMSNorm(loader, name, config.hidden_size, config.rms_norm_eps / config.residual_multiplier**2, scale=scale)


def _mixer(config: GraniteHybridConfig, loader: Loader, index: int) -> Layer:
    size, norm = config.hidden_size, _norm(config, loader, "input_layernorm")
    if config.attends(index):
        heads = loader.shard.heads(*config.heads, config.head_size)
        rope = config.rope if config.position_embedding_type == "rope" else None
        attn = Attention(heads, scale=config.attention_multiplier, rope=rope)
        return AttentionBlock(loader.scope("self_attn"), size, heads, norm, attn, bias=config.attention_bias)
    sizes = (size, config.recurrent_heads(loader.shard), config.mamba_d_state, config.mamba_d_conv)
    return Mamba2(
        *(loader.scope("mamba"), *sizes, config.rms_norm_eps, norm),
        bias=config.mamba_proj_bias,
        conv_bias=config.mamba_conv_bias,
        step_limits=config.time_step_limit,
    )


def _feed_forward(config: GraniteHybridConfig, loader: Loader) -> Layer:
    size, norm, count = config.hidden_size, _norm(config, loader, "post_attention_layernorm"), config.num_local_experts
    shape = (size, config.shared_intermediate_size, config.activation)
    shared = MLP(loader.scope("shared_mlp"), *shape, norm if count < 1 else None, names=_MLP_NAMES, fused_gate=True)
    if count < 1:
        return shared
    own = loader.scope("block_sparse_moe")
    router = Router(own, "router.layer", size, count, config.num_experts_per_tok)
    stacked = [f"{name}.weight" for name in _MLP_NAMES]
    shape = (size, config.intermediate_size, config.activation)
    return FusedMoE(own, *shape, norm, router, stacked_names=stacked, shared=shared)


@register("granitemoehybrid", GraniteHybridConfig)
class GraniteHybridForCausalLM(LlamaForCausalLM):
    def __init__(self, config: GraniteHybridConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        self.embedding_scale = config.embedding_multiplier / config.residual_multiplier

    def decoder_layer(self, config: GraniteHybridConfig, loader: Loader, index: int) -> list[Layer]:
        return [_mixer(config, loader, index), _feed_forward(config, loader)]

    def final_norm(self, config: GraniteHybridConfig, loader: Loader) -> RMSNorm:
        return _norm(config, loader, "model.norm", scale=1 / config.logits_scaling)
