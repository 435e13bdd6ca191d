"""BERT, and the encoders that share its outline: DistilBERT, RoBERTa, XLM-R and MPNet."""

from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Ints
from octavo.worker.layers import MLP, Batch, Layer, QKVParallelLinear, RowParallelLinear, VocabParallelEmbedding
from octavo.worker.layers.attention import BidirectionalAttention
from octavo.worker.layers.heads import HeadLayer, head_linear
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads
from octavo.worker.models.config import Size, activation_named
from octavo.worker.models.encoder import Encoder, EncoderConfig, layer_norm, register_encoder
from octavo.worker.models.t5 import distance_buckets


class Names(NamedTuple):
    """The modules of a family's layers."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    mlp_norm: str = "output.LayerNorm"


class BertConfig(EncoderConfig, kw_only=True):
    base_name: ClassVar[str] = "bert"
    head_names: ClassVar[tuple[str, ...]] = (
        *("pooler", "classifier", "pre_classifier", "qa_outputs"),
        *("cls", "lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector"),
    )
    names: ClassVar[Names] = Names()

    vocab_size: Size = 30522
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    type_vocab_size: int = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    def check(self) -> None:
        super().check()
        activation_named(self.hidden_act)
        if self.is_decoder:
            raise StartupError("config.json: is_decoder is true, and this family is supported only as an encoder")

    @property
    def padding_id(self) -> int | None:
        """Set for a family in which this token takes no position, and the others' begin after its number."""
        return None

    @property
    def context(self) -> int:
        return self.max_position_embeddings - (0 if self.padding_id is None else self.padding_id + 1)

    def position_bias(self, loader: Loader, heads: Heads) -> Tensor | None:
        return None

    def classifier(self, loader: Loader, labels: int) -> list[HeadLayer]:
        size = self.hidden_size
        pooler = head_linear(self.base(loader), "pooler.dense", size, size)
        return [pooler, torch.tanh, head_linear(loader, "classifier", size, labels)]


class DistilBertConfig(BertConfig, kw_only=True):
    base_name: ClassVar[str] = "distilbert"
    names: ClassVar[Names] = Names(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        "sa_layer_norm",
        ("ffn.lin1", "ffn.lin2"),
        "output_layer_norm",
    )
    other_names: ClassVar[dict[str, str]] = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "activation": "hidden_act",
    }
    unused_fields: ClassVar[tuple[str, ...]] = ("layer_norm_eps", "type_vocab_size")

    num_hidden_layers: Size = 6

    def __post_init__(self) -> None:
        self.layer_norm_eps, self.type_vocab_size = 1e-12, 0

    def classifier(self, loader: Loader, labels: int) -> list[HeadLayer]:
        size = self.hidden_size
        inner = head_linear(loader, "pre_classifier", size, size)
        return [inner, torch.relu, head_linear(loader, "classifier", size, labels)]


class RobertaConfig(BertConfig, kw_only=True):
    base_name: ClassVar[str] = "roberta"

    vocab_size: Size = 50265
    pad_token_id: int = 1

    @property
    def padding_id(self) -> int:
        return self.pad_token_id

    def classifier(self, loader: Loader, labels: int) -> list[HeadLayer]:
        size, own = self.hidden_size, loader.scope("classifier")
        return [head_linear(own, "dense", size, size), torch.tanh, head_linear(own, "out_proj", size, labels)]


class XLMRobertaConfig(RobertaConfig, kw_only=True):
    vocab_size: Size = 30522


class MPNetConfig(RobertaConfig, kw_only=True):
    base_name: ClassVar[str] = "mpnet"
    names: ClassVar[Names] = Names(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    unused_fields: ClassVar[tuple[str, ...]] = ("pad_token_id", "type_vocab_size")

    vocab_size: Size = 30527
    relative_attention_num_buckets: Size = 32

    def __post_init__(self) -> None:
        self.pad_token_id, self.type_vocab_size = 1, 0

    def position_bias(self, loader: Loader, heads: Heads) -> Tensor:
        """As in T5's encoder. `transformers` uses 32 buckets over 128 positions, whatever the table's size."""
        distances = torch.arange(-128, 129)
        buckets = distance_buckets(distances.abs(), 16, 128) + (distances > 0) * 16
        table = loader.view("encoder.relative_attention_bias.weight", self.relative_attention_num_buckets, heads.count)
        return loader.place([table[buckets, heads.queries.start : heads.queries.stop].t()], dtype=torch.float32)


class BertEmbeddings(Layer):
    """Each token type has its own copy of the positions, with that type's vector added, so one lookup gives both."""

    def __init__(self, config: BertConfig, loader: Loader) -> None:
        size, self.padding_id, self.type_rows = config.hidden_size, config.padding_id, config.max_position_embeddings
        self.tokens = VocabParallelEmbedding(loader, "word_embeddings", config.vocab_size, size)
        copies = [loader.view("position_embeddings.weight", self.type_rows, size)]
        if config.type_vocab_size:
            types = loader.view("token_type_embeddings.weight", config.type_vocab_size, size)
            copies = [copies[0].float() + own for own in types[:2]]
        self.table = loader.place(copies)
        self.norm = layer_norm(loader, "LayerNorm", size, config.layer_norm_eps)
        loader.source.skip(f"{loader.prefix}position_ids", f"{loader.prefix}token_type_ids")

    def rows(self, token_ids: Ints, second_segment: int | None) -> Ints:
        rows = np.arange(len(token_ids), dtype=np.int32)
        if self.padding_id is not None:
            counts = token_ids != self.padding_id
            rows = (counts.cumsum() * counts + self.padding_id).astype(np.int32)
        if second_segment is not None and len(self.table) > self.type_rows:
            rows[second_segment:] += self.type_rows
        return rows

    def forward(self, batch: Batch) -> Tensor:
        positions = batch.kernels.embed(self.table, batch.positions, batch.dtype, None)
        return self.norm(self.tokens(batch).add_(positions), batch)


class BertLayer(Layer):
    def __init__(self, config: BertConfig, loader: Loader, heads: Heads, bias: Tensor | None) -> None:
        size, eps, names = config.hidden_size, config.layer_norm_eps, config.names
        self.qkv_proj = QKVParallelLinear(loader, names.qkv, size, heads, bias=True)
        self.attn = BidirectionalAttention(heads, bias=bias)
        self.out_proj = RowParallelLinear(loader, names.out, heads.size, size, heads.share, bias=True)
        self.attn_norm = layer_norm(loader, names.attention_norm, size, eps)
        activation = activation_named(config.hidden_act)
        self.mlp = MLP(loader, size, config.intermediate_size, activation, None, names=names.mlp, bias=True)
        self.mlp_norm = layer_norm(loader, names.mlp_norm, size, eps)

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out_proj(self.attn(self.qkv_proj(x, batch), batch), batch, residual=x)

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.mlp_norm(self.mlp(self.attn_norm(x, batch), batch), batch)


@register_encoder("bert", BertConfig)
@register_encoder("distilbert", DistilBertConfig)
@register_encoder("mpnet", MPNetConfig)
@register_encoder("roberta", RobertaConfig)
@register_encoder("xlm-roberta", XLMRobertaConfig)
class BertModel(Encoder):
    def __init__(self, config: BertConfig, loader: Loader) -> None:
        heads = loader.shard.heads(*config.heads, config.hidden_size // config.num_attention_heads)
        self.embeddings, bias = BertEmbeddings(config, loader.scope("embeddings")), config.position_bias(loader, heads)
        scopes = (loader.scope(f"{config.names.layers}.{index}") for index in range(config.num_hidden_layers))
        self.layers = [BertLayer(config, own, heads, bias) for own in scopes]

    def positions(self, token_ids: Ints, second_segment: int | None) -> Ints:
        return self.embeddings.rows(token_ids, second_segment)

    def forward(self, batch: Batch) -> Tensor:
        x = self.embeddings(batch)
        for layer in self.layers[:-1]:
            x = layer.feed_forward(layer.attend(x, batch), batch)
        return self.layers[-1].attend(x, batch)

    def final_states(self, batch: Batch, x: Tensor) -> Tensor:
        return self.layers[-1].feed_forward(x, batch)
