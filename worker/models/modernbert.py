"""ModernBERT: an encoder with RoPE, gated MLPs, norms before each block, and local attention in most layers."""

from functools import partial
from typing import Any, ClassVar, Literal, Self

from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels import reference
from octavo.worker.layers import (
    MLP,
    Batch,
    Layer,
    LayerNorm,
    QKVParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from octavo.worker.layers.attention import BidirectionalAttention
from octavo.worker.layers.heads import HeadLayer, head_linear, head_norm
from octavo.worker.layers.rope import ROPE_TABLES, Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import Size, activation_named
from octavo.worker.models.encoder import Encoder, EncoderConfig, register_encoder


class ModernBertConfig(EncoderConfig, kw_only=True):
    base_name: ClassVar[str] = "model"
    head_names: ClassVar[tuple[str, ...]] = ("head", "decoder", "classifier")

    vocab_size: Size = 50368
    intermediate_size: Size = 1152
    num_hidden_layers: Size = 22
    max_position_embeddings: Size = 8192
    hidden_activation: str = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    classifier_activation: str = "gelu"
    # A local layer's query sees half this many keys on each side.
    local_attention: Size = 128
    global_attn_every_n_layers: Size = 3
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    global_rope_theta: float = 160_000.0
    local_rope_theta: float | None = 10_000.0
    parsed_ropes: dict[str, Rope] = {}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        config = super().read(stored)
        tables, local = {name: stored.get(name) for name in ROPE_TABLES}, config.local_rope_theta
        thetas = {"full_attention": config.global_rope_theta, "sliding_attention": local or config.global_rope_theta}
        for kind, theta in thetas.items():
            config.parsed_ropes[kind] = read_rope(tables, config.context, {"rope_theta": theta}, kind)
        if any(rope.rescale_past for rope in config.parsed_ropes.values()):
            raise StartupError("config.json: LongRoPE is not supported in an encoder")
        return config

    def check(self) -> None:
        super().check()
        activation_named(self.hidden_activation)
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise StartupError(f"config.json: layer_types must have {self.num_hidden_layers} entries")

    def layer_type(self, index: int) -> str:
        if self.layer_types:
            return self.layer_types[index]
        return "sliding_attention" if index % self.global_attn_every_n_layers else "full_attention"

    @property
    def keys_read(self) -> set[str]:
        return (super().keys_read | ROPE_TABLES) - {"parsed_ropes"}

    @property
    def context_limit_reason(self) -> str:
        return "an encoder is not run past it"

    def classifier(self, loader: Loader, labels: int) -> list[HeadLayer]:
        size, activation = self.hidden_size, activation_named(self.classifier_activation)
        return [
            head_linear(loader, "head.dense", size, size, self.classifier_bias),
            lambda x: reference.KERNELS.activate(x, activation, False),
            head_norm(loader, "head.norm", size, self.norm_eps, self.norm_bias),
            head_linear(loader, "classifier", size, labels),
        ]


def _norm(config: ModernBertConfig, loader: Loader, name: str) -> LayerNorm:
    names = ("weight", "bias" if config.norm_bias else None)
    return LayerNorm(loader, name, config.hidden_size, config.norm_eps, names)


class ModernBertAttention(Layer):
    def __init__(self, config: ModernBertConfig, loader: Loader, index: int) -> None:
        size, kind, bias = config.hidden_size, config.layer_type(index), config.attention_bias
        heads = loader.shard.heads(*config.heads, size // config.num_attention_heads)
        window = config.local_attention // 2 + 1 if kind == "sliding_attention" else 0
        # The first layer follows the embedding's norm, and has none of its own.
        self.norm = _norm(config, loader, "attn_norm") if index else None
        self.qkv_proj = QKVParallelLinear(loader, "attn.Wqkv", size, heads, bias=bias)
        self.attn = BidirectionalAttention(heads, rope=config.parsed_ropes[kind], window=window)
        self.out_proj = RowParallelLinear(loader, "attn.Wo", heads.size, size, heads.share, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out_proj(self.attn(self.qkv_proj(x, batch, norm=self.norm), batch), batch, residual=x)


@register_encoder("modernbert", ModernBertConfig)
class ModernBertModel(Encoder):
    def __init__(self, config: ModernBertConfig, loader: Loader) -> None:
        size, activation = config.hidden_size, activation_named(config.hidden_activation)
        mlp = partial(MLP, names=("mlp.Wi", "mlp.Wo"), fused_gate=True, bias=config.mlp_bias)
        self.tokens = VocabParallelEmbedding(loader, "embeddings.tok_embeddings", config.vocab_size, size)
        self.embedding_norm = _norm(config, loader, "embeddings.norm")
        self.layers: list[Layer] = []
        for index in range(config.num_hidden_layers):
            own = loader.scope(f"layers.{index}")
            self.layers.append(ModernBertAttention(config, own, index))
            self.layers.append(mlp(own, size, config.intermediate_size, activation, _norm(config, own, "mlp_norm")))
        self.final_norm = _norm(config, loader, "final_norm")

    def forward(self, batch: Batch) -> Tensor:
        x = self.embedding_norm(self.tokens(batch), batch)
        for layer in self.layers[:-1]:
            x = layer(x, batch)
        return x

    def final_states(self, batch: Batch, x: Tensor) -> Tensor:
        return self.final_norm(self.layers[-1](x, batch), batch)
