"""GPT-NeoX and Pythia: RoPE rotates part of each head, and attention and the MLP usually run side by side."""

from typing import Any, ClassVar

from torch import Tensor

from octavo.worker.layers import (
    MLP,
    Attention,
    Batch,
    Layer,
    LayerNorm,
    QKVParallelLinear,
    RowParallelLinear,
    load_vocabulary,
)
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.models.base import CausalLM
from octavo.worker.models.config import DecoderConfig, register


class GPTNeoXConfig(DecoderConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("num_key_value_heads", "rms_norm_eps")

    hidden_act: str = "gelu"
    attention_bias: bool = True
    mlp_bias: bool = True
    layer_norm_eps: float = 1e-5
    use_parallel_residual: bool = True
    rotary_emb_base: float = 10000.0
    rotary_pct: float = 0.25

    @property
    def heads(self) -> tuple[int, int]:
        return self.num_attention_heads, self.num_attention_heads

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        defaults = {"rope_theta": self.rotary_emb_base, "partial_rotary_factor": self.rotary_pct}
        return read_rope(stored, self.max_position_embeddings, defaults)


class GPTNeoXLayer(Layer):
    def __init__(self, config: GPTNeoXConfig, loader: Loader) -> None:
        size, eps, bias = config.hidden_size, config.layer_norm_eps, config.attention_bias
        heads, own = loader.shard.heads(*config.heads, config.head_size), loader.scope("attention")
        self.input_layernorm = LayerNorm(loader, "input_layernorm", size, eps)
        self.query_key_value = QKVParallelLinear(own, "query_key_value", size, heads, bias=bias, interleaved=True)
        self.attn = Attention(heads, rope=config.rope)
        self.dense = RowParallelLinear(own, "dense", heads.size, size, heads.share, bias=bias)
        shape = (size, config.intermediate_size, config.activation)
        norm, names = LayerNorm(loader, "post_attention_layernorm", size, eps), ("dense_h_to_4h", "dense_4h_to_h")
        self.mlp = MLP(loader.scope("mlp"), *shape, norm, names=names, bias=config.mlp_bias)
        self.use_parallel_residual = config.use_parallel_residual

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        attended = self.attn(self.query_key_value(x, batch, norm=self.input_layernorm), batch)
        if self.use_parallel_residual:
            return self.dense(attended, batch, residual=self.mlp(x, batch))
        return self.mlp(self.dense(attended, batch, residual=x), batch)


@register("gpt_neox", GPTNeoXConfig)
class GPTNeoXForCausalLM(CausalLM):
    def __init__(self, config: GPTNeoXConfig, loader: Loader) -> None:
        sizes, tied = (config.vocab_size, config.hidden_size), config.tie_word_embeddings
        body, head = loader.scope("gpt_neox"), "lm_head" if loader.has("lm_head.weight") else "embed_out"
        embed_in, embed_out = load_vocabulary(loader, ["gpt_neox.embed_in"], head, *sizes, tied=tied)
        layers: list[Layer] = [GPTNeoXLayer(config, own) for _, own in body.layers("layers", config.num_hidden_layers)]
        norm = LayerNorm(body, "final_layer_norm", config.hidden_size, config.layer_norm_eps)
        super().__init__(embed_in, layers, norm, embed_out)
