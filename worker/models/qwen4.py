"""Qwen4: Qwen3.5 with several residual streams (hyper-connections), and an indexer that makes its attention sparse.

The one with experts may also add an embedding of n-grams to the streams before some layers, which it calls PLE.
"""

import math
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import KeyBudget
from octavo.worker.layers import (
    MLP,
    Batch,
    CausalConv,
    ColumnParallelLinear,
    FusedMoE,
    Gate,
    Indexer,
    Layer,
    Linear,
    Router,
    load_vocabulary,
)
from octavo.worker.layers.gated_delta_net import GatedDeltaNet
from octavo.worker.layers.linear import merge
from octavo.worker.layers.ngram_embedding import NgramEmbedding, primes_from
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.stored import StoredLinear
from octavo.worker.models.base import CausalLM
from octavo.worker.models.config import Size, register
from octavo.worker.models.mixtral import check_expert_counts
from octavo.worker.models.qwen3_5 import GatedAttention, Qwen35Config, delta_net, zero_centered_norm

AtLeastTwo = Annotated[int, msgspec.Meta(ge=2)]


class Qwen4Config(Qwen35Config, kw_only=True):
    is_batch_invariant: ClassVar[bool] = False

    num_key_value_heads: Size | None = 2
    # Published checkpoints call the layers that have an indexer "full_attention".
    layer_types: list[Literal["linear_attention", "full_attention", "indexed_attention"]] | None = None  # type: ignore[assignment]
    hc_count: AtLeastTwo = 4
    hc_lowrank: Size = 320
    indexer_n_heads: Size = 16
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Size = 256
    indexer_budget: Size = 2048
    indexer_compress_ratio: Size = 4

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        rope = read_rope(stored, self.max_position_embeddings, {"partial_rotary_factor": 1.0})
        if rope.rescale_past:
            raise StartupError("config.json: Qwen4 with the RoPE type 'longrope' is not supported")
        if int(self.head_size * rope.partial_rotary_factor) > self.indexer_head_dim:
            raise StartupError("config.json: indexer_head_dim is less than the part of a head that RoPE rotates")
        return rope

    def listed_layers(self) -> list[str]:
        return [name.replace("indexed", "full") for name in super().listed_layers()]

    @property
    def stage_width(self) -> int:
        return self.hc_count * self.hidden_size

    def check(self) -> None:
        super().check()
        if self.indexer_budget % self.indexer_compress_ratio:
            raise StartupError("config.json: indexer_budget must be a multiple of indexer_compress_ratio")


class Qwen4MoeConfig(Qwen4Config, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("mlp_bias", "intermediate_size")

    intermediate_size: Size = 1
    indexer_n_heads: Size = 4
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    # These layers are numbered from 1.
    ple_layer_ids: list[Size] | None = None
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: AtLeastTwo = 4
    ngram_size: AtLeastTwo = 3
    heads_per_ngram: Size = 8
    ngram_vocab_size_base: Size = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    seed: int = 1234
    eos_token_id: int | list[int] | None = None

    def check(self) -> None:
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.num_experts)
        if self.ple_layer_ids and self.eos_token_id in (None, []):
            raise StartupError("config.json: ple_layer_ids needs an eos_token_id, at which n-grams end")
        if self.ple_layer_ids and (self.ple_embed_dim or self.hidden_size) % self.ngram_heads:
            raise StartupError(f"config.json: ple_embed_dim must be a multiple of the {self.ngram_heads} n-gram heads")

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram


class StreamNorm(Layer):
    """An RMSNorm of each residual stream, with a zero-centred weight."""

    def __init__(self, config: Qwen4Config, loader: Loader, name: str) -> None:
        self._size, self._eps = config.hidden_size, config.rms_norm_eps
        self._gain = loader.tensor(f"{name}.weight", config.hc_count * self._size, dtype=torch.float32).add_(1)

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        normed = torch.rms_norm(streams.float().unflatten(1, (-1, self._size)), [self._size], None, self._eps)
        return (normed.flatten(1) * self._gain).to(batch.dtype)


class HyperConnection(Layer):
    """Mixes the streams into the input of a `block`, and adds its output to each with a weight of its own.

    Without a block it returns the mix. It is whole on every rank.
    """

    def __init__(self, config: Qwen4Config, loader: Loader, block: "Block | None") -> None:
        self.block, self._count, self._rank = block, config.hc_count, config.hc_lowrank
        size, outputs = self._count * config.hidden_size, {"input_mix_weight_down": self._rank}
        outputs |= {"block_inject_weight": self._count} if block else {}
        stored = [StoredLinear(loader.prefix + name, size, width, sensitive=True) for name, width in outputs.items()]
        self.hc_norm = StreamNorm(config, loader, "hc_norm")
        self.down = Linear(*merge(loader, [(one, range(one.outputs)) for one in stored]))
        self.up, self.gate = ColumnParallelLinear(loader, "input_mix_weight_up", self._rank, size), Gate("sigmoid")

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        normed = self.hc_norm(streams, batch)
        low = self.down(normed, batch).div_(self._count)
        gated = self.gate(normed, self.up(functional.silu(low[:, : self._rank]), batch), batch)
        mixed = torch.unflatten(gated, 1, (self._count, -1)).mean(dim=1)
        if not self.block:
            return mixed
        output, weights = self.block.output(mixed, batch)[:, None], low[:, self._rank :, None].sigmoid()
        return torch.unflatten(streams, 1, (self._count, -1)).addcmul_(output, weights, value=2).flatten(1)


class SparseAttention(GatedAttention):
    """Its indexer chooses groups of neighbouring keys."""

    def __init__(self, config: Qwen4Config, loader: Loader) -> None:
        super().__init__(config, loader, None)
        own, heads, dim = loader.scope("self_attn.indexer"), config.indexer_n_heads, config.indexer_head_dim
        self.index_qk_proj = ColumnParallelLinear(own, "index_qk_proj", config.hidden_size, (heads + 1) * dim)
        k_norm, q_norm = (zero_centered_norm(config, own, f"{name}_layernorm", dim) for name in "kq")
        budget = KeyBudget(config.indexer_budget, config.indexer_compress_ratio)
        self.indexer = Indexer(self.attn, heads, budget, k_norm, q_norm)

    def output(self, x: Tensor, batch: Batch) -> Tensor:
        projected, dim = self.index_qk_proj(x, batch), self.indexer.params.head_dim
        return self.mix(x, batch, selected=self.indexer.select(projected[:, :-dim], projected[:, -dim:], None, batch))


Block = GatedDeltaNet | SparseAttention | MLP | FusedMoE


def _hash_multipliers(config: Qwen4MoeConfig, loader: Loader, number: int) -> Tensor:
    """The checkpoint's, or else odd numbers from SplitMix64 that are small enough for no product to overflow."""
    if loader.has("layer_multipliers"):
        stored = loader.source.stored(name := f"{loader.prefix}layer_multipliers")
        if stored.dtype != torch.int64 or stored.shape != (config.ngram_size,):
            raise StartupError(f"the tensor {name} must hold {config.ngram_size} integers of 64 bits")
        return stored
    multipliers = []
    for place in range(config.ngram_size):
        value = config.seed + 10007 * number + 0x9E3779B97F4A7C15 * (place + 2)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            value %= 2**64
            value = (value ^ value >> shift) * factor
        multipliers.append(value % ((2**63 - 1) // config.vocab_size // 2) * 2 + 1)
    return torch.tensor(multipliers)


class PerLayerEmbedding(Layer):
    """Adds the n-grams' value to each stream, as far as the stream agrees with their key. It is the `number`-th."""

    def __init__(self, config: Qwen4MoeConfig, loader: Loader, number: int) -> None:
        size, heads, eos, own = (
            config.hidden_size,
            config.ngram_heads,
            config.eos_token_id,
            loader.scope("ple_embedding"),
        )
        assert eos is not None
        head_rows = primes_from(config.ngram_vocab_size_base, (number + 1) * heads)[-heads:]
        rows = sum(head_rows) + -sum(head_rows) % config.make_ngram_vocab_size_divisible_by
        width, streams, multipliers = (
            config.ple_embed_dim or size,
            config.hc_count * size,
            _hash_multipliers(config, own, number),
        )
        self.embedding = NgramEmbedding(
            own, multipliers, head_rows, rows, width // heads, eos if isinstance(eos, int) else eos[0]
        )
        self.key_proj = ColumnParallelLinear(loader, "key_proj", width, streams)
        self.value_proj = ColumnParallelLinear(loader, "value_proj", width, size)
        self.norm_key, self.norm_query, self.norm_conv = (
            StreamNorm(config, loader, f"norm_{name}") for name in ("key", "query", "conv")
        )
        taps, dilation = config.ple_conv_kernel_size, config.ngram_size
        self.conv = CausalConv(loader, "conv1d", streams, taps, range(streams), activation="silu", dilation=dilation)

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        embedded, size = self.embedding(batch), self.value_proj.outputs
        products = self.norm_key(self.key_proj(embedded, batch), batch) * self.norm_query(streams, batch)
        scores = torch.unflatten(products, 1, (-1, size)).sum(dim=2, keepdim=True) / math.sqrt(size)
        gates = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid()
        values = (gates * self.value_proj(embedded, batch)[:, None]).flatten(1)
        return streams + (values + self.conv(self.norm_conv(values, batch), batch=batch))


@register("qwen4_text", Qwen4Config)
class Qwen4ForCausalLM(CausalLM):
    def __init__(self, config: Qwen4Config, loader: Loader) -> None:
        sizes, tied = (config.vocab_size, config.hidden_size), config.tie_word_embeddings
        embed_tokens, lm_head = load_vocabulary(loader, ["model.embed_tokens"], "lm_head", *sizes, tied=tied)
        self._streams, layers = config.hc_count, []
        for index, own in loader.layers("model.layers", config.num_hidden_layers):
            layers += self.decoder_layer(config, own, index)
        if loader.stage.is_last:
            layers.append(HyperConnection(config, loader.scope("model.hyper_connection_mixer"), None))
        else:
            loader.source.skip("model.hyper_connection_mixer")
        super().__init__(embed_tokens, layers, None, lm_head)
        loader.source.skip("mtp")

    def embed(self, batch: Batch) -> Tensor:
        return self.embed_tokens(batch).repeat(1, self._streams)

    def decoder_layer(self, config: Any, loader: Loader, index: int) -> list[Layer]:
        mixer = SparseAttention(config, loader) if config.attends(index) else delta_net(config, loader, None)
        return [
            HyperConnection(config, loader.scope("attn_hyper_connection"), mixer),
            HyperConnection(config, loader.scope("mlp_hyper_connection"), self.mlp(config, loader.scope("mlp"))),
        ]

    def mlp(self, config: Any, loader: Loader) -> Block:
        return MLP(loader, config.hidden_size, config.intermediate_size, config.activation, None)


@register("qwen4_moe_text", Qwen4MoeConfig)
class Qwen4MoeForCausalLM(Qwen4ForCausalLM):
    def decoder_layer(self, config: Qwen4MoeConfig, loader: Loader, index: int) -> list[Layer]:
        layers, listed = super().decoder_layer(config, loader, index), sorted(set(config.ple_layer_ids or ()))
        if index + 1 in listed:
            layers.insert(0, PerLayerEmbedding(config, loader.scope("ple"), listed.index(index + 1)))
        return layers

    def mlp(self, config: Qwen4MoeConfig, loader: Loader) -> Block:
        size, counts = config.hidden_size, (config.num_experts, config.num_experts_per_tok)
        router = Router(loader, "gate", size, *counts, renormalize=config.norm_topk_prob)
        shared = MLP(
            loader.scope("shared_expert"), size, config.shared_expert_intermediate_size, config.activation, None
        )
        sizes = (size, config.moe_intermediate_size)
        return FusedMoE(
            loader, *sizes, config.activation, None, router, shared=shared, shared_gate="shared_expert_gate"
        )
