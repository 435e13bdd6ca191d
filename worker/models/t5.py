"""T5 v1.0, T5 v1.1, Flan-T5 and mT5. Attention has a learned bias for relative positions, and is not scaled."""

import math
from typing import Annotated, ClassVar

import msgspec
import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Activation
from octavo.worker.layers import (
    MLP,
    Attention,
    Batch,
    CrossAttention,
    EncoderAttention,
    Layer,
    QKVParallelLinear,
    RMSNorm,
    RowParallelLinear,
    load_vocabulary,
)
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads
from octavo.worker.models.base import EncoderDecoder, EncoderLayer
from octavo.worker.models.config import ModelConfig, Size, activation_named, register

_EMBEDDING_NAMES = ("decoder.embed_tokens", "shared", "encoder.embed_tokens")


class T5Config(ModelConfig, kw_only=True):
    architecture_suffix: ClassVar[str] = "ForConditionalGeneration"
    overflows_float16: ClassVar[bool] = True

    vocab_size: Size = 32128
    d_model: Size = 512
    d_kv: Size = 64
    d_ff: Size = 2048
    num_layers: Size = 6
    num_decoder_layers: Size | None = None
    num_heads: Size = 8
    relative_attention_num_buckets: Annotated[int, msgspec.Meta(ge=4)] = 32
    relative_attention_max_distance: Size = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    # Where they are stored, these two win over what `feed_forward_proj` implies.
    is_gated_act: bool | None = None
    dense_act_fn: str | None = None
    tie_word_embeddings: bool = True
    # `transformers` 5 saves every T5 as tied, and records here what the tie used to imply.
    scale_decoder_outputs: bool | None = None

    def check(self) -> None:
        _ = self.activation
        if 2 * self.relative_attention_max_distance <= self.relative_attention_num_buckets:
            raise StartupError("config.json: relative_attention_max_distance must be over half the number of buckets")

    @property
    def activation(self) -> Activation:
        named = self.dense_act_fn or self.feed_forward_proj
        return activation_named("gelu_new" if named == "gated-gelu" else named.removeprefix("gated-"))

    @property
    def scales_outputs(self) -> bool:
        return self.tie_word_embeddings if self.scale_decoder_outputs is None else self.scale_decoder_outputs

    @property
    def context(self) -> None:
        return None

    @property
    def heads(self) -> tuple[int, int]:
        return self.num_heads, self.num_heads

    @property
    def pipeline_shape(self) -> tuple[int, int, int]:
        return self.num_layers, self.num_decoder_layers or self.num_layers, self.d_model

    @property
    def encoder_activations(self) -> int:
        return 4 * (self.d_model + self.num_heads * self.d_kv + self.d_ff)


class MT5Config(T5Config, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("scale_decoder_outputs",)

    vocab_size: Size = 250112
    d_ff: Size = 1024
    num_layers: Size = 8
    num_heads: Size = 6
    feed_forward_proj: str = "gated-gelu"

    @property
    def scales_outputs(self) -> bool:
        return False


def _norm(config: T5Config, loader: Loader, name: str, scale: float = 1.0) -> RMSNorm:
    return RMSNorm(loader, name, config.d_model, config.layer_norm_epsilon, scale=scale)


def _mlp(config: T5Config, loader: Loader) -> MLP:
    gated = config.feed_forward_proj.startswith("gated-") if config.is_gated_act is None else config.is_gated_act
    names, norm = ("wi_0", "wi_1", "wo") if gated else ("wi", "wo"), _norm(config, loader, "layer_norm")
    return MLP(loader.scope("DenseReluDense"), config.d_model, config.d_ff, config.activation, norm, names=names)


def _position_bias(config: T5Config, loader: Loader, heads: Heads, causal: bool) -> Tensor:
    """[this rank's heads, key position minus query position]. A stack's first layer holds it for all of them."""
    count, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
    distances = torch.arange(-reach, reach + 1)
    if causal:
        buckets = distance_buckets((-distances).clamp(min=0), count, reach)
    else:
        buckets = distance_buckets(distances.abs(), count // 2, reach) + (distances > 0) * (count // 2)
    table = loader.view("block.0.layer.0.SelfAttention.relative_attention_bias.weight", count, heads.count)
    return loader.place([table[buckets, heads.queries.start : heads.queries.stop].t()], dtype=torch.float32)


def distance_buckets(distances: Tensor, count: int, reach: int) -> Tensor:
    """Half of the buckets hold one distance each, and the others widen logarithmically."""
    exact = count // 2
    shares = (distances.clamp(min=exact) / exact).log() / math.log(reach / exact)
    return torch.where(distances < exact, distances, (exact + (shares * (count - exact)).long()).clamp(max=count - 1))


class T5EncoderLayer(EncoderLayer):
    def __init__(self, config: T5Config, loader: Loader, heads: Heads, bias: Tensor) -> None:
        self.layer_norm = _norm(config, loader, "0.layer_norm")
        self.qkv = QKVParallelLinear(loader.scope("0.SelfAttention"), ["q", "k", "v"], config.d_model, heads)
        self.attn = EncoderAttention(heads, scale=1.0, bias=bias)
        self.o = RowParallelLinear(loader, "0.SelfAttention.o", heads.size, config.d_model, heads.share)
        self.mlp = _mlp(config, loader.scope("1"))

    def store_kv(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn.store(self.qkv(x, batch, norm=self.layer_norm), batch)

    def forward(self, x: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        return self.mlp(self.o(self.attn(queries, batch), batch, residual=x), batch)


class T5DecoderAttention(Layer):
    """Self-attention, and then cross-attention."""

    def __init__(self, config: T5Config, loader: Loader, heads: Heads, bias: Tensor) -> None:
        size, own, cross = config.d_model, loader.scope("0.SelfAttention"), loader.scope("1.EncDecAttention")
        self.layer_norm = _norm(config, loader, "0.layer_norm")
        self.qkv = QKVParallelLinear(own, ["q", "k", "v"], size, heads)
        self.attn = Attention(heads, scale=1.0, bias=bias)
        self.o = RowParallelLinear(own, "o", heads.size, size, heads.share)
        self.cross_norm = _norm(config, loader, "1.layer_norm")
        self.cross_attn = CrossAttention(cross, ["q", "k", "v", "o"], size, heads, scale=1.0)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x, batch, norm=self.layer_norm)
        x = self.o(self.attn(qkv, batch), batch, residual=x)
        return self.cross_attn(x, batch, norm=self.cross_norm)


@register("mt5", MT5Config)
@register("t5", T5Config)
class T5ForConditionalGeneration(EncoderDecoder):
    def __init__(self, config: T5Config, loader: Loader) -> None:
        sizes, tied = (config.vocab_size, config.d_model), config.tie_word_embeddings
        embed_tokens, lm_head = load_vocabulary(loader, _EMBEDDING_NAMES, "lm_head", *sizes, tied=tied)
        heads = loader.shard.heads(*config.heads, config.d_kv)

        encoder = loader.scope("encoder")
        if loader.owns_first("encoder"):
            self.embed_encoder_input = embed_tokens.shared_as(encoder, "embed_tokens")
            bias = _position_bias(config, encoder, heads, causal=False)
            blocks = (encoder.scope(f"block.{index}.layer") for index in range(config.num_layers))
            self.encoder_layers = [T5EncoderLayer(config, block, heads, bias) for block in blocks]
        self.encoder_norm = _norm(config, encoder, "final_layer_norm")

        decoder = loader.scope("decoder")
        loader.source.skip("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias")  # T5 never used it
        bias = _position_bias(config, decoder, heads, causal=True)
        layers: list[Layer] = []
        for _, own in decoder.layers("block", config.num_decoder_layers or config.num_layers):
            block = own.scope("layer")
            layers += [T5DecoderAttention(config, block, heads, bias), _mlp(config, block.scope("2"))]
        norm = _norm(config, decoder, "final_layer_norm", config.d_model**-0.5 if config.scales_outputs else 1.0)
        super().__init__(embed_tokens, layers, norm, lm_head)
