"""DeepSeek V3.2 and GLM-5: DeepSeek V3, with an indexer that limits each token's attention to its best keys."""

from typing import Annotated, Literal

import msgspec
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import KeyBudget
from octavo.worker.layers import Batch, ColumnParallelLinear, Indexer, LatentAttention, Layer, LayerNorm, Linear
from octavo.worker.layers.linear import merge
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.stored import StoredLinear
from octavo.worker.models.config import Size, register
from octavo.worker.models.deepseek import DeepseekAttention, DeepseekForCausalLM, LayerTypesConfig

_KEY_NORM_EPS = 1e-6


class DeepseekV32Config(LayerTypesConfig, kw_only=True):
    max_position_embeddings: Size = 163840
    q_lora_rank: Size = 1536
    index_topk: Size = 2048
    index_head_dim: Size = 128
    index_n_heads: Size = 64
    indexer_rope_interleave: bool = False

    def check(self) -> None:
        super().check()
        if self.index_head_dim < self.qk_rope_head_dim:
            raise StartupError("config.json: index_head_dim is less than qk_rope_head_dim, which it must hold")

    def has_indexer(self, layer: int) -> bool:
        """A layer without one attends to the keys that the last indexer chose."""
        return True


class GlmMoeDsaConfig(DeepseekV32Config, kw_only=True):
    max_position_embeddings: Size = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size | None = 1
    topk_group: Size | None = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True
    # Three ways to say which layers have an indexer. The first that is given counts.
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: Annotated[str, msgspec.Meta(pattern="^[FS]*$")] | list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def check(self) -> None:
        super().check()
        self.check_layer_count("indexer_types", self.indexer_types)
        self.check_layer_count("index_topk_pattern", None if self.indexer_types else self.index_topk_pattern)
        if not self.has_indexer(0):
            raise StartupError("config.json: the first layer shares an indexer, and there is none before it")

    def has_indexer(self, layer: int) -> bool:
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[layer] in ("full", "F")
        return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0

    def why_not_a_stage(self, layers: range) -> str | None:
        return None if self.has_indexer(layers.start) else "a layer must be with the one whose indexer it shares"


class LightningIndexer(Layer):
    """The checkpoint's `indexer`. `transformers` also scales its scores, which changes no choice."""

    def __init__(self, config: DeepseekV32Config, loader: Loader, attention: LatentAttention) -> None:
        size, heads, dim = config.hidden_size, config.index_n_heads, config.index_head_dim
        self.wq_b = ColumnParallelLinear(loader, "wq_b", config.q_lora_rank, heads * dim)
        self.wk = ColumnParallelLinear(loader, "wk", size, dim)
        weights_proj = StoredLinear(f"{loader.prefix}weights_proj", size, heads, sensitive=True)
        self.weights_proj = Linear(*merge(loader, [(weights_proj, range(heads))]))
        k_norm, budget = LayerNorm(loader, "k_norm", dim, _KEY_NORM_EPS), KeyBudget(config.index_topk)
        self.indexer = Indexer(attention, heads, budget, k_norm, interleaved=config.indexer_rope_interleave)

    def select(self, x: Tensor, query_latents: Tensor, batch: Batch) -> Tensor | None:
        queries = self.wq_b(query_latents, batch)
        return self.indexer.select(queries, self.wk(x, batch), self.weights_proj(x, batch), batch)


class SparseAttention(DeepseekAttention):
    def __init__(self, config: DeepseekV32Config, loader: Loader, index: int) -> None:
        super().__init__(config, loader)
        own = loader.scope("self_attn.indexer")
        self.indexer = LightningIndexer(config, own, self.attn) if config.has_indexer(index) else None
        if not self.indexer:
            loader.source.skip(own.prefix)

    def attend(self, x: Tensor, selected: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Takes the keys that the layer before attended to, and also returns those of this one."""
        assert self.q_a_layernorm and self.q_b_proj
        normed = self.input_layernorm(x, batch)
        query_latents, latents = self.qkv_a_proj(normed, batch).split(self.widths, dim=1)
        query_latents = self.q_a_layernorm(query_latents, batch)
        if self.indexer:
            selected = self.indexer.select(normed, query_latents, batch)
        attended = self.attn(self.q_b_proj(query_latents, batch), latents, batch, selected)
        return self.o_proj(attended, batch, residual=x), selected


@register("deepseek_v32", DeepseekV32Config)
@register("glm_moe_dsa", GlmMoeDsaConfig)
class DeepseekV32ForCausalLM(DeepseekForCausalLM):
    def attention(self, config: DeepseekV32Config, loader: Loader, index: int) -> Layer:
        return SparseAttention(config, loader, index)

    def forward(self, batch: Batch) -> Tensor:
        x, selected = self.first_states(batch), None
        for layer in self.layers:
            if isinstance(layer, SparseAttention):
                x, selected = layer.attend(x, selected, batch)
            else:
                x = layer(x, batch)
        return x
