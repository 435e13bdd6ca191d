"""Idefics3 and SmolVLM: SigLIP over each tile, and a projector that takes a square of patches at a time."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from octavo.worker.layers import ColumnParallelLinear
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import DecoderConfig, Size
from octavo.worker.vision.layers import Encoding, PatchBatch
from octavo.worker.vision.tower import ImageInputs, VisionTower, read_config, register_tower
from octavo.worker.vision.towers.siglip import SiglipConfig, SiglipTransformer


class Idefics3VisionConfig(SiglipConfig, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class Idefics3Config(msgspec.Struct, kw_only=True):
    vision_config: Idefics3VisionConfig
    image_token_id: int = 128257
    scale_factor: Size = 2


@register_tower("idefics3", "smolvlm")
class Idefics3Tower(VisionTower):
    transformer: SiglipTransformer

    def __init__(self, stored: dict[str, Any], text: DecoderConfig, loader: Loader) -> None:
        config = read_config(stored, Idefics3Config)
        vision, self.token_id = config.vision_config, config.image_token_id
        self.scale, self.side = config.scale_factor, vision.side
        self.patches_per_token, self.tile_patches = self.scale**2, self.side**2
        self.transformer = SiglipTransformer(vision, loader.scope("model.vision_model"))
        sizes = (vision.hidden_size * self.scale**2, text.hidden_size)
        self.proj = ColumnParallelLinear(loader, "model.connector.modality_projection.proj", *sizes)

    def encode(self, inputs: ImageInputs, batch: PatchBatch) -> Encoding:
        [tiles], scale, embeddings = inputs["pixel_values"], self.scale, []
        if "pixel_attention_mask" in inputs and not inputs["pixel_attention_mask"].all():
            raise ValueError("its tiles are padded, which the processor does only to a batch of images")
        rows, columns = (self._buckets(size // self.transformer.patch_size) for size in tiles.shape[2:])
        positions = batch.upload((rows[:, None] * self.side + columns).flatten().numpy())
        for tile in tiles:
            x = yield from self.transformer.encode_tile(batch.upload(tile), batch, positions)
            squares = x.view(len(rows) // scale, scale, len(columns) // scale, -1).transpose(1, 2)
            embeddings.append(self.proj(squares.reshape(len(x) // scale**2, -1), batch))
        return torch.cat(embeddings)

    def _buckets(self, patches: int) -> Tensor:
        """The learned position for each patch along a side. It rounds as `transformers` does, which shifts some."""
        fractions = (torch.arange(patches, dtype=torch.float32) * (1.0 / torch.tensor(patches))).clamp(max=1 - 1e-6)
        return torch.bucketize(fractions, torch.arange(1 / self.side, 1.0, 1 / self.side), right=True)
