"""Qwen3-VL's decoder, which is Qwen3 or Qwen3-MoE with other defaults, and with DeepStack."""

from typing import Any, ClassVar, Self

from torch import Tensor

from octavo.worker.layers import Batch, Layer
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.experts import STACKED_NAMES
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import DecoderConfig, Size, register
from octavo.worker.models.llama import LlamaAttention, LlamaForCausalLM, llama_mlp
from octavo.worker.models.qwen import Qwen3MoeConfig, Qwen3MoeForCausalLM

_ROPE_DEFAULTS = {"rope_theta": 500000.0}


class Qwen3VLConfig(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 32
    head_dim: Size | None = 128
    max_position_embeddings: Size = 128000

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        return read_rope(stored, self.max_position_embeddings, _ROPE_DEFAULTS)


class Qwen3VLMoeConfig(Qwen3MoeConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = (
        *Qwen3MoeConfig.unused_fields,
        *("use_sliding_window", "sliding_window", "norm_topk_prob"),
    )

    num_key_value_heads: Size | None = 16
    max_position_embeddings: Size = 128000
    tie_word_embeddings: bool = True
    sliding_window: Size | None = None
    num_experts: int = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        fixed = {"use_sliding_window": False, "norm_topk_prob": True}
        return super().read({"num_local_experts": 60} | stored | fixed)

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        return read_rope(stored, self.max_position_embeddings, _ROPE_DEFAULTS)


class DeepStackCausalLM(LlamaForCausalLM):
    """An image has further embeddings, which are added to its tokens after each of the first layers."""

    def forward(self, batch: Batch) -> Tensor:
        x = self.first_states(batch)
        size = x.shape[1]
        for blocks, block in enumerate(self.layers, 1):
            x = block(x, batch)
            layers, is_within_layer = divmod(blocks, 2)
            if batch.images and not is_within_layer and layers * size < batch.images.values.shape[1]:
                x = x.add_(batch.images.values[:, layers * size : (layers + 1) * size])
        return x


@register("qwen3_vl_text", Qwen3VLConfig)
class Qwen3VLForCausalLM(DeepStackCausalLM):
    def decoder_layer(self, config: Qwen3VLConfig, loader: Loader, index: int) -> list[Layer]:
        return [LlamaAttention(config, loader, index, qk_norm=True), llama_mlp(config, loader)]


@register("qwen3_vl_moe_text", Qwen3VLMoeConfig)
class Qwen3VLMoeForCausalLM(DeepStackCausalLM, Qwen3MoeForCausalLM):
    def has_transposed_experts(self, config: Qwen3MoeConfig, loader: Loader) -> bool:
        """They are published as [experts, inputs, outputs], and `transformers` 5 may save them the other way."""
        if not all(map(loader.has, STACKED_NAMES)):
            return False
        up, down = (loader.source.stored(loader.prefix + name).shape[1:] for name in STACKED_NAMES)
        size, inner_size = config.hidden_size, config.moe_intermediate_size
        return (up, down) == ((size, 2 * inner_size), (inner_size, size))
