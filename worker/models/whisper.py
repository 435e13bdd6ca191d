"""Whisper: an encoder over 30 seconds of log-mel frames, and a decoder of text."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.worker.layers import (
    MLP,
    Attention,
    Batch,
    CrossAttention,
    EncoderAttention,
    Layer,
    LayerNorm,
    PositionEmbedding,
    QKVParallelLinear,
    RowParallelLinear,
    load_vocabulary,
)
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads
from octavo.worker.models.bart import BartLikeConfig
from octavo.worker.models.base import EncoderLayer, SpeechModel
from octavo.worker.models.config import Size, activation_named, register

_QKV_NAMES = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_EPS = 1e-5
_KERNEL_FRAMES = 3


class _WhisperCheckpoint(Checkpoint):
    """Keys have no bias. They get one of zeros, since they share a matrix with queries and values, which have one."""

    def view(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape) if name.endswith("k_proj.bias") else super().view(name, shape)


class WhisperConfig(BartLikeConfig, kw_only=True):
    d_model: Size = 384
    num_mel_bins: Size = 80
    encoder_layers: Size = 4
    decoder_layers: Size = 4
    encoder_attention_heads: Size = 6
    decoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    decoder_ffn_dim: Size = 1536
    max_source_positions: Size = 1500
    max_target_positions: Size = 448

    def check_settings(self, settings: Settings) -> None:
        super().check_settings(settings)
        if settings.max_prompt_tokens:
            raise StartupError("--max-prompt-tokens would have no effect on a speech model")

    def open_checkpoint(self, name: str, paths: Iterable[Path]) -> Checkpoint:
        return _WhisperCheckpoint(name, paths)

    @property
    def context(self) -> int:
        return self.max_target_positions

    @property
    def audio_positions(self) -> int:
        return self.max_source_positions


class Conv1d(Layer):
    """A convolution and GELU, as one matmul over each output's frames. It is whole on every rank, and never rounded."""

    def __init__(self, loader: Loader, name: str, inputs: int, outputs: int, stride: int) -> None:
        weight = loader.view(f"{name}.weight", outputs, inputs, _KERNEL_FRAMES).mT.flatten(1)
        self.matrix, self.stride = loader.matrix([weight], loader.tensor(f"{name}.bias", outputs)), stride

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Takes [frames, channels]."""
        width = x.shape[1]
        spans = functional.pad(x, (0, 0, 1, 1)).flatten().unfold(0, _KERNEL_FRAMES * width, self.stride * width)
        return batch.kernels.activate(self.matrix.multiply(batch.kernels, spans.contiguous()), "gelu", False)


class WhisperAudioEmbedding(Layer):
    def __init__(self, config: WhisperConfig, loader: Loader) -> None:
        self.conv1 = Conv1d(loader, "conv1", config.num_mel_bins, config.d_model, stride=1)
        self.conv2 = Conv1d(loader, "conv2", config.d_model, config.d_model, stride=2)
        self.positions = loader.tensor("embed_positions.weight", config.max_source_positions, config.d_model)

    def forward(self, frames: Tensor, batch: Batch) -> Tensor:
        x = self.conv2(self.conv1(frames, batch), batch)
        return x.add_(self.positions[: len(x)])


def _mlp(config: WhisperConfig, loader: Loader, inner_size: int) -> MLP:
    activation, size = activation_named(config.activation_function), config.d_model
    norm = LayerNorm(loader, "final_layer_norm", size, _EPS)
    return MLP(loader, size, inner_size, activation, norm, names=("fc1", "fc2"), bias=True)


class WhisperEncoderLayer(EncoderLayer):
    def __init__(self, config: WhisperConfig, loader: Loader, heads: Heads) -> None:
        size = config.d_model
        self.attn_norm = LayerNorm(loader, "self_attn_layer_norm", size, _EPS)
        self.qkv_proj = QKVParallelLinear(loader, _QKV_NAMES, size, heads, bias=True)
        self.attn = EncoderAttention(heads)
        self.out_proj = RowParallelLinear(loader, "self_attn.out_proj", heads.size, size, heads.share, bias=True)
        self.mlp = _mlp(config, loader, config.encoder_ffn_dim)

    def store_kv(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn.store(self.qkv_proj(x, batch, norm=self.attn_norm), batch)

    def forward(self, x: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        return self.mlp(self.out_proj(self.attn(queries, batch), batch, residual=x), batch)


class WhisperDecoderAttention(Layer):
    """A decoder layer up to its MLP."""

    def __init__(self, config: WhisperConfig, loader: Loader, heads: Heads) -> None:
        size, cross = config.d_model, loader.scope("encoder_attn")
        self.attn_norm = LayerNorm(loader, "self_attn_layer_norm", size, _EPS)
        self.qkv_proj = QKVParallelLinear(loader, _QKV_NAMES, size, heads, bias=True)
        self.attn = Attention(heads)
        self.out_proj = RowParallelLinear(loader, "self_attn.out_proj", heads.size, size, heads.share, bias=True)
        self.cross_norm = LayerNorm(loader, "encoder_attn_layer_norm", size, _EPS)
        self.cross_attn = CrossAttention(cross, ["q_proj", "k_proj", "v_proj", "out_proj"], size, heads, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        attended = self.attn(self.qkv_proj(x, batch, norm=self.attn_norm), batch)
        return self.cross_attn(self.out_proj(attended, batch, residual=x), batch, norm=self.cross_norm)


@register("whisper", WhisperConfig)
class WhisperForConditionalGeneration(SpeechModel):
    def __init__(self, config: WhisperConfig, loader: Loader) -> None:
        size, encoder, decoder = config.d_model, loader.scope("model.encoder"), loader.scope("model.decoder")
        heads = loader.shard.heads(*config.heads, size // config.decoder_attention_heads)
        self.window_shape = (config.max_source_positions, 2, config.num_mel_bins)
        if loader.owns_first("model.encoder"):
            self.embed_encoder_input = WhisperAudioEmbedding(config, encoder)
            scopes = (encoder.scope(f"layers.{index}") for index in range(config.encoder_layers))
            self.encoder_layers = [WhisperEncoderLayer(config, own, heads) for own in scopes]
        self.encoder_norm = LayerNorm(encoder, "layer_norm", size, _EPS)
        self.positions = PositionEmbedding(decoder, "embed_positions", config.max_target_positions, size)
        layers: list[Layer] = []
        for _, own in decoder.layers("layers", config.decoder_layers):
            layers += [WhisperDecoderAttention(config, own, heads), _mlp(config, own, config.decoder_ffn_dim)]
        tokens, lm_head = load_vocabulary(
            loader, ["model.decoder.embed_tokens"], "proj_out", config.vocab_size, size, tied=config.tie_word_embeddings
        )
        super().__init__(tokens, layers, LayerNorm(decoder, "layer_norm", size, _EPS), lm_head)

    def embed(self, batch: Batch) -> Tensor:
        return self.embed_tokens(batch).add_(self.positions(batch))
