"""BART: learned positions, and a LayerNorm after each branch."""

from dataclasses import replace
from typing import ClassVar

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Norm
from octavo.worker.layers.handles import Attention, Embedding
from octavo.worker.loading.loader import Loader
from octavo.worker.models.branches import Branch, CrossAttention, Norms, SelfAttention
from octavo.worker.models.family import Family, Size, activation_named
from octavo.worker.models.layouts import AttentionLayers, MlpLayers
from octavo.worker.models.stacks import EncoderDecoder, Stack

_ENCODER_TOKENS = "model.encoder.embed_tokens"
_EMBEDDING_NAMES = ("model.decoder.embed_tokens", "model.shared", _ENCODER_TOKENS)
# Each table of positions starts with two rows that no position uses.
_UNUSED_POSITIONS = 2


class Bart(Family, kw_only=True):
    generator: ClassVar[str] = "ForConditionalGeneration"

    d_model: Size
    encoder_layers: Size
    decoder_layers: Size
    encoder_attention_heads: Size
    decoder_attention_heads: Size
    encoder_ffn_dim: Size
    decoder_ffn_dim: Size
    max_position_embeddings: Size = 1024
    activation_function: str = "gelu"
    scale_embedding: bool = False
    tie_word_embeddings: bool = True

    def check(self) -> None:
        activation_named(self.activation_function)
        if self.encoder_attention_heads != self.decoder_attention_heads:
            raise StartupError("config.json: encoder_attention_heads and decoder_attention_heads must be the same")

    @property
    def context(self) -> int:
        return self.max_position_embeddings

    @property
    def heads(self) -> tuple[int, int]:
        return self.decoder_attention_heads, self.decoder_attention_heads

    @property
    def encoder_values(self) -> int:
        return 8 * self.d_model + 2 * self.encoder_ffn_dim

    def load(self, loader: Loader) -> EncoderDecoder:
        shape, tied = (self.vocab_size, self.d_model), self.tie_word_embeddings
        tokens, head = loader.vocabulary(_EMBEDDING_NAMES, "lm_head", *shape, tied=tied, head_bias="final_logits_bias")
        if not tied and loader.source.has(f"{_ENCODER_TOKENS}.weight"):
            encoder = self._stack(loader, "encoder", loader.embedding(_ENCODER_TOKENS, *shape, _ENCODER_TOKENS))
        else:
            encoder = self._stack(loader, "encoder", loader.second_use(tokens, _ENCODER_TOKENS))
        return EncoderDecoder(self._stack(loader, "decoder", tokens), None, head, encoder=encoder)

    def _stack(self, loader: Loader, side: str, tokens: Embedding) -> Stack:
        name, decodes, width = f"model.{side}", side == "decoder", self.d_model
        positions = loader.positions(f"{name}.embed_positions", self.context, width, _UNUSED_POSITIONS)
        embedding = replace(tokens, positions=positions, scale=width**0.5 if self.scale_embedding else 1.0)
        layers = range(self.decoder_layers if decodes else self.encoder_layers)
        branches = [one for layer in layers for one in self._block(loader, f"{name}.layers.{layer}", layer, decodes)]
        return Stack(embedding, branches, self._norm(loader, f"{name}.layernorm_embedding"))

    def _block(self, loader: Loader, name: str, layer: int, decodes: bool) -> list[Branch]:
        def after(part: str) -> Norms:
            return Norms(sum=self._norm(loader, f"{name}.{part}_layer_norm"))

        dim = self.d_model // self.decoder_attention_heads
        own = AttentionLayers(loader, f"{name}.self_attn", self.d_model, *self.heads, dim, has_bias=True)
        attention = Attention(layer if decodes else 0, replace(own.rule(), causal=decodes))
        qkv = own.separate("q_proj", "k_proj", "v_proj")
        branches: list[Branch] = [SelfAttention(after("self_attn"), qkv, own.out("out_proj"), attention)]
        if decodes:
            cross = replace(own, prefix=f"{name}.encoder_attn")
            query, kv = cross.separate("q_proj"), cross.separate(None, "k_proj", "v_proj")
            across = Attention(layer, replace(cross.rule(), causal=False))
            branches.append(CrossAttention(after("encoder_attn"), query, cross.out("out_proj"), across, kv))
        inner = self.decoder_ffn_dim if decodes else self.encoder_ffn_dim
        mlp = MlpLayers(loader, name, self.d_model, inner, activation_named(self.activation_function), has_bias=True)
        return [*branches, mlp.separate(after("final"), ["fc1"], "fc2")]

    def _norm(self, loader: Loader, name: str) -> Norm:
        return loader.norm(name, self.d_model, 1e-5, has_bias=True)
