"""Gemma 4: a transformer over a whole image of any shape, pooled. The unified model only projects large patches."""

from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import AttentionParams
from octavo.worker.layers import Batch, ColumnParallelLinear, Gate, Layer, LayerNorm, Linear, RMSNorm, RowParallelLinear
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import scaled
from octavo.worker.models.config import DecoderConfig, Size, activation_named
from octavo.worker.models.gemma4 import Gemma4Config as Gemma4TextConfig
from octavo.worker.vision.layers import Encoding, PatchBatch, VisionBlock, VisionTransformer, rope_table
from octavo.worker.vision.tower import ImageInputs, VisionTower, read_config, register_tower

# Each half of a head is rotated on its own, by one axis. With its quarters in this order, one rotation does both.
_QUARTERS = (0, 2, 1, 3)


class Gemma4VisionRope(msgspec.Struct):
    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: float = 100.0


class Gemma4VisionConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_parameters: Gemma4VisionRope | None = None
    pooling_kernel_size: Size = 3
    patch_size: Size = 16
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class Gemma4UnifiedVisionConfig(msgspec.Struct, kw_only=True):
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120
    rms_norm_eps: float = 1e-6


class Gemma4Config(msgspec.Struct, kw_only=True):
    image_token_id: int = 258880
    vision_soft_tokens_per_image: Size = 280


class ClippedLinear(Layer):
    """The small models clamp each linear layer's inputs and outputs to ranges of its own, so none can be merged."""

    def __init__(self, linear: Linear, loader: Loader, is_clipped: bool) -> None:
        names = ("input_min", "input_max", "output_min", "output_max") if is_clipped else ()
        self.linear, self.bounds = linear, [loader.place([loader.view(name)[None]]) for name in names]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.bounds:
            return self.linear(x, batch)
        return self.linear(x.clamp(*self.bounds[:2]), batch).clamp_(*self.bounds[2:])


class Gemma4VisionBlock(VisionBlock):
    def __init__(self, config: Gemma4VisionConfig, loader: Loader) -> None:
        def clipped(kind: Any, name: str, *sizes: int | range) -> ClippedLinear:
            return ClippedLinear(kind(own := loader.scope(name), "linear", *sizes), own, config.use_clipped_linears)

        def quarters(own: range) -> list[range]:
            return [scaled(range(1), dim // 4, head * dim + one * dim // 4) for head in own for one in _QUARTERS]

        size, inner_size, dim, eps = config.hidden_size, config.intermediate_size, config.head_dim, config.rms_norm_eps
        heads = loader.shard.heads(config.num_attention_heads, config.num_key_value_heads, dim)
        self.params = AttentionParams(len(heads.queries), len(heads.kv), dim, 1.0, causal=False, norms_values=True)
        q_norm, k_norm = (RMSNorm(loader, f"self_attn.{name}_norm", dim, eps).params for name in "qk")
        q_norm, k_norm = (
            replace(norm, weight=torch.cat([norm.weight.chunk(4)[one] for one in _QUARTERS]))
            for norm in (q_norm, k_norm)
        )
        self.qk_norms, self.norm = (q_norm, k_norm), RMSNorm(loader, "input_layernorm", size, eps)
        self.projections = [
            clipped(ColumnParallelLinear, "self_attn.q_proj", size, heads.size, *quarters(heads.queries)),
            clipped(ColumnParallelLinear, "self_attn.k_proj", size, heads.kv_size, *quarters(heads.kv)),
            clipped(ColumnParallelLinear, "self_attn.v_proj", size, heads.kv_size, heads.kv_share),
        ]
        self.out_proj = clipped(RowParallelLinear, "self_attn.o_proj", heads.size, size, heads.share)
        self.post_attention_norm, self.pre_mlp_norm, self.post_mlp_norm = (
            RMSNorm(loader, f"{name}_layernorm", size, eps)
            for name in ("post_attention", "pre_feedforward", "post_feedforward")
        )
        share, self.gate = loader.shard.features(inner_size), Gate(activation_named(config.hidden_activation))
        self.gate_proj = clipped(ColumnParallelLinear, "mlp.gate_proj", size, inner_size, share)
        self.up_proj = clipped(ColumnParallelLinear, "mlp.up_proj", size, inner_size, share)
        self.down_proj = clipped(RowParallelLinear, "mlp.down_proj", inner_size, size, share)

    def qkv(self, x: Tensor, batch: Batch) -> Tensor:
        normed = self.norm(x, batch)
        return torch.cat([projection(normed, batch) for projection in self.projections], dim=1)

    def forward(self, x: Tensor, attended: Tensor, batch: Batch) -> Tensor:
        x = self.post_attention_norm.add_to(x, self.out_proj(attended, batch), batch)
        normed = self.pre_mlp_norm(x, batch)
        gated = self.gate(self.up_proj(normed, batch), self.gate_proj(normed, batch), batch)
        return self.post_mlp_norm.add_to(x, self.down_proj(gated, batch), batch)


class _Gemma4TowerBase(VisionTower):
    """What both kinds have: a learned position for each column and row, and the projection into the decoder."""

    # [2, positions, size], for columns and for rows.
    position_table: Tensor
    most_tokens = 1120

    def __init__(self, stored: dict[str, Any], text: DecoderConfig, loader: Loader, size: int, eps: float) -> None:
        if not isinstance(text, Gemma4TextConfig):
            raise StartupError("config.json: its decoder is not Gemma 4's")
        config, self.eps = read_config(stored, Gemma4Config), eps
        self.token_id = config.image_token_id
        if text.hidden_size_per_layer_input:
            self.embedded_token_id = read_config(stored["text_config"].get("pad_token_id") or 0, int)
        if text.use_bidirectional_attention:
            self.whole_span_tokens = config.vision_soft_tokens_per_image
        self.projection = ColumnParallelLinear(
            loader, "model.embed_vision.embedding_projection", size, text.hidden_size
        )

    def unpadded(self, inputs: ImageInputs) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The patches' pixels, and the column and row of each."""
        [pixels], [places] = inputs["pixel_values"], inputs["image_position_ids"]
        if places.max() >= (most := self.position_table.shape[1]):
            raise ValueError(f"it is {places.max() + 1} patches long, and the model has positions for {most}")
        is_real = (places >= 0).all(axis=1)
        return pixels[is_real], places[is_real].astype(np.int64)

    def positions(self, places: Tensor) -> Tensor:
        return self.position_table[0, places[:, 0]] + self.position_table[1, places[:, 1]]

    def project(self, x: Tensor, batch: Batch) -> Tensor:
        return self.projection(functional.rms_norm(x.float(), x.shape[1:], eps=self.eps).to(batch.dtype), batch)


@register_tower("gemma4")
class Gemma4Tower(_Gemma4TowerBase):
    bidirectional_layers = "sliding"

    def __init__(self, stored: dict[str, Any], text: DecoderConfig, loader: Loader) -> None:
        config, own = read_config(stored["vision_config"], Gemma4VisionConfig), loader.scope("model.vision_tower")
        size, self.kernel = config.hidden_size, config.pooling_kernel_size
        if config.head_dim % 4:
            raise StartupError("config.json: the vision tower's head_dim is not a multiple of 4")
        super().__init__(stored, text, loader, size, config.rms_norm_eps)
        self.patches_per_token = self.kernel**2
        self.input_proj = ColumnParallelLinear(own, "patch_embedder.input_proj", 3 * config.patch_size**2, size)
        shape = (2, config.position_embedding_size, size)
        self.position_table = own.tensor("patch_embedder.position_embedding_table", *shape)
        theta, dim = (config.rope_parameters or Gemma4VisionRope()).rope_theta, config.head_dim // 2
        self.frequencies = loader.place([1.0 / theta ** (torch.arange(0, dim, 2) / dim)], dtype=torch.float32)
        scopes = (own.scope(f"encoder.layers.{index}") for index in range(config.num_hidden_layers))
        self.transformer = VisionTransformer(size, [Gemma4VisionBlock(config, scope) for scope in scopes])
        names = ("std_bias", "std_scale") if config.standardize else ()
        self.standard = [own.tensor(name, size, dtype=torch.float32) for name in names]

    def encode(self, inputs: ImageInputs, batch: PatchBatch) -> Encoding:
        pixels, host_places = self.unpadded(inputs)
        places = batch.upload(host_places)
        x = self.input_proj(batch.upload(2 * (pixels - 0.5)), batch).add_(self.positions(places))
        x = yield from self.transformer.run(x, batch, rope_table((places[:, :, None] * self.frequencies).flatten(1)))
        by_square = batch.upload(np.lexsort((host_places // self.kernel).T))
        x = x[by_square].unflatten(0, (-1, self.kernel**2)).mean(1, dtype=torch.float32) * x.shape[1] ** 0.5
        return self.project((x - self.standard[0]) * self.standard[1] if self.standard else x, batch)


@register_tower("gemma4_unified")
class Gemma4UnifiedTower(_Gemma4TowerBase):
    """Its `transformers` class attends both ways in the layers without a window too."""

    patches_per_token = 1

    def __init__(self, stored: dict[str, Any], text: DecoderConfig, loader: Loader) -> None:
        config = read_config(stored["vision_config"], Gemma4UnifiedVisionConfig)
        size, inputs = config.mm_embed_dim, 3 * (config.patch_size * config.pooling_kernel_size) ** 2
        super().__init__(stored, text, loader, size, config.rms_norm_eps)
        own, self.transformer = loader.scope("model.vision_embedder"), VisionTransformer(size, [])
        self.patch_ln1 = LayerNorm(own, "patch_ln1", inputs, 1e-5)
        self.patch_dense = ColumnParallelLinear(own, "patch_dense", inputs, size, bias=True)
        self.patch_ln2, self.pos_norm = (LayerNorm(own, name, size, 1e-5) for name in ("patch_ln2", "pos_norm"))
        self.position_table = own.tensor("pos_embedding", config.mm_posemb_size, 2, size).transpose(0, 1)

    def encode(self, inputs: ImageInputs, batch: PatchBatch) -> Encoding:
        pixels, places = self.unpadded(inputs)
        x = self.patch_ln2(self.patch_dense(batch.upload(pixels), batch, norm=self.patch_ln1), batch)
        x.add_(self.positions(batch.upload(places)))
        yield 0
        return self.project(self.pos_norm(x, batch), batch)
