"""The layers that vision towers share. They are built on the decoders', and so are sharded and packed as those are.

A tower runs eagerly, and may use any torch operation. On a CPU torch has one thread, so the bulk must be in layers.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from octavo.worker.device import upload
from octavo.worker.kernels.interface import PAGE_TOKENS, AttentionParams, LoraTargets, Norm, PageTables, Rows
from octavo.worker.kernels.kv_format import KVFormat
from octavo.worker.layers import Batch, Layer, Linear, RowParallelLinear
from octavo.worker.layers.norm import NormLayer
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads

# Work that can pause. It yields how much it has done, where a patch through one block is 1, and returns its result.
Encoding = Generator[float, None, Tensor]
# The share of a block's work that comes before attention.
_QKV_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class PatchBatch(Batch):
    """What a tower's layers are given. Its fields for each token are empty."""

    kv_format: KVFormat
    # At most this many patches go through a layer at once.
    chunk_patches: int

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Copies to the device. Floats take the type of the activations."""
        own = upload(values, self.positions.device)
        return own.to(self.dtype) if own.is_floating_point() else own


def cut_patches(pixels: Tensor, size: int) -> Tensor:
    """From [channels, height, width], a row for each patch, in reading order."""
    return pixels.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4).flatten(2).flatten(0, 1)


def rope_table(angles: Tensor) -> Tensor:
    """From [patches, half a head], the cosines and sines with which a head's two halves are mixed."""
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos, -sin, sin], dim=1)


class PatchEmbedding(Linear):
    """A convolution whose stride is its size, as a matmul over flattened patches. `shape` is that of its weight."""

    def __init__(self, loader: Loader, name: str, *shape: int, bias: bool = False) -> None:
        weight = loader.view(f"{name}.weight", *shape).flatten(1)
        matrix = loader.matrix([weight], loader.tensor(f"{name}.bias", shape[0]) if bias else None)
        super().__init__(matrix, weight.shape[1], LoraTargets(0, (0, shape[0])))


class VisionBlock(Layer):
    """A pre-norm block, in two halves, since all keys must be stored before any query attends."""

    # As for `Attention`.
    qk_norms: tuple[Norm, Norm] | None = None

    def __init__(self, heads: Heads, norm: NormLayer, qkv_proj: Linear, o_proj: RowParallelLinear, mlp: Layer) -> None:
        self.norm, self.qkv_proj, self.o_proj, self.mlp = norm, qkv_proj, o_proj, mlp
        self.params = AttentionParams(len(heads.queries), len(heads.kv), heads.dim, heads.dim**-0.5, causal=False)

    def qkv(self, x: Tensor, batch: Batch) -> Tensor:
        return self.qkv_proj(x, batch, norm=self.norm)

    def forward(self, x: Tensor, attended: Tensor, batch: Batch) -> Tensor:
        return self.mlp(self.o_proj(attended, batch, residual=x), batch)


class _PatchAttention:
    """Attention among the patches of one tile. All blocks write their KV to the same memory."""

    def __init__(self, patches: int, params: AttentionParams, batch: PatchBatch) -> None:
        device, shape = batch.positions.device, (2, params.kv_heads, params.head_dim)
        self._batch, self._patches, pages = batch, patches, -(-patches // PAGE_TOKENS)
        size_bytes = pages * PAGE_TOKENS * batch.kv_format.token_bytes(shape)
        self._cache = batch.kv_format.view(torch.empty(size_bytes, dtype=torch.uint8, device=device), shape)
        self._slots = torch.arange(patches, device=device)[None]
        self._keys = PageTables(_ints(patches), torch.arange(pages, dtype=torch.int32).view(1, 1, -1), PAGE_TOKENS)

    def store(self, block: VisionBlock, qkv: Tensor, cos_sin: Tensor | None, chunk: slice) -> Tensor:
        """Rotates, stores the keys and values, and returns the queries."""
        angles, slots = None if cos_sin is None else cos_sin[chunk], self._slots[:, chunk]
        return self._batch.kernels.rotate_and_store(qkv, block.params, angles, block.qk_norms, self._cache, slots)

    def attend(self, params: AttentionParams, queries: Tensor) -> Tensor:
        if self._batch.kv_format.by_head:
            count, length = (np.array([number], np.int32) for number in (len(queries), self._patches))
            rows = Rows(_ints(0), _ints(0, len(queries)), 0, count, length)
            return self._batch.kernels.plan_attention(rows, self._keys)(queries, self._cache, params).flatten(1)
        # Without pages or a mask, torch's own kernel serves. On a GPU it is FlashAttention or cuDNN's.
        keys, values = self._cache[None, : self._patches].permute(2, 0, 3, 1, 4)
        is_grouped = params.heads != params.kv_heads
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, scale=params.scale, enable_gqa=is_grouped
        )
        return attended[0].transpose(0, 1).flatten(1)


def _ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


class VisionTransformer(Layer):
    """Runs patches that all attend to each other through blocks, a chunk at a time, so that it can pause anywhere."""

    def __init__(self, size: int, blocks: Sequence[VisionBlock]) -> None:
        self.size, self.blocks = size, blocks

    def run(self, x: Tensor, batch: PatchBatch, cos_sin: Tensor | None = None, blocks: slice = slice(None)) -> Encoding:
        """Overwrites `x`, which is [patches, size]. `cos_sin` comes from `rope_table`."""
        size = -(-len(x) // -(-len(x) // batch.chunk_patches))
        chunks = [slice(first, first + size) for first in range(0, len(x), size)]
        for block in self.blocks[blocks]:
            attention, queries = _PatchAttention(len(x), block.params, batch), []
            for chunk in chunks:
                queries.append(attention.store(block, block.qkv(x[chunk], batch), cos_sin, chunk))
                yield len(queries[-1]) * _QKV_SHARE
            for chunk in chunks:
                x[chunk] = block(x[chunk], attention.attend(block.params, queries.pop(0)), batch)
                yield len(x[chunk]) * (1 - _QKV_SHARE)
        return x
