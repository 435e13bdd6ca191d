"""Qwen2 and Qwen3, dense or with experts: Llama with biases on the QKV layers, or norms on queries and keys."""

from typing import Any, ClassVar, Self

from octavo.worker.layers import MLP, FusedMoE, Layer, RMSNorm, Router
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import Size, SlidingWindowConfig, register
from octavo.worker.models.llama import LlamaAttention, LlamaForCausalLM, llama_mlp, mlp_norm
from octavo.worker.models.mixtral import check_expert_counts


class _QwenConfig(SlidingWindowConfig, kw_only=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and super().slides(layer)

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen2Config(_QwenConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("attention_bias",)


class Qwen3Config(_QwenConfig, kw_only=True):
    head_dim: Size | None = 128


class _QwenMoeConfig(_QwenConfig, kw_only=True):
    num_key_value_heads: Size | None = 4
    num_experts: int = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.num_experts)

    def is_dense(self, layer: int) -> bool:
        is_listed = layer in (self.mlp_only_layers or ())
        return self.num_experts < 1 or is_listed or (layer + 1) % self.decoder_sparse_step > 0


class Qwen2MoeConfig(_QwenMoeConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("attention_bias",)

    num_key_value_heads: Size | None = 16
    num_experts: int = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    qkv_bias: bool = True

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        # `transformers` saves a window that is not in use as 0.
        return super().read(stored if stored.get("use_sliding_window") else stored | {"sliding_window": None})

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0 and layer < self.max_window_layers


class Qwen3MoeConfig(_QwenMoeConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("layer_types", "max_window_layers")

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        # `transformers` 5 saves the number of experts under Mixtral's name for it.
        return super().read({"num_experts": stored.get("num_local_experts", 128)} | stored)

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window


@register("qwen2", Qwen2Config)
class Qwen2ForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: Qwen2Config, loader: Loader, index: int) -> list[Layer]:
        return [LlamaAttention(config, loader, index, biases=(True, False)), llama_mlp(config, loader)]


def qwen_experts(config: Any, loader: Loader, norm: RMSNorm | None, renormalize: bool = True) -> FusedMoE:
    """Experts beside a shared one that has a gate, as in Qwen2-MoE, Qwen3-Next and their successors."""
    size, activation = config.hidden_size, config.activation
    router = Router(loader, "gate", size, config.num_experts, config.num_experts_per_tok, renormalize=renormalize)
    shared = MLP(loader.scope("shared_expert"), size, config.shared_expert_intermediate_size, activation, None)
    shape = (size, config.moe_intermediate_size, activation)
    return FusedMoE(loader, *shape, norm, router, shared=shared, shared_gate="shared_expert_gate")


@register("qwen2_moe", Qwen2MoeConfig)
class Qwen2MoeForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: Qwen2MoeConfig, loader: Loader, index: int) -> list[Layer]:
        attention = LlamaAttention(config, loader, index, biases=(config.qkv_bias, False))
        if config.is_dense(index):
            return [attention, llama_mlp(config, loader)]
        return [attention, qwen_experts(config, loader.scope("mlp"), mlp_norm(config, loader), config.norm_topk_prob)]


@register("qwen3", Qwen3Config)
class Qwen3ForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: Qwen3Config, loader: Loader, index: int) -> list[Layer]:
        return [LlamaAttention(config, loader, index, qk_norm=True), llama_mlp(config, loader)]


@register("qwen3_moe", Qwen3MoeConfig)
class Qwen3MoeForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: Qwen3MoeConfig, loader: Loader, index: int) -> list[Layer]:
        attention = LlamaAttention(config, loader, index, qk_norm=True)
        if config.is_dense(index):
            return [attention, llama_mlp(config, loader)]
        own, size, counts = loader.scope("mlp"), config.hidden_size, (config.num_experts, config.num_experts_per_tok)
        router = Router(own, "gate", size, *counts, renormalize=config.norm_topk_prob)
        shape, transposed = (size, config.moe_intermediate_size), self.has_transposed_experts(config, own)
        experts = FusedMoE(own, *shape, config.activation, mlp_norm(config, loader), router, transposed=transposed)
        return [attention, experts]

    def has_transposed_experts(self, config: Qwen3MoeConfig, loader: Loader) -> bool:
        return False
