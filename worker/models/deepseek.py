"""DeepSeek V2, V3 and R1, and the families built like them: Kimi K2, GLM-4.7-Flash and Mistral 4.

Each has multi-head latent attention (MLA), and after its first few layers, routed experts beside shared ones.
"""

import math
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import LatentShape
from octavo.worker.layers import (
    MLP,
    Batch,
    ColumnParallelLinear,
    FusedMoE,
    LatentAttention,
    Layer,
    Linear,
    RMSNorm,
    Router,
    RowParallelLinear,
)
from octavo.worker.layers.linear import merge
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import scaled
from octavo.worker.loader.stored import StoredLinear
from octavo.worker.models.config import DecoderConfig, Size, register
from octavo.worker.models.llama import LlamaForCausalLM, llama_mlp, mlp_norm
from octavo.worker.models.mixtral import check_expert_counts

Count = Annotated[int, msgspec.Meta(ge=0)]
# `transformers` gives the norms of the two latents this epsilon, whatever `rms_norm_eps` says.
_LATENT_EPS = 1e-6


class SharedExpertsConfig(DecoderConfig, kw_only=True):
    """Routed experts beside shared ones, with DeepSeek V3's defaults."""

    first_k_dense_replace: Count = 3
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    n_group: Size | None = 8
    topk_group: Size | None = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    num_nextn_predict_layers: Count = 1

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.n_routed_experts, *self.expert_groups)

    @property
    def expert_groups(self) -> tuple[int, int]:
        """How many groups there are, and from how many a token's experts may come."""
        return self.n_group or 1, self.topk_group or 1

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace

    def router_options(self) -> dict[str, Any]:
        return {"scoring": "sigmoid", "correction_bias": "gate.e_score_correction_bias", "float32": True}


class LatentConfig(SharedExpertsConfig, kw_only=True):
    """The defaults are DeepSeek V3's. A field of one allowed value is one that `transformers` takes for granted."""

    unused_fields: ClassVar[tuple[str, ...]] = ("num_key_value_heads", "head_dim")

    max_position_embeddings: Size = 4096
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)] = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True

    @property
    def heads(self) -> tuple[int, int]:
        return self.num_attention_heads, self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def softmax_scale(self) -> float:
        """YaRN's `mscale_all_dim` sharpens the whole score, and not only its rotated part."""
        weight = 0 if self.rope.rope_type == "default" else self.rope.mscale_all_dim or 0
        return (1 + 0.1 * weight * math.log(max(self.rope.stretch, 1))) ** 2 / math.sqrt(self.head_size)


class DeepseekV3Config(LatentConfig, kw_only=True):
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"


class DeepseekV2Config(LatentConfig, kw_only=True):
    max_position_embeddings: Size = 2048
    first_k_dense_replace: Count = 0
    moe_intermediate_size: Size = 1407
    n_routed_experts: Size = 64
    n_shared_experts: Count = 2
    num_experts_per_tok: Size
    n_group: Size | None = None
    topk_group: Size | None = None
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"

    def check(self) -> None:
        super().check()
        if self.norm_topk_prob:  # DeepSeek's own code and `transformers` disagree on what it means
            raise StartupError("config.json: DeepSeek V2 with norm_topk_prob is not supported")

    @property
    def expert_groups(self) -> tuple[int, int]:
        return (1, 1) if self.topk_method == "greedy" else super().expert_groups

    def router_options(self) -> dict[str, Any]:
        return {"float32": True, "groups_by_best": True}


class LayerTypesConfig(DeepseekV3Config, kw_only=True):
    """For the families that may list the layers that have experts."""

    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def check(self) -> None:
        super().check()
        self.check_layer_count("mlp_layer_types", self.mlp_layer_types)

    def has_experts(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "sparse" if self.mlp_layer_types else super().has_experts(layer)


class Glm4MoeLiteConfig(LayerTypesConfig, kw_only=True):
    max_position_embeddings: Size = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1536
    n_routed_experts: Size = 64
    num_experts_per_tok: Size = 4
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: float = 1.8


class Mistral4Config(LatentConfig, kw_only=True):
    max_position_embeddings: Size = 1048576
    q_lora_rank: Size | None = 1024
    kv_lora_rank: Size = 256
    qk_nope_head_dim: Size = 64
    first_k_dense_replace: Count = 0
    n_routed_experts: Size = 128
    num_experts_per_tok: Size = 4
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: float = 1.0

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        """Its `partial_rotary_factor` only says again which part of a whole head is rotated."""
        defaults: dict[str, Any] = {"partial_rotary_factor": self.qk_rope_head_dim / self.head_size}
        defaults["llama_4_scaling_beta"] = 0.0
        if not (stored.get("rope_parameters") or stored.get("rope_scaling")):
            defaults |= {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8192}
            defaults |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
        rope = read_rope(stored, self.max_position_embeddings, defaults)
        if round(rope.partial_rotary_factor * self.head_size) != self.qk_rope_head_dim:
            raise StartupError("config.json: partial_rotary_factor does not agree with qk_rope_head_dim")
        return msgspec.structs.replace(rope, partial_rotary_factor=1.0)

    def router_options(self) -> dict[str, Any]:
        return {}


class DeepseekAttention(Layer):
    """Queries come through a latent of their own, unless `q_lora_rank` is null. Every rank computes both latents."""

    def __init__(self, config: LatentConfig, loader: Loader) -> None:
        size, rank, own = config.hidden_size, config.q_lora_rank, loader.scope("self_attn")
        heads, bias = loader.shard.heads(*config.heads, config.head_size), config.attention_bias
        latent = LatentShape(config.kv_lora_rank, config.qk_rope_head_dim, config.v_head_dim)
        kv_a = StoredLinear(f"{own.prefix}kv_a_proj_with_mqa", size, latent.rank + latent.rope_dim, bias)
        if rank:
            queries = StoredLinear(f"{own.prefix}q_a_proj", size, rank, bias), range(rank)
        else:
            queries = StoredLinear(f"{own.prefix}q_proj", size, heads.size), heads.share
        self.input_layernorm = RMSNorm(loader, "input_layernorm", size, config.rms_norm_eps)
        self.qkv_a_proj = Linear(*merge(own, [queries, (kv_a, range(kv_a.outputs))]))
        self.q_a_layernorm = RMSNorm(own, "q_a_layernorm", rank, _LATENT_EPS) if rank else None
        self.q_b_proj = ColumnParallelLinear(own, "q_b_proj", rank, heads.size, heads.share) if rank else None
        norm = RMSNorm(own, "kv_a_layernorm", latent.rank, _LATENT_EPS)
        self.attn = LatentAttention(
            own, heads, latent, norm, config.rope, config.softmax_scale, bool(config.rope_interleave)
        )
        values = scaled(heads.queries, latent.value_dim)
        self.o_proj = RowParallelLinear(own, "o_proj", heads.count * latent.value_dim, size, values, bias=bias)
        self.widths = [len(queries[1]), kv_a.outputs]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        queries, latents = self.qkv_a_proj(x, batch, norm=self.input_layernorm).split(self.widths, dim=1)
        if self.q_b_proj:
            queries = self.q_b_proj(queries, batch, norm=self.q_a_layernorm)
        return self.o_proj(self.attn(queries, latents, batch), batch, residual=x)


def deepseek_moe(config: SharedExpertsConfig, loader: Loader) -> FusedMoE:
    own, size, inner_size = loader.scope("mlp"), config.hidden_size, config.moe_intermediate_size
    groups, top_groups = config.expert_groups
    router = Router(
        own,
        "gate",
        size,
        config.n_routed_experts,
        config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        groups=groups,
        top_groups=top_groups,
        **config.router_options(),
    )
    shared = None
    if shared_size := inner_size * config.n_shared_experts:
        shared = MLP(own.scope("shared_experts"), size, shared_size, config.activation, None, bias=config.mlp_bias)
    return FusedMoE(own, size, inner_size, config.activation, mlp_norm(config, loader), router, shared=shared)


@register("deepseek_v2", DeepseekV2Config)
@register("deepseek_v3", DeepseekV3Config)
@register("glm4_moe_lite", Glm4MoeLiteConfig)
@register("mistral4", Mistral4Config)
class DeepseekForCausalLM(LlamaForCausalLM):
    def __init__(self, config: SharedExpertsConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        # The layers of multi-token prediction are numbered on from the model's own.
        first = config.num_hidden_layers
        loader.source.skip(*(f"model.layers.{first + index}" for index in range(config.num_nextn_predict_layers)))

    def decoder_layer(self, config: SharedExpertsConfig, loader: Loader, index: int) -> list[Layer]:
        attention = self.attention(config, loader, index)
        return [attention, deepseek_moe(config, loader) if config.has_experts(index) else llama_mlp(config, loader)]

    def attention(self, config: Any, loader: Loader, index: int) -> Layer:
        return DeepseekAttention(config, loader)
