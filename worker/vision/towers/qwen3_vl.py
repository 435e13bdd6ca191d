"""Qwen3-VL and Qwen3.5: one transformer over a whole image of any size, and an MLP that merges squares of patches."""

from typing import Any, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from octavo.protocol.errors import StartupError
from octavo.worker.layers import (
    MLP,
    Batch,
    ColumnParallelLinear,
    Layer,
    LayerNorm,
    QKVParallelLinear,
    RowParallelLinear,
)
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import DecoderConfig, Size, activation_named
from octavo.worker.vision.layers import Encoding, PatchBatch, PatchEmbedding, VisionBlock, VisionTransformer, rope_table
from octavo.worker.vision.tower import ImageInputs, VisionTower, read_config, register_tower

_EPS = 1e-6


class QwenVisionRope(msgspec.Struct):
    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: float = 10000.0


class QwenVisionConfig(msgspec.Struct, kw_only=True):
    depth: Size = 27
    hidden_size: Size = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: Size = 4304
    num_heads: Size = 16
    in_channels: Size = 3
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    rope_parameters: QwenVisionRope | None = None


def _block(config: QwenVisionConfig, loader: Loader) -> VisionBlock:
    size, count, own = config.hidden_size, config.num_heads, loader.scope("attn")
    heads, activation = loader.shard.heads(count, count, size // count), activation_named(config.hidden_act)
    first, second = (LayerNorm(loader, name, size, _EPS) for name in ("norm1", "norm2"))
    names = ("linear_fc1", "linear_fc2")
    return VisionBlock(
        heads,
        first,
        QKVParallelLinear(own, "qkv", size, heads, bias=True),
        RowParallelLinear(own, "proj", size, size, heads.share, bias=True),
        MLP(loader.scope("mlp"), size, config.intermediate_size, activation, second, names=names, bias=True),
    )


class PatchMerger(Layer):
    """Turns each square of patches into one embedding. Its norm takes either a patch or a whole square."""

    def __init__(self, config: QwenVisionConfig, loader: Loader, outputs: int, norms_squares: bool) -> None:
        width = config.hidden_size * config.spatial_merge_size**2
        share = loader.shard.features(width)
        self.norm = LayerNorm(loader, "norm", width if norms_squares else config.hidden_size, _EPS)
        self.linear_fc1 = ColumnParallelLinear(loader, "linear_fc1", width, width, share, bias=True)
        self.linear_fc2 = RowParallelLinear(loader, "linear_fc2", width, outputs, share, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        squares = self.norm(x.view(-1, self.norm.size), batch).view(-1, self.linear_fc1.inputs)
        return self.linear_fc2(self.linear_fc1(squares, batch, activation="gelu"), batch)


@register_tower("qwen3_vl", "qwen3_vl_moe")
class Qwen3VLTower(VisionTower):
    """With DeepStack, some of its blocks also give embeddings, which are added after the decoder's first layers."""

    token_id = 151655
    mrope_section: tuple[int, int, int] = (24, 20, 20)
    has_deepstack = True

    def __init__(self, stored: dict[str, Any], text: DecoderConfig, loader: Loader) -> None:
        config, own = read_config(stored["vision_config"], QwenVisionConfig), loader.scope("model.visual")
        size, self.merge = config.hidden_size, config.spatial_merge_size
        self.token_id = read_config(stored.get("image_token_id", self.token_id), int)
        for table in filter(None, map(stored["text_config"].get, ("rope_parameters", "rope_scaling"))):
            self.mrope_section = read_config(table.get("mrope_section", self.mrope_section), tuple[int, int, int])
        if text.rope.rescale_past:
            raise StartupError("M-RoPE does not go with LongRoPE")
        indexes = config.deepstack_visual_indexes if self.has_deepstack else ()
        # By the number of blocks that come before each.
        self.deepstack = {
            index + 1: PatchMerger(config, own.scope(f"deepstack_merger_list.{number}"), text.hidden_size, True)
            for number, index in enumerate(indexes)
            if 0 <= index < config.depth
        }
        if len(self.deepstack) >= text.num_hidden_layers:
            raise StartupError("config.json: the decoder needs more layers than there are deepstack_visual_indexes")
        self.patches_per_token, self.streams = self.merge**2, 1 + len(self.deepstack)

        shape = (size, config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
        self.patch_embed = PatchEmbedding(own, "patch_embed.proj", *shape, bias=True)
        table = own.tensor("pos_embed.weight", config.num_position_embeddings, size, dtype=torch.float32)
        side = int(config.num_position_embeddings**0.5)
        self.pos_embed = table[: side**2].view(1, side, side, size).permute(0, 3, 1, 2)
        theta, dim = (config.rope_parameters or QwenVisionRope()).rope_theta, size // config.num_heads // 2
        self.frequencies = loader.place([1.0 / theta ** (torch.arange(0, dim, 2) / dim)], dtype=torch.float32)
        blocks = [_block(config, own.scope(f"blocks.{index}")) for index in range(config.depth)]
        self.transformer = VisionTransformer(size, blocks)
        self.merger = PatchMerger(config, own.scope("merger"), text.hidden_size, False)

    def encode(self, inputs: ImageInputs, batch: PatchBatch) -> Encoding:
        [(_, height, width)], merge = inputs["image_grid_thw"].tolist(), self.merge
        # The processor lists the patches square by square.
        order = np.arange(height * width).reshape(height // merge, merge, -1, merge).swapaxes(1, 2).flatten()
        rows, columns = batch.upload(np.stack(np.divmod(order, width)))
        learned = functional.interpolate(self.pos_embed, (height, width), mode="bilinear", align_corners=True)
        x = self.patch_embed(batch.upload(inputs["pixel_values"]), batch)
        x.add_(learned[0].permute(1, 2, 0)[rows, columns].to(x.dtype))
        del learned  # it would be held through every pause
        cos_sin = rope_table(torch.cat([one[:, None] * self.frequencies for one in (rows, columns)], dim=1))
        done, deepstack = 0, []
        for end, merger in sorted(self.deepstack.items()):
            x = yield from self.transformer.run(x, batch, cos_sin, slice(done, done := end))
            deepstack.append(merger(x, batch))
        x = yield from self.transformer.run(x, batch, cos_sin, slice(done, None))
        return torch.cat([self.merger(x, batch), *deepstack], dim=1)

    def token_places(self, inputs: ImageInputs, tokens: int) -> NDArray[np.int64]:
        rows, columns = np.divmod(np.arange(tokens), inputs["image_grid_thw"][0, 2] // self.merge)
        return np.stack([np.zeros_like(rows), rows, columns], axis=1)


@register_tower("qwen3_5", "qwen3_5_moe")
class Qwen35Tower(Qwen3VLTower):
    token_id = 248056
    mrope_section = (11, 11, 10)
    has_deepstack = False
