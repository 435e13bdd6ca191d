"""SigLIP's vision transformer, which several families use."""

import msgspec
from torch import Tensor

from octavo.worker.layers import MLP, LayerNorm, QKVParallelLinear, RowParallelLinear
from octavo.worker.loader.loader import Loader
from octavo.worker.models.config import Size, activation_named
from octavo.worker.vision.layers import (
    Encoding,
    PatchBatch,
    PatchEmbedding,
    VisionBlock,
    VisionTransformer,
    cut_patches,
)


class SiglipConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    num_channels: Size = 3
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size


def _block(config: SiglipConfig, loader: Loader) -> VisionBlock:
    size, count, own = config.hidden_size, config.num_attention_heads, loader.scope("self_attn")
    heads, activation = loader.shard.heads(count, count, size // count), activation_named(config.hidden_act)
    first, second = (LayerNorm(loader, f"layer_norm{number}", size, config.layer_norm_eps) for number in (1, 2))
    return VisionBlock(
        heads,
        first,
        QKVParallelLinear(own, ("q_proj", "k_proj", "v_proj"), size, heads, bias=True),
        RowParallelLinear(own, "out_proj", heads.size, size, heads.share, bias=True),
        MLP(loader.scope("mlp"), size, config.intermediate_size, activation, second, names=("fc1", "fc2"), bias=True),
    )


class SiglipTransformer(VisionTransformer):
    def __init__(self, config: SiglipConfig, loader: Loader) -> None:
        size, self.patch_size = config.hidden_size, config.patch_size
        shape = (size, config.num_channels, config.patch_size, config.patch_size)
        self.patch_embedding = PatchEmbedding(loader, "embeddings.patch_embedding", *shape, bias=True)
        self.position_embedding = loader.tensor("embeddings.position_embedding.weight", config.side**2, size)
        self.post_layernorm = LayerNorm(loader, "post_layernorm", size, config.layer_norm_eps)
        scopes = (loader.scope(f"encoder.layers.{index}") for index in range(config.num_hidden_layers))
        super().__init__(size, [_block(config, own) for own in scopes])

    def encode_tile(self, pixels: Tensor, batch: PatchBatch, positions: Tensor | slice = slice(None)) -> Encoding:
        """From [channels, height, width], a row for each patch."""
        x = self.patch_embedding(cut_patches(pixels, self.patch_size), batch).add_(self.position_embedding[positions])
        x = yield from self.run(x, batch)
        return self.post_layernorm(x, batch)
