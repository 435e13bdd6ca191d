"""gpt-oss: attention with sinks and, in every other layer, a short window; and experts with biases."""

from typing import Annotated, Any, ClassVar

import msgspec
import torch

from octavo.worker.kernels.interface import ClampedSwiGLU
from octavo.worker.layers import FusedMoE, Layer, Router
from octavo.worker.layers.rope import ROPE_TABLES, Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import Size, SlidingWindowConfig, register
from octavo.worker.models.llama import LlamaAttention, LlamaForCausalLM, mlp_norm
from octavo.worker.models.mixtral import check_expert_counts

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(SlidingWindowConfig, kw_only=True):
    overflows_float16: ClassVar[bool] = True
    unused_fields: ClassVar[tuple[str, ...]] = ("hidden_act", "mlp_bias")

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Size | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: Annotated[float, msgspec.Meta(gt=0)] = 7.0

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.num_local_experts)

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        scaling = {} if any(map(stored.get, ROPE_TABLES)) else _YARN
        return read_rope(stored, self.max_position_embeddings, {"rope_theta": 150000.0} | scaling)

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


@register("gpt_oss", GptOssConfig)
class GptOssForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: GptOssConfig, loader: Loader, index: int) -> list[Layer]:
        own, size, heads = loader.scope("mlp"), config.hidden_size, loader.shard.heads(*config.heads).queries
        sinks = loader.view("self_attn.sinks", config.num_attention_heads)[heads.start : heads.stop]
        attention = LlamaAttention(config, loader, index, sinks=loader.place([sinks], dtype=torch.float32))
        experts = FusedMoE(
            own,
            size,
            config.intermediate_size,
            ClampedSwiGLU(config.swiglu_alpha, config.swiglu_limit),
            mlp_norm(config, loader),
            Router(own, "router", size, config.num_local_experts, config.num_experts_per_tok, bias=True),
            bias=True,
            transposed=True,
            interleaved=True,
        )
        return [attention, experts]
