"""Gemma 2 and Gemma 3: a norm on both sides of each block, and a sliding window on most layers."""

from typing import Any, ClassVar, Literal

from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Activation
from octavo.worker.layers import (
    MLP,
    Attention,
    Batch,
    Layer,
    QKVParallelLinear,
    RMSNorm,
    RowParallelLinear,
    load_vocabulary,
)
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.models.base import CausalLM
from octavo.worker.models.config import Size, SlidingWindowConfig, activation_named, register


class Gemma2Config(SlidingWindowConfig, kw_only=True):
    overflows_float16: ClassVar[bool] = True
    unused_fields: ClassVar[tuple[str, ...]] = ("hidden_act",)

    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Size = 256
    final_logit_softcapping: float | None = 30.0
    attn_logit_softcapping: float | None = 50.0
    use_bidirectional_attention: bool | None = None

    def check(self) -> None:
        super().check()
        if self.use_bidirectional_attention:
            raise StartupError("the checkpoint has use_bidirectional_attention, so it does not generate text")

    @property
    def activation(self) -> Activation:
        return activation_named(self.hidden_activation)

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


class Gemma3Config(Gemma2Config, kw_only=True):
    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    final_logit_softcapping: float | None = None
    attn_logit_softcapping: None = None
    sliding_window_pattern: Size = 6
    rope_local_base_freq: float = 10000.0
    rope_parameters: dict[Literal["full_attention", "sliding_attention"], dict[str, Any] | None] | None = None

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        return read_rope(stored, self.max_position_embeddings, {"rope_theta": 1e6}, "full_attention")

    @property
    def sliding_rope(self) -> Rope:
        stored = {"rope_parameters": self.rope_parameters}
        return read_rope(stored, self.context, {"rope_theta": self.rope_local_base_freq}, "sliding_attention")

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern > 0


def _norm(config: Gemma2Config, loader: Loader, name: str, size: int | None = None) -> RMSNorm:
    return RMSNorm(loader, name, size or config.hidden_size, config.rms_norm_eps, offset=1.0)


class GemmaAttention(Layer):
    def __init__(self, config: Gemma2Config, loader: Loader, index: int) -> None:
        size, bias, own = config.hidden_size, config.attention_bias, loader.scope("self_attn")
        heads, rope, qk_norms = loader.shard.heads(*config.heads, config.head_size), config.rope, None
        if isinstance(config, Gemma3Config):
            rope = config.sliding_rope if config.slides(index) else rope
            qk_norms = _norm(config, own, "q_norm", heads.dim), _norm(config, own, "k_norm", heads.dim)
        self.input_layernorm = _norm(config, loader, "input_layernorm")
        self.qkv_proj = QKVParallelLinear(own, ["q_proj", "k_proj", "v_proj"], size, heads, bias=bias)
        self.attn = Attention(
            heads,
            scale=config.query_pre_attn_scalar**-0.5,
            rope=rope,
            qk_norms=qk_norms,
            window=config.window(index),
            softcap=config.attn_logit_softcapping or 0.0,
        )
        self.o_proj = RowParallelLinear(own, "o_proj", heads.size, size, heads.share, bias=bias)
        self.post_attention_layernorm = _norm(config, loader, "post_attention_layernorm")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv_proj(x, batch, norm=self.input_layernorm)
        output = self.o_proj(self.attn(qkv, batch), batch)
        return self.post_attention_layernorm.add_to(x, output, batch)


def _mlp(config: Gemma2Config, loader: Loader) -> MLP:
    before, after = (_norm(config, loader, f"{when}_feedforward_layernorm") for when in ("pre", "post"))
    shape = (config.hidden_size, config.intermediate_size, config.activation)
    return MLP(loader.scope("mlp"), *shape, before, post_norm=after, bias=config.mlp_bias)


@register("gemma2", Gemma2Config)
@register("gemma3_text", Gemma3Config)
class GemmaForCausalLM(CausalLM):
    def __init__(self, config: Gemma2Config, loader: Loader) -> None:
        sizes, tied = (config.vocab_size, config.hidden_size), config.tie_word_embeddings
        embed_tokens, lm_head = load_vocabulary(loader, ["model.embed_tokens"], "lm_head", *sizes, tied=tied)
        layers: list[Layer] = []
        for index, own in loader.layers("model.layers", config.num_hidden_layers):
            layers += [GemmaAttention(config, own, index), _mlp(config, own)]
        super().__init__(embed_tokens, layers, _norm(config, loader, "model.norm"), lm_head)
        self.embedding_scale, self.softcap = config.hidden_size**0.5, config.final_logit_softcapping
