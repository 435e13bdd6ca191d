"""The layers that models are built from. They do the sharding, quantising, fusing and LoRA for every family."""

from octavo.worker.layers.attention import Attention, CrossAttention, EncoderAttention, SharedKVAttention
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.embedding import PositionEmbedding, VocabParallelEmbedding, load_vocabulary
from octavo.worker.layers.gates import Gate, GatedRMSNorm
from octavo.worker.layers.indexer import Indexer
from octavo.worker.layers.latent import LatentAttention
from octavo.worker.layers.linear import ColumnParallelLinear, Linear, QKVParallelLinear, RowParallelLinear
from octavo.worker.layers.mlp import MLP
from octavo.worker.layers.moe import FusedMoE, Router
from octavo.worker.layers.norm import LayerNorm, RMSNorm
from octavo.worker.layers.recurrent import CausalConv, Scan

__all__ = [
    "MLP",
    "Attention",
    "Batch",
    "CausalConv",
    "ColumnParallelLinear",
    "CrossAttention",
    "EncoderAttention",
    "FusedMoE",
    "Gate",
    "GatedRMSNorm",
    "Indexer",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "Linear",
    "PositionEmbedding",
    "QKVParallelLinear",
    "RMSNorm",
    "Router",
    "RowParallelLinear",
    "Scan",
    "SharedKVAttention",
    "VocabParallelEmbedding",
    "load_vocabulary",
]
