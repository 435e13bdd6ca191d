"""BART: learned positions, and a LayerNorm after each block."""

from typing import ClassVar

from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.layers import (
    MLP,
    Attention,
    Batch,
    CrossAttention,
    EncoderAttention,
    Layer,
    LayerNorm,
    PositionEmbedding,
    QKVParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    load_vocabulary,
)
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads
from octavo.worker.models.base import EncoderDecoder, EncoderLayer
from octavo.worker.models.config import ModelConfig, Size, activation_named, register

_ENCODER_TOKENS = "model.encoder.embed_tokens"
_EMBEDDING_NAMES = ("model.decoder.embed_tokens", "model.shared", _ENCODER_TOKENS)
_QKV_NAMES = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_EPS = 1e-5


class BartLikeConfig(ModelConfig, kw_only=True):
    """For an encoder and a decoder whose sizes have BART's names, as Whisper's do."""

    architecture_suffix: ClassVar[str] = "ForConditionalGeneration"

    d_model: Size
    encoder_layers: Size
    decoder_layers: Size
    encoder_attention_heads: Size
    decoder_attention_heads: Size
    encoder_ffn_dim: Size
    decoder_ffn_dim: Size
    activation_function: str = "gelu"
    tie_word_embeddings: bool = True

    def check(self) -> None:
        activation_named(self.activation_function)
        if self.encoder_attention_heads != self.decoder_attention_heads:
            raise StartupError("config.json: encoder_attention_heads and decoder_attention_heads must be the same")

    @property
    def heads(self) -> tuple[int, int]:
        return self.decoder_attention_heads, self.decoder_attention_heads

    @property
    def pipeline_shape(self) -> tuple[int, int, int]:
        return self.encoder_layers, self.decoder_layers, self.d_model

    @property
    def encoder_activations(self) -> int:
        return 8 * self.d_model + 2 * self.encoder_ffn_dim


class BartConfig(BartLikeConfig, kw_only=True):
    max_position_embeddings: Size = 1024
    scale_embedding: bool = False

    @property
    def context(self) -> int:
        return self.max_position_embeddings


def _mlp(config: BartConfig, loader: Loader, inner_size: int) -> MLP:
    activation = activation_named(config.activation_function)
    return MLP(loader, config.d_model, inner_size, activation, None, names=("fc1", "fc2"), bias=True)


class BartEmbedding(Layer):
    def __init__(self, config: BartConfig, loader: Loader, tokens: VocabParallelEmbedding) -> None:
        self.tokens, self.scale = tokens, config.d_model**0.5 if config.scale_embedding else None
        self.positions = PositionEmbedding(loader, "embed_positions", config.context, config.d_model, offset=2)
        self.norm = LayerNorm(loader, "layernorm_embedding", config.d_model, _EPS)

    def forward(self, batch: Batch) -> Tensor:
        x = self.tokens(batch).mul_(self.scale) if self.scale else self.tokens(batch)
        return self.norm(x.add_(self.positions(batch)), batch)


class BartEncoderLayer(EncoderLayer):
    def __init__(self, config: BartConfig, loader: Loader, heads: Heads) -> None:
        size = config.d_model
        self.qkv_proj = QKVParallelLinear(loader, _QKV_NAMES, size, heads, bias=True)
        self.attn = EncoderAttention(heads)
        self.out_proj = RowParallelLinear(loader, "self_attn.out_proj", heads.size, size, heads.share, bias=True)
        self.attn_norm = LayerNorm(loader, "self_attn_layer_norm", size, _EPS)
        self.mlp = _mlp(config, loader, config.encoder_ffn_dim)
        self.final_norm = LayerNorm(loader, "final_layer_norm", size, _EPS)

    def store_kv(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn.store(self.qkv_proj(x, batch), batch)

    def forward(self, x: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        x = self.attn_norm(self.out_proj(self.attn(queries, batch), batch, residual=x), batch)
        return self.final_norm(self.mlp(x, batch), batch)


class BartDecoderLayer(Layer):
    def __init__(self, config: BartConfig, loader: Loader, heads: Heads) -> None:
        size, cross = config.d_model, loader.scope("encoder_attn")
        self.qkv_proj = QKVParallelLinear(loader, _QKV_NAMES, size, heads, bias=True)
        self.attn = Attention(heads)
        self.out_proj = RowParallelLinear(loader, "self_attn.out_proj", heads.size, size, heads.share, bias=True)
        self.attn_norm = LayerNorm(loader, "self_attn_layer_norm", size, _EPS)
        self.cross_attn = CrossAttention(cross, ["q_proj", "k_proj", "v_proj", "out_proj"], size, heads, bias=True)
        self.cross_norm = LayerNorm(loader, "encoder_attn_layer_norm", size, _EPS)
        self.mlp = _mlp(config, loader, config.decoder_ffn_dim)
        self.final_norm = LayerNorm(loader, "final_layer_norm", size, _EPS)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        attended = self.attn(self.qkv_proj(x, batch), batch)
        x = self.attn_norm(self.out_proj(attended, batch, residual=x), batch)
        x = self.cross_norm(self.cross_attn(x, batch), batch)
        return self.final_norm(self.mlp(x, batch), batch)


@register("bart", BartConfig)
class BartForConditionalGeneration(EncoderDecoder):
    def __init__(self, config: BartConfig, loader: Loader) -> None:
        sizes, tied = (config.vocab_size, config.d_model), config.tie_word_embeddings
        tokens, lm_head = load_vocabulary(
            loader, _EMBEDDING_NAMES, "lm_head", *sizes, tied=tied, bias="final_logits_bias"
        )
        heads = loader.shard.heads(*config.heads, config.d_model // config.decoder_attention_heads)
        encoder, decoder = loader.scope("model.encoder"), loader.scope("model.decoder")
        if loader.owns_first("model.encoder"):
            if not tied and loader.has(f"{_ENCODER_TOKENS}.weight"):
                encoder_tokens = VocabParallelEmbedding(loader, _ENCODER_TOKENS, *sizes)
            else:
                encoder_tokens = tokens.shared_as(loader, _ENCODER_TOKENS)
            self.embed_encoder_input = BartEmbedding(config, encoder, encoder_tokens)
            scopes = (encoder.scope(f"layers.{index}") for index in range(config.encoder_layers))
            self.encoder_layers = [BartEncoderLayer(config, own, heads) for own in scopes]
        self.decoder_embedding = BartEmbedding(config, decoder, tokens)
        layers: list[Layer] = [
            BartDecoderLayer(config, own, heads) for _, own in decoder.layers("layers", config.decoder_layers)
        ]
        super().__init__(tokens, layers, None, lm_head)

    def embed(self, batch: Batch) -> Tensor:
        return self.decoder_embedding(batch)
