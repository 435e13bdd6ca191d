"""MiniMax M2: Mixtral with sigmoid routing, and with norms across all the heads' queries and keys together."""

from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from octavo.worker.distributed import TensorParallel
from octavo.worker.layers import Batch, FusedMoE, Layer, Router
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.models.config import DecoderConfig, Size, register
from octavo.worker.models.llama import LlamaAttention, LlamaForCausalLM, mlp_norm
from octavo.worker.models.mixtral import check_expert_counts


class MiniMaxM2Config(DecoderConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")
    is_batch_invariant: ClassVar[bool] = False

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rotary_dim: Size | None = None
    max_position_embeddings: Size = 196608
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8
    num_mtp_modules: int = 3
    # Published configs have these, and `transformers` takes their values for granted.
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    use_routing_bias: Literal[True] = True
    scoring_func: Literal["sigmoid"] = "sigmoid"

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.num_local_experts)

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        rotated = (self.rotary_dim or self.head_size) / self.head_size
        return read_rope(stored, self.max_position_embeddings, {"rope_theta": 5e6, "partial_rotary_factor": rotated})


class MiniMaxM2Attention(LlamaAttention):
    """The norms span the ranks' heads, so the ranks sum their squares. Both are computed at once, as small matmuls."""

    def __init__(self, config: MiniMaxM2Config, loader: Loader, index: int) -> None:
        super().__init__(config, loader, index, biases=(False, False))
        ranks, heads = loader.shard.ranks, loader.shard.heads(*config.heads, config.head_size)
        # Ranks that share a KV head each count a part of it.
        sharers = sum(Shard(rank, ranks).heads(*config.heads).kv == heads.kv for rank in range(ranks))
        queries = loader.view("self_attn.q_norm.weight", heads.size)[heads.share.start : heads.share.stop]
        keys = loader.view("self_attn.k_norm.weight", heads.kv_size)[heads.kv_share.start : heads.kv_share.stop]
        owns = torch.block_diag(torch.ones(len(queries)), torch.ones(len(keys)))
        parts = owns / torch.tensor([[heads.size], [heads.kv_size * sharers]])
        self._averaging = loader.place([parts.T], dtype=torch.float32)
        self._gains = loader.place([queries, keys], dtype=torch.float32) * owns.to(loader.device)
        self._eps = loader.place([torch.full([2], config.rms_norm_eps / ranks)], dtype=torch.float32)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv_proj(x, batch, norm=self.input_layernorm)
        qkv = batch.kernels.run_in_torch(partial(self._normalize, batch.ranks), qkv)
        return self.o_proj(self.attn(qkv, batch), batch, residual=x)

    def _normalize(self, ranks: TensorParallel, qkv: Tensor) -> Tensor:
        queries_and_keys = qkv[:, : len(self._averaging)]
        means = ranks.all_reduce(torch.addmm(self._eps, queries_and_keys.float().square(), self._averaging))
        queries_and_keys.mul_(means.rsqrt_() @ self._gains)
        return qkv


@register("minimax_m2", MiniMaxM2Config)
class MiniMaxM2ForCausalLM(LlamaForCausalLM):
    def __init__(self, config: MiniMaxM2Config, loader: Loader) -> None:
        super().__init__(config, loader)
        # The layers of multi-token prediction are numbered on from the model's own.
        loader.source.skip(*(f"model.layers.{config.num_hidden_layers + one}" for one in range(config.num_mtp_modules)))

    def decoder_layer(self, config: MiniMaxM2Config, loader: Loader, index: int) -> list[Layer]:
        attention, size = MiniMaxM2Attention(config, loader, index), config.hidden_size
        own = loader.scope("mlp" if loader.has("mlp.gate.weight") else "block_sparse_moe")
        counts = (config.num_local_experts, config.num_experts_per_tok)
        options: dict[str, Any] = {"correction_bias": "e_score_correction_bias", "eps": 0.0, "float32": True}
        router = Router(own, "gate", size, *counts, scoring="sigmoid", **options)
        sizes, norm = (size, config.intermediate_size), mlp_norm(config, loader)
        return [attention, FusedMoE(own, *sizes, config.activation, norm, router, names=("w1", "w3", "w2"))]
