"""Qwen3.5 and its successors: a gated delta net in most layers, and attention with an output gate in the rest."""

from typing import Any, ClassVar, Literal

from torch import Tensor

from octavo.worker.layers import MLP, Attention, Batch, Gate, Layer, Linear, RMSNorm, RowParallelLinear
from octavo.worker.layers.gated_delta_net import GatedDeltaNet
from octavo.worker.layers.linear import merge
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads, Shard, scaled
from octavo.worker.loader.stored import StoredLinear
from octavo.worker.models.config import DecoderConfig, Size, register
from octavo.worker.models.hybrid import HybridConfig
from octavo.worker.models.llama import LlamaForCausalLM


class Qwen35Config(HybridConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("mlp_bias",)

    hidden_act: Literal["silu", "swish"] = "silu"
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    # Published configs have these. `transformers` reads the first only for Qwen4, and vLLM reads both.
    output_gate_type: Literal["sigmoid", "silu", "swish"] | None = None
    attn_output_gate: Literal[True] = True

    def read_rope(self, stored: dict[str, Any]) -> Rope:
        return read_rope(stored, self.max_position_embeddings, {"partial_rotary_factor": 0.25})

    def listed_layers(self) -> list[str]:
        usual = ["linear_attention"] * (self.full_attention_interval - 1) + ["full_attention"]
        return [*(self.layer_types or (usual[layer % len(usual)] for layer in range(self.num_hidden_layers)))]

    def recurrent_heads(self, shard: Shard) -> Heads:
        return shard.heads(self.linear_num_value_heads, self.linear_num_key_heads, self.linear_value_head_dim)


def zero_centered_norm(config: DecoderConfig, loader: Loader, name: str, size: int | None = None) -> RMSNorm:
    return RMSNorm(loader, name, size or config.hidden_size, config.rms_norm_eps, offset=1.0)


def delta_net(
    config: Qwen35Config, loader: Loader, norm: RMSNorm | None, layer_class: type[GatedDeltaNet] = GatedDeltaNet
) -> GatedDeltaNet:
    return layer_class(
        loader.scope("linear_attn"),
        config.hidden_size,
        config.recurrent_heads(loader.shard),
        config.linear_key_head_dim,
        config.linear_conv_kernel_dim,
        config.rms_norm_eps,
        norm,
        "sigmoid" if config.output_gate_type == "sigmoid" else "silu",
    )


class GatedAttention(Layer):
    """The checkpoint's `q_proj` holds each head's query, and then its gate."""

    def __init__(self, config: Qwen35Config, loader: Loader, norm: RMSNorm | None) -> None:
        size, bias, own = config.hidden_size, config.attention_bias, loader.scope("self_attn")
        heads = loader.shard.heads(*config.heads, config.head_size)
        q_proj = StoredLinear(f"{own.prefix}q_proj", size, 2 * heads.size, bias)
        halves = [range(2 * head + half, 2 * head + half + 1) for half in (1, 0) for head in heads.queries]
        parts = [(q_proj, scaled(half, heads.dim)) for half in halves]
        parts += [
            (StoredLinear(f"{own.prefix}{name}_proj", size, heads.kv_size, bias), heads.kv_share) for name in "kv"
        ]
        q_norm, k_norm = (zero_centered_norm(config, own, name, heads.dim) for name in ("q_norm", "k_norm"))
        self.input_layernorm = norm
        self.gate_qkv_proj = Linear(*merge(own, parts))
        self.attn = Attention(heads, rope=config.rope, qk_norms=(q_norm, k_norm))
        self.gate = Gate("sigmoid")
        self.o_proj = RowParallelLinear(own, "o_proj", heads.size, size, heads.share, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.mix(x, batch, residual=x)

    def mix(self, x: Tensor, batch: Batch, residual: Tensor | None = None, selected: Tensor | None = None) -> Tensor:
        projected, width = self.gate_qkv_proj(x, batch, norm=self.input_layernorm), self.o_proj.inputs
        gate, qkv = projected[:, :width], projected[:, width:]
        return self.o_proj(self.gate(self.attn(qkv, batch, selected), gate, batch), batch, residual=residual)


@register("qwen3_5_text", Qwen35Config)
class Qwen35ForCausalLM(LlamaForCausalLM):
    delta_net_class = GatedDeltaNet

    def __init__(self, config: Qwen35Config, loader: Loader) -> None:
        super().__init__(config, loader)
        loader.source.skip("mtp")

    def decoder_layer(self, config: Qwen35Config, loader: Loader, index: int) -> list[Layer]:
        norm = zero_centered_norm(config, loader, "input_layernorm")
        mixer = (
            GatedAttention(config, loader, norm)
            if config.attends(index)
            else delta_net(config, loader, norm, self.delta_net_class)
        )
        norm = zero_centered_norm(config, loader, "post_attention_layernorm")
        return [mixer, self.mlp(config, loader.scope("mlp"), norm, index)]

    def mlp(self, config: Any, loader: Loader, norm: RMSNorm, index: int) -> Layer:
        return MLP(loader, config.hidden_size, config.intermediate_size, config.activation, norm)

    def final_norm(self, config: Qwen35Config, loader: Loader) -> RMSNorm:
        return zero_centered_norm(config, loader, "model.norm")
