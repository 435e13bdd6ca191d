"""T5 v1.0, T5 v1.1, Flan-T5 and mT5."""

from dataclasses import replace
from typing import Annotated, ClassVar

import msgspec

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Activation, AttentionRule, Norm
from octavo.worker.layers.buckets import distance_buckets
from octavo.worker.layers.handles import Attention
from octavo.worker.loading.loader import Loader
from octavo.worker.models.branches import Branch, CrossAttention, Mlp, Norms, SelfAttention
from octavo.worker.models.family import Family, Size, activation_named
from octavo.worker.models.layouts import AttentionLayers, MlpLayers
from octavo.worker.models.stacks import EncoderDecoder, Stack

_EMBEDDING_NAMES = ("decoder.embed_tokens", "shared", "encoder.embed_tokens")


class T5(Family, kw_only=True):
    generator: ClassVar[str] = "ForConditionalGeneration"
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
        self._activation()
        if 2 * self.relative_attention_max_distance <= self.relative_attention_num_buckets:
            raise StartupError("config.json: relative_attention_max_distance must be over half the number of buckets")

    @property
    def context(self) -> None:
        return None

    @property
    def heads(self) -> tuple[int, int]:
        return self.num_heads, self.num_heads

    @property
    def encoder_values(self) -> int:
        return 4 * (self.d_model + self.num_heads * self.d_kv + self.d_ff)

    def load(self, loader: Loader) -> EncoderDecoder:
        shape, tied = (self.vocab_size, self.d_model), self.tie_word_embeddings
        embedding, head = loader.vocabulary(_EMBEDDING_NAMES, "lm_head", *shape, tied=tied)
        loader.source.skip("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias")  # T5 never used it
        scale = self.d_model**-0.5 if self._scales_outputs() else 1.0
        final_norm = loader.adjusted_norm(
            "decoder.final_layer_norm", self.d_model, self.layer_norm_epsilon, scale=scale
        )
        encoder = Stack(loader.second_use(embedding, "encoder.embed_tokens"), self._encoder(loader))
        return EncoderDecoder(Stack(embedding, self._decoder(loader)), final_norm, head, encoder=encoder)

    def _scales_outputs(self) -> bool:
        return self.tie_word_embeddings if self.scale_decoder_outputs is None else self.scale_decoder_outputs

    def _encoder(self, loader: Loader) -> list[Branch]:
        attention = Attention(0, self._biased_rule(loader, "encoder", causal=False))
        branches: list[Branch] = []
        for layer in range(self.num_layers):
            name = f"encoder.block.{layer}.layer"
            last = self._norm(loader, "encoder.final_layer_norm") if layer + 1 == self.num_layers else None
            branches += [self._self_attention(loader, f"{name}.0", attention), self._mlp(loader, f"{name}.1", last)]
        return branches

    def _decoder(self, loader: Loader) -> list[Branch]:
        rule = self._biased_rule(loader, "decoder", causal=True)
        branches: list[Branch] = []
        for layer in range(self.num_decoder_layers or self.num_layers):
            name, across = f"decoder.block.{layer}.layer", Attention(layer, replace(rule, causal=False, bias=None))
            layers = self._layers(loader, f"{name}.1.EncDecAttention")
            norms = Norms(self._norm(loader, f"{name}.1.layer_norm"))
            branches += [
                self._self_attention(loader, f"{name}.0", Attention(layer, rule)),
                CrossAttention(norms, layers.separate("q"), layers.out("o"), across, layers.separate(None, "k", "v")),
                self._mlp(loader, f"{name}.2"),
            ]
        return branches

    def _biased_rule(self, loader: Loader, stack: str, causal: bool) -> AttentionRule:
        """A stack's first layer holds the bias for all of them. Scores are not scaled."""
        layers = self._layers(loader, f"{stack}.block.0.layer.0.SelfAttention")
        shape = (self.relative_attention_num_buckets, self.num_heads)
        buckets = distance_buckets(shape[0], self.relative_attention_max_distance, causal)
        bias = loader.position_bias(f"{layers.prefix}.relative_attention_bias", shape, buckets, layers.own.queries)
        return replace(layers.rule(1.0), causal=causal, bias=bias)

    def _self_attention(self, loader: Loader, name: str, attention: Attention) -> SelfAttention:
        layers, norms = self._layers(loader, f"{name}.SelfAttention"), Norms(self._norm(loader, f"{name}.layer_norm"))
        return SelfAttention(norms, layers.separate("q", "k", "v"), layers.out("o"), attention)

    def _mlp(self, loader: Loader, name: str, sum_norm: Norm | None = None) -> Mlp:
        layers = MlpLayers(loader, f"{name}.DenseReluDense", self.d_model, self.d_ff, self._activation())
        gated = self.feed_forward_proj.startswith("gated-") if self.is_gated_act is None else self.is_gated_act
        ups = ["wi_0", "wi_1"] if gated else ["wi"]
        return layers.separate(Norms(self._norm(loader, f"{name}.layer_norm"), sum=sum_norm), ups, "wo")

    def _layers(self, loader: Loader, name: str) -> AttentionLayers:
        return AttentionLayers(loader, name, self.d_model, *self.heads, self.d_kv)

    def _norm(self, loader: Loader, name: str) -> Norm:
        return loader.norm(name, self.d_model, self.layer_norm_epsilon)

    def _activation(self) -> Activation:
        named = self.dense_act_fn or self.feed_forward_proj
        return activation_named("gelu_new" if named == "gated-gelu" else named.removeprefix("gated-"))


class Mt5(T5, kw_only=True):
    unused: ClassVar[tuple[str, ...]] = ("scale_decoder_outputs",)

    vocab_size: Size = 250112
    d_ff: Size = 1024
    num_layers: Size = 8
    num_heads: Size = 6
    feed_forward_proj: str = "gated-gelu"

    def _scales_outputs(self) -> bool:
        return False
