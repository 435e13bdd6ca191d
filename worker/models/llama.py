"""Llama 2 and 3, SmolLM2, Mistral and Ministral 3."""

from typing import Any

from torch import Tensor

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
from octavo.worker.layers.norm import NormLayer
from octavo.worker.layers.rope import ROPE_TABLES, Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.models.base import CausalLM
from octavo.worker.models.config import DecoderConfig, Size, SlidingWindowConfig, register

QKV_NAMES = ("q_proj", "k_proj", "v_proj")


class LlamaConfig(DecoderConfig, kw_only=True):
    # LLaVA's checkpoints leave out every size that has its default.
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32


class MistralConfig(SlidingWindowConfig, kw_only=True):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 14336
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072


class Ministral3Config(MistralConfig, kw_only=True):
    vocab_size: Size = 131072
    num_hidden_layers: Size = 34
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        defaults: dict[str, Any] = {"llama_4_scaling_beta": 0.0}
        if not any(map(stored.get, ROPE_TABLES)):
            defaults = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
            defaults |= {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
        return read_rope(stored, self.max_position_embeddings, defaults)


class LlamaAttention(Layer):
    """A layer's attention block. The keywords are for the families that differ from Llama only a little."""

    def __init__(
        self,
        config: DecoderConfig,
        loader: Loader,
        index: int,
        *,
        qkv_names: str | tuple[str, ...] = QKV_NAMES,
        biases: tuple[bool, bool] | None = None,
        norm: NormLayer | None = None,
        qk_norm: bool = False,
        sinks: Tensor | None = None,
    ) -> None:
        size, eps, heads = config.hidden_size, config.rms_norm_eps, loader.shard.heads(*config.heads, config.head_size)
        own, (qkv_bias, o_bias) = loader.scope("self_attn"), biases or [config.attention_bias] * 2
        qk_norms = (RMSNorm(own, "q_norm", heads.dim, eps), RMSNorm(own, "k_norm", heads.dim, eps)) if qk_norm else None
        self.input_layernorm = norm or RMSNorm(loader, "input_layernorm", size, eps)
        self.qkv_proj = QKVParallelLinear(own, qkv_names, size, heads, bias=qkv_bias)
        self.attn = Attention(heads, rope=config.rope, qk_norms=qk_norms, window=config.window(index), sinks=sinks)
        self.o_proj = RowParallelLinear(own, "o_proj", heads.size, size, heads.share, bias=o_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv_proj(x, batch, norm=self.input_layernorm)
        return self.o_proj(self.attn(qkv, batch), batch, residual=x)


def mlp_norm(config: DecoderConfig, loader: Loader) -> RMSNorm:
    return RMSNorm(loader, "post_attention_layernorm", config.hidden_size, config.rms_norm_eps)


def llama_mlp(config: DecoderConfig, loader: Loader) -> MLP:
    sizes = (config.hidden_size, config.intermediate_size)
    return MLP(loader.scope("mlp"), *sizes, config.activation, mlp_norm(config, loader), bias=config.mlp_bias)


@register("llama", LlamaConfig)
@register("mistral", MistralConfig)
@register("ministral3", Ministral3Config)
class LlamaForCausalLM(CausalLM):
    def __init__(self, config: DecoderConfig, loader: Loader) -> None:
        sizes, tied = (config.vocab_size, config.hidden_size), config.tie_word_embeddings
        embed_tokens, lm_head = load_vocabulary(loader, ["model.embed_tokens"], "lm_head", *sizes, tied=tied)
        layers = []
        for index, own in loader.layers("model.layers", config.num_hidden_layers):
            layers += self.decoder_layer(config, own, index)
        super().__init__(embed_tokens, layers, self.final_norm(config, loader), lm_head)

    def decoder_layer(self, config: Any, loader: Loader, index: int) -> list[Layer]:
        """Its blocks, in order. A family with Llama's outline overrides this."""
        return [LlamaAttention(config, loader, index), llama_mlp(config, loader)]

    def final_norm(self, config: Any, loader: Loader) -> NormLayer:
        return RMSNorm(loader, "model.norm", config.hidden_size, config.rms_norm_eps)
