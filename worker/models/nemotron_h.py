"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba2, attention without positions, an MLP or experts."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Activation
from octavo.worker.layers import MLP, Attention, FusedMoE, Layer, RMSNorm, Router, load_vocabulary
from octavo.worker.layers.mamba2 import Mamba2, StepLimits
from octavo.worker.layers.rope import ROPE_KEYS
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads, Shard
from octavo.worker.models.base import CausalLM
from octavo.worker.models.config import Size, activation_named, register
from octavo.worker.models.hybrid import AttentionBlock, HybridConfig
from octavo.worker.models.mixtral import check_expert_counts

_BlockType = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_MLP_NAMES = ("up_proj", "down_proj")


class NemotronHConfig(HybridConfig, kw_only=True):
    unused_fields: ClassVar[tuple[str, ...]] = ("hidden_act", "rms_norm_eps", "attention_bias")
    other_names: ClassVar[dict[str, str]] = {
        "layer_types": "layers_block_type",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
    }

    layers_block_type: list[_BlockType] | None = None
    hybrid_override_pattern: Annotated[str, Meta(pattern=r"^[M*E-]*$")] = ""
    num_hidden_layers: Size = 1
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    layer_norm_epsilon: float = 1e-5
    mlp_hidden_act: str = "relu2"
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    n_groups: Size = 8
    conv_kernel: Size = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_limit: StepLimits | None = None
    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool = True
    n_group: Size = 1
    topk_group: Size = 1

    def check(self) -> None:
        if not (layers := self.listed_layers()):
            raise StartupError("config.json must have layers_block_type or hybrid_override_pattern")
        self.num_hidden_layers = len(layers)
        super().check()
        check_expert_counts(self.num_experts_per_tok, self.n_routed_experts)

    def listed_layers(self) -> list[str]:
        return [*(self.layers_block_type or map(_LETTERS.__getitem__, self.hybrid_override_pattern))]

    def recurrent_heads(self, shard: Shard) -> Heads:
        return shard.heads(self.mamba_num_heads, self.n_groups, self.mamba_head_dim)

    @property
    def activation(self) -> Activation:
        return activation_named(self.mlp_hidden_act)

    @property
    def keys_read(self) -> set[str]:
        return super().keys_read - ROPE_KEYS - {"num_hidden_layers"}


def _experts(config: NemotronHConfig, loader: Loader, norm: RMSNorm) -> FusedMoE:
    size, activation, bias = config.hidden_size, config.activation, config.mlp_bias
    router = Router(
        *(loader, "gate", size, config.n_routed_experts, config.num_experts_per_tok),
        scoring="sigmoid",
        renormalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
        correction_bias="gate.e_score_correction_bias",
        float32=True,
    )
    shared_size = config.moe_shared_expert_intermediate_size
    return FusedMoE(
        *(loader, size, config.moe_intermediate_size, activation, norm, router),
        names=_MLP_NAMES,
        stacked_names=[f"experts.{name}" for name in _MLP_NAMES],
        shared=MLP(loader.scope("shared_experts"), size, shared_size, activation, None, names=_MLP_NAMES, bias=bias),
        latent=(config.moe_latent_size, "fc1_latent_proj", "fc2_latent_proj") if config.moe_latent_size else None,
        latent_bias=bias,
    )


def _block(config: NemotronHConfig, loader: Loader, kind: str) -> Layer:
    size, eps, mixer = config.hidden_size, config.layer_norm_epsilon, loader.scope("mixer")
    norm = RMSNorm(loader, "norm", size, eps)
    if kind == "full_attention":
        heads = loader.shard.heads(*config.heads, config.head_size)
        return AttentionBlock(mixer, size, heads, norm, Attention(heads))
    if kind == "linear_attention":
        return Mamba2(
            *(mixer, size, config.recurrent_heads(loader.shard), config.ssm_state_size, config.conv_kernel, eps, norm),
            bias=config.use_bias,
            conv_bias=config.use_conv_bias,
            step_limits=config.time_step_limit,
        )
    if kind == "moe":
        return _experts(config, mixer, norm)
    return MLP(mixer, size, config.intermediate_size, config.activation, norm, names=_MLP_NAMES, bias=config.mlp_bias)


@register("nemotron_h", NemotronHConfig)
class NemotronHForCausalLM(CausalLM):
    def __init__(self, config: NemotronHConfig, loader: Loader) -> None:
        sizes, tied = (config.vocab_size, config.hidden_size), config.tie_word_embeddings
        embeddings, lm_head = load_vocabulary(loader, ["model.embeddings"], "lm_head", *sizes, tied=tied)
        kinds = config.layer_kinds
        layers = [_block(config, own, kinds[index]) for index, own in loader.layers("model.layers", len(kinds))]
        norm = RMSNorm(loader, "model.norm_f", config.hidden_size, config.layer_norm_epsilon)
        super().__init__(embeddings, layers, norm, lm_head)
        loader.source.skip("mtp")
