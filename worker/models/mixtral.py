"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from typing import Any, ClassVar

from octavo.protocol.errors import StartupError
from octavo.worker.layers import FusedMoE, Layer, Router
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import Size, register
from octavo.worker.models.llama import LlamaAttention, LlamaForCausalLM, MistralConfig, mlp_norm


def check_expert_counts(top_k: int, count: int, groups: int = 1, top_groups: int = 1) -> None:
    if top_k > count > 0:
        raise StartupError(f"config.json: num_experts_per_tok is {top_k}, and there are {count} experts")
    if count % groups or top_groups > groups or (top_groups < groups and count < 2 * groups):
        raise StartupError(f"config.json: {count} experts do not fit n_group {groups} with topk_group {top_groups}")
    if top_k > count // groups * top_groups > 0:
        raise StartupError(f"config.json: topk_group {top_groups} leaves fewer than {top_k} experts to choose from")


class MixtralConfig(MistralConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("mlp_bias",)

    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.num_local_experts)

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        return read_rope(stored, self.max_position_embeddings, {"rope_theta": 1e6})


@register("mixtral", MixtralConfig)
class MixtralForCausalLM(LlamaForCausalLM):
    def decoder_layer(self, config: MixtralConfig, loader: Loader, index: int) -> list[Layer]:
        attention, size = LlamaAttention(config, loader, index), config.hidden_size
        own = loader.scope("mlp" if loader.has("mlp.gate.weight") else "block_sparse_moe")
        router = Router(own, "gate", size, config.num_local_experts, config.num_experts_per_tok)
        sizes, norm = (size, config.intermediate_size), mlp_norm(config, loader)
        return [attention, FusedMoE(own, *sizes, config.activation, norm, router, names=("w1", "w3", "w2"))]
