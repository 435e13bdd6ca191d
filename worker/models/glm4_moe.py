"""GLM-4.5 to 4.7: DeepSeek V3's experts, with ordinary attention that rotates half of each head."""

from typing import Any

from octavo.worker.layers import Layer
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import Size, register
from octavo.worker.models.deepseek import Count, DeepseekForCausalLM, SharedExpertsConfig
from octavo.worker.models.llama import LlamaAttention


class Glm4MoeConfig(SharedExpertsConfig, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: Size = 128
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: float = 1.0

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        return read_rope(stored, self.max_position_embeddings, {"partial_rotary_factor": 0.5})


@register("glm4_moe", Glm4MoeConfig)
class Glm4MoeForCausalLM(DeepseekForCausalLM):
    def attention(self, config: Glm4MoeConfig, loader: Loader, index: int) -> Layer:
        return LlamaAttention(config, loader, index, biases=(config.attention_bias, False), qk_norm=config.use_qk_norm)
