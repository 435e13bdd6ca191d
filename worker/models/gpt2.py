"""GPT-2, and GPTBigCode (StarCoder), which is GPT-2 with one KV head."""

from typing import Any, ClassVar, Self

from octavo.worker.kernels.interface import AttentionRule
from octavo.worker.layers.handles import Attention
from octavo.worker.layers.sharding import Heads, scaled
from octavo.worker.loading.loader import Loader, Stored
from octavo.worker.models.decoder import Block, Decoder
from octavo.worker.models.family import Family, Size, activation_named


class Gpt2(Family, kw_only=True):
    transposed: ClassVar[bool] = True

    n_embd: Size
    n_layer: Size
    n_head: Size
    n_inner: Size | None = None
    n_positions: Size = 1024
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        family = super().read(config)
        activation_named(family.activation_function)
        return family

    @property
    def context(self) -> int:
        return self.n_positions

    @property
    def heads(self) -> tuple[int, int]:
        return self.n_head, self.n_head

    def load(self, loader: Loader) -> Decoder:
        embedding, head = loader.vocabulary(
            "transformer.wte",
            "lm_head",
            self.vocab_size,
            self.n_embd,
            tied=self.tie_word_embeddings,
            positions=("transformer.wpe", self.n_positions),
        )
        blocks = [self._block(loader, layer) for layer in range(self.n_layer)]
        final_norm = loader.norm("transformer.ln_f", self.n_embd, self.layer_norm_epsilon, has_bias=True)
        return Decoder(embedding, blocks, final_norm, head, activation_named(self.activation_function), gated=False)

    def _block(self, loader: Loader, layer: int) -> Block:
        name, width, inner = f"transformer.h.{layer}", self.n_embd, self.n_inner or 4 * self.n_embd
        (heads, kv_heads), dim = self.heads, width // self.n_head
        own, features = loader.shard.heads(heads, kv_heads), loader.shard.features(inner)

        def stored(part: str, inputs: int, outputs: int) -> Stored:
            return Stored(f"{name}.{part}", inputs, outputs, has_bias=True, transposed=self.transposed)

        qkv = stored("attn.c_attn", width, (heads + 2 * kv_heads) * dim)
        scale = (dim**-0.5 if self.scale_attn_weights else 1.0) / (
            layer + 1 if self.scale_attn_by_inverse_layer_idx else 1
        )
        return Block(
            attention_norm=loader.norm(f"{name}.ln_1", width, self.layer_norm_epsilon, has_bias=True),
            qkv=loader.split_outputs([(qkv, scaled(span, dim)) for span in self._qkv_heads(own)]),
            attention=Attention(layer, AttentionRule(len(own.queries), len(own.kv), dim, scale)),
            out=loader.split_inputs(stored("attn.c_proj", width, width), scaled(own.queries, dim)),
            mlp_norm=loader.norm(f"{name}.ln_2", width, self.layer_norm_epsilon, has_bias=True),
            up=loader.split_outputs([(stored("mlp.c_fc", width, inner), features)]),
            down=loader.split_inputs(stored("mlp.c_proj", inner, width), features),
        )

    def _qkv_heads(self, own: Heads) -> list[range]:
        """Where this rank's query, key and value heads lie among the heads of `c_attn`."""
        heads, kv_heads = self.heads
        return [own.queries, scaled(own.kv, 1, heads), scaled(own.kv, 1, heads + kv_heads)]


class GptBigCode(Gpt2, kw_only=True):
    transposed: ClassVar[bool] = False

    activation_function: str = "gelu_pytorch_tanh"
    multi_query: bool = True

    @property
    def heads(self) -> tuple[int, int]:
        return self.n_head, 1 if self.multi_query else self.n_head

    def _qkv_heads(self, own: Heads) -> list[range]:
        if self.multi_query:
            return super()._qkv_heads(own)
        # Without multi-query, each head's query, key and value lie together.
        return [range(3 * head + part, 3 * head + part + 1) for part in range(3) for head in own.queries]
