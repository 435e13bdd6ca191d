"""Qwen2, Qwen3 and Qwen3-MoE: Llama with biases on the QKV layers, or with norms on the queries and keys."""

from typing import Any, ClassVar, Self

from octavo.worker.layers import FusedMoE, Layer, Router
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


class Qwen3MoeConfig(_QwenConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("layer_types", "max_window_layers")

    num_key_value_heads: Size | None = 4
    num_experts: int = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        # `transformers` 5 saves the number of experts under Mixtral's name for it.
        return super().read({"num_experts": stored.get("num_local_experts", 128)} | stored)

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.num_experts)

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window


@register("qwen2", Qwen2Config)
class Qwen2ForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: Qwen2Config, loader: Loader, index: int) -> list[Layer]:
        return [LlamaAttention(config, loader, index, biases=(True, False)), llama_mlp(config, loader)]


@register("qwen3", Qwen3Config)
class Qwen3ForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: Qwen3Config, loader: Loader, index: int) -> list[Layer]:
        return [LlamaAttention(config, loader, index, qk_norm=True), llama_mlp(config, loader)]


@register("qwen3_moe", Qwen3MoeConfig)
class Qwen3MoeForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: Qwen3MoeConfig, loader: Loader, index: int) -> list[Layer]:
        attention = LlamaAttention(config, loader, index, qk_norm=True)
        if (
            config.num_experts < 1
            or index in (config.mlp_only_layers or ())
            or (index + 1) % config.decoder_sparse_step
        ):
            return [attention, llama_mlp(config, loader)]
        own, size, counts = loader.scope("mlp"), config.hidden_size, (config.num_experts, config.num_experts_per_tok)
        router = Router(own, "gate", size, *counts, renormalize=config.norm_topk_prob)
        shape, transposed = (size, config.moe_intermediate_size), self.has_transposed_experts(config, own)
        experts = FusedMoE(own, *shape, config.activation, mlp_norm(config, loader), router, transposed=transposed)
        return [attention, experts]

    def has_transposed_experts(self, config: Qwen3MoeConfig, loader: Loader) -> bool:
        return False
