"""Qwen3-Next, and Qwen3.5 with experts. They differ mainly in how a checkpoint stores the delta net's input layers."""

from collections.abc import Sequence
from typing import ClassVar

from octavo.worker.layers import Layer, RMSNorm
from octavo.worker.layers.gated_delta_net import GatedDeltaNet
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads
from octavo.worker.loader.stored import StoredLinear
from octavo.worker.models.config import Size, register
from octavo.worker.models.mixtral import check_expert_counts
from octavo.worker.models.qwen import qwen_experts
from octavo.worker.models.qwen3_5 import Qwen35Config, Qwen35ForCausalLM


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("mlp_bias", "intermediate_size")

    intermediate_size: Size = 5632
    num_key_value_heads: Size | None = 2
    num_experts: int = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.num_experts)


class Qwen3NextConfig(Qwen35MoeConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("mlp_bias",)

    num_experts: int = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


class InterleavedDeltaNet(GatedDeltaNet):
    """Its two input layers hold all that belongs to one key head together."""

    def input_parts(
        self, prefix: str, size: int, heads: Heads, key_dim: int, qkv_shares: Sequence[range]
    ) -> list[tuple[StoredLinear, range]]:
        group = heads.count // heads.kv_count
        stride = 2 * key_dim + 2 * group * heads.dim
        qkvz = StoredLinear(f"{prefix}in_proj_qkvz", size, heads.kv_count * stride)
        ba = StoredLinear(f"{prefix}in_proj_ba", size, 2 * heads.count)
        places = [divmod(head, group) for head in heads.queries]
        keys = [key * stride + half * key_dim for half in (0, 1) for key in heads.kv]
        values = [key * stride + 2 * key_dim + (half + at) * heads.dim for half in (0, group) for key, at in places]
        gates = [2 * key * group + half + at for half in (0, group) for key, at in places]
        runs = ((qkvz, keys, key_dim), (qkvz, values, heads.dim), (ba, gates, 1))
        return [(stored, range(start, start + width)) for stored, starts, width in runs for start in starts]


@register("qwen3_5_moe_text", Qwen35MoeConfig)
class Qwen35MoeForCausalLM(Qwen35ForCausalLM):
    def mlp(self, config: Qwen35MoeConfig, loader: Loader, norm: RMSNorm, index: int) -> Layer:
        return qwen_experts(config, loader, norm)


@register("qwen3_next", Qwen3NextConfig)
class Qwen3NextForCausalLM(Qwen35ForCausalLM):
    delta_net_class = InterleavedDeltaNet

    def mlp(self, config: Qwen3NextConfig, loader: Loader, norm: RMSNorm, index: int) -> Layer:
        is_dense = index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step
        if is_dense or config.num_experts < 1:
            return super().mlp(config, loader, norm, index)
        return qwen_experts(config, loader, norm, config.norm_topk_prob)
