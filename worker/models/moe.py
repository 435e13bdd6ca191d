"""Mixtures of experts: Mixtral and Qwen3-MoE. Every rank holds a share of every expert."""

from typing import Any, ClassVar, Self

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Experts
from octavo.worker.layers.handles import Mixture
from octavo.worker.layers.rope import Rope, read_rope
from octavo.worker.layers.sharding import scaled
from octavo.worker.loading.loader import Loader
from octavo.worker.loading.stored import Stored
from octavo.worker.models.branches import Branch, Sparse
from octavo.worker.models.family import Size
from octavo.worker.models.layouts import MlpLayers
from octavo.worker.models.llama import Mistral
from octavo.worker.models.qwen import Qwen3


def _check_counts(per_token: int, count: int) -> None:
    if per_token > count > 0:
        raise StartupError(f"config.json: num_experts_per_tok is {per_token}, and there are {count} experts")


def _mixture(each: MlpLayers, names: tuple[str, str, str], count: int, per_token: int, renormalize: bool) -> Mixture:
    """`names` are those of an expert's gate, up and down layers, unless all experts are stored in two tensors."""
    loader, width, inner, name = each.loader, each.width, each.inner, f"{each.prefix}.experts"
    own, stacked, ups, downs = loader.shard.features(inner), loader.source.has(f"{name}.gate_up_proj"), [], []
    for index in range(count):
        if stacked:
            both = Stored(f"{name}.gate_up_proj", width, 2 * inner, stacked=(index, count))
            ups.append([(both, own), (both, scaled(own, 1, inner))])
            downs.append(Stored(f"{name}.down_proj", inner, width, stacked=(index, count)))
        else:
            ups.append([(Stored(f"{name}.{index}.{part}", width, inner), own) for part in names[:2]])
            downs.append(Stored(f"{name}.{index}.{names[2]}", inner, width))
    router, up, down = loader.experts(Stored(f"{each.prefix}.gate", width, count), ups, downs, own)
    return Mixture(router, Experts(up, down, each.activation, per_token, renormalize))


class Mixtral(Mistral, kw_only=True):
    unused: ClassVar[tuple[str, ...]] = ("mlp_bias",)

    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def check(self) -> None:
        super().check()
        _check_counts(self.num_experts_per_tok, self.num_local_experts)

    def _read_rope(self, config: dict[str, Any]) -> Rope:
        return read_rope(config, self.max_position_embeddings, {"rope_theta": 1e6})

    def _feed_forward(self, loader: Loader, name: str, layer: int) -> Branch:
        part = "mlp" if loader.source.has(f"{name}.mlp.gate.weight") else "block_sparse_moe"
        each = MlpLayers(loader, f"{name}.{part}", self.hidden_size, self.intermediate_size, self._activation())
        mixture = _mixture(each, ("w1", "w3", "w2"), self.num_local_experts, self.num_experts_per_tok, True)
        return Sparse(self._norm(loader, f"{name}.post_attention_layernorm"), mixture)


class Qwen3Moe(Qwen3, kw_only=True):
    unused: ClassVar[tuple[str, ...]] = ("layer_types", "max_window_layers")

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_experts: int = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        """`transformers` 5 saves the count under Mixtral's name for it."""
        return super().read({"num_experts": config.get("num_local_experts", 128)} | config)

    def check(self) -> None:
        super().check()
        _check_counts(self.num_experts_per_tok, self.num_experts)

    def _slides(self, layer: int) -> bool:
        return self.use_sliding_window

    def _feed_forward(self, loader: Loader, name: str, layer: int) -> Branch:
        if self.num_experts < 1 or layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super()._feed_forward(loader, name, layer)
        each = MlpLayers(loader, f"{name}.mlp", self.hidden_size, self.moe_intermediate_size, self._activation())
        routing = (self.num_experts, self.num_experts_per_tok, self.norm_topk_prob)
        mixture = _mixture(each, ("gate_proj", "up_proj", "down_proj"), *routing)
        return Sparse(self._norm(loader, f"{name}.post_attention_layernorm"), mixture)
