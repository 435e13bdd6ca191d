"""Mistral 3: Pixtral's transformer over a whole image of any size, and a projector that merges squares of patches."""

from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from octavo.worker.layers import MLP, ColumnParallelLinear, QKVParallelLinear, RMSNorm, RowParallelLinear
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import DecoderConfig, Size, activation_named
from octavo.worker.vision.layers import (
    Encoding,
    PatchBatch,
    PatchEmbedding,
    VisionBlock,
    VisionTransformer,
    cut_patches,
    rope_table,
)
from octavo.worker.vision.tower import ImageInputs, VisionTower, read_config, register_tower

_EPS = 1e-5


class PixtralRope(msgspec.Struct):
    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: float | None = None


class PixtralConfig(msgspec.Struct, kw_only=True):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 16
    num_channels: Size = 3
    patch_size: Size = 16
    hidden_act: str = "gelu"
    rope_theta: float = 10000.0
    rope_parameters: PixtralRope | None = None


class Mistral3Config(msgspec.Struct, kw_only=True):
    vision_config: PixtralConfig
    image_token_index: int = 10
    projector_hidden_act: str = "gelu"
    vision_feature_layer: Literal[-1] = -1
    multimodal_projector_bias: bool = False
    spatial_merge_size: Size = 2


def _block(config: PixtralConfig, loader: Loader) -> VisionBlock:
    size, count, own = config.hidden_size, config.num_attention_heads, loader.scope("attention")
    heads, activation = loader.shard.heads(count, count, size // count), activation_named(config.hidden_act)
    first, second = (RMSNorm(loader, name, size, _EPS) for name in ("attention_norm", "ffn_norm"))
    return VisionBlock(
        heads,
        first,
        QKVParallelLinear(own, ("q_proj", "k_proj", "v_proj"), size, heads),
        RowParallelLinear(own, "o_proj", heads.size, size, heads.share),
        MLP(loader.scope("feed_forward"), size, config.intermediate_size, activation, second),
    )


@register_tower("mistral3")
class Mistral3Tower(VisionTower):
    def __init__(self, stored: dict[str, Any], text: DecoderConfig, loader: Loader) -> None:
        config = read_config(stored, Mistral3Config)
        vision, self.merge, own = config.vision_config, config.spatial_merge_size, loader.scope("model.vision_tower")
        size, self.patch_size, self.patches_per_token = vision.hidden_size, vision.patch_size, self.merge**2
        self.token_id = stored.get("image_token_id", config.image_token_index)
        self.patch_conv = PatchEmbedding(own, "patch_conv", size, vision.num_channels, *[vision.patch_size] * 2)
        self.ln_pre = RMSNorm(own, "ln_pre", size, _EPS)
        scopes = (own.scope(f"transformer.layers.{index}") for index in range(vision.num_hidden_layers))
        self.transformer = VisionTransformer(size, [_block(vision, scope) for scope in scopes])
        theta = (vision.rope_parameters or PixtralRope()).rope_theta or vision.rope_theta
        dim = size // vision.num_attention_heads
        self.frequencies = loader.place([1.0 / theta ** (torch.arange(0, dim, 2) / dim)], dtype=torch.float32)

        own, width, bias = (
            loader.scope("model.multi_modal_projector"),
            text.hidden_size,
            config.multimodal_projector_bias,
        )
        self.norm = RMSNorm(own, "norm", size, text.rms_norm_eps)
        self.merging_layer = ColumnParallelLinear(own, "patch_merger.merging_layer", size * self.merge**2, size)
        self.linear_1 = ColumnParallelLinear(own, "linear_1", size, width, bias=bias)
        self.linear_2 = ColumnParallelLinear(own, "linear_2", width, width, bias=bias)
        self.activation = activation_named(config.projector_hidden_act)

    def encode(self, inputs: ImageInputs, batch: PatchBatch) -> Encoding:
        [pixels], [(height, width)] = inputs["pixel_values"], inputs["image_sizes"].tolist()
        rows, columns = height // self.patch_size, width // self.patch_size
        x = self.patch_conv(cut_patches(batch.upload(pixels[:, :height, :width]), self.patch_size), batch)
        x = yield from self.transformer.run(self.ln_pre(x, batch), batch, self._cos_sin(rows, columns))
        squares = cut_patches(self.norm(x, batch).T.unflatten(1, (rows, columns)), self.merge)
        return self.linear_2(
            self.linear_1(self.merging_layer(squares, batch), batch, activation=self.activation), batch
        )

    def _cos_sin(self, rows: int, columns: int) -> Tensor:
        """The frequencies go to rows and to columns by turns."""
        places = torch.arange(rows * columns, device=self.frequencies.device)[:, None]
        angles = [places // columns * self.frequencies[::2], places % columns * self.frequencies[1::2]]
        return rope_table(torch.cat(angles, dim=1))
