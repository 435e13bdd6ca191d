"""Gemma 3: SigLIP over an image of one size, pooled to a few tokens that attend to each other in both directions."""

import math
from typing import Any

import msgspec
import torch

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import LoraTargets
from octavo.worker.layers import Linear, RMSNorm
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import DecoderConfig, Size
from octavo.worker.vision.layers import Encoding, PatchBatch
from octavo.worker.vision.tower import ImageInputs, VisionTower, read_config, register_tower
from octavo.worker.vision.towers.siglip import SiglipConfig, SiglipTransformer


class Gemma3Config(msgspec.Struct, kw_only=True):
    vision_config: SiglipConfig
    image_token_index: int = 262144
    mm_tokens_per_image: Size = 256


@register_tower("gemma3")
class Gemma3Tower(VisionTower):
    transformer: SiglipTransformer

    def __init__(self, stored: dict[str, Any], text: DecoderConfig, loader: Loader) -> None:
        config, own = read_config(stored, Gemma3Config), loader.scope("model.vision_tower")
        vision, self.token_id = config.vision_config, stored.get("image_token_id", config.image_token_index)
        size, self.side = vision.hidden_size, math.isqrt(config.mm_tokens_per_image)
        if vision.side % self.side:
            raise StartupError(f"config.json: {vision.side} patches a side do not pool evenly to mm_tokens_per_image")
        self.kernel, self.whole_span_tokens = vision.side // self.side, self.side**2
        self.patches_per_token, self.tile_patches = self.kernel**2, vision.side**2
        # `transformers` 5 may save it without the inner module's name.
        self.transformer = SiglipTransformer(
            vision, own if own.has("post_layernorm.weight") else own.scope("vision_model")
        )
        own = loader.scope("model.multi_modal_projector")
        self.norm = RMSNorm(own, "mm_soft_emb_norm", size, vision.layer_norm_eps, offset=1.0)
        weight = own.view("mm_input_projection_weight", size, text.hidden_size).T.contiguous()
        self.projection = Linear(own.matrix([weight], None), size, LoraTargets(0, (0, text.hidden_size)))

    def encode(self, inputs: ImageInputs, batch: PatchBatch) -> Encoding:
        [pixels] = inputs["pixel_values"]
        x = yield from self.transformer.encode_tile(batch.upload(pixels), batch)
        pooled = torch.mean(x.view(self.side, self.kernel, self.side, self.kernel, -1), dim=(1, 3))
        return self.projection(pooled.flatten(0, 1), batch, norm=self.norm)
