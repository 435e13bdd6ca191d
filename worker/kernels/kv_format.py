"""How a layer's KV lies in the cache's memory."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.worker.kernels.interface import PAGE_TOKENS

# Scales take 4 bytes, but a row has that many for each 64 values, so that layers half as wide still pack in twos.
_SCALE_BYTES, _SCALE_VALUES = 4, 64

# (2 for a key and a value, or 1 for a latent or an indexer's key; heads; head size)
TokenShape = tuple[int, int, int]


@dataclass(frozen=True)
class KVFormat:
    """A layer's cache is [tokens held, *token_shape], unless it is `by_head`.

    The C++ kernels' is [pages, heads, 2, tokens in a page, row], so that a thread reads one head's keys in a run. Rows
    of integers end in scales, as `cpu/source/kv_cache.h` says. Latents and indexers' keys stay float32 there.
    """

    dtype: torch.dtype
    by_head: bool = False

    def for_layer(self, shape: TokenShape) -> "KVFormat":
        return KVFormat(torch.float32) if self.by_head and shape[0] == 1 else self

    def token_bytes(self, shape: TokenShape) -> int:
        dtype, (vectors, heads, dim) = self.for_layer(shape).dtype, shape
        if dtype.is_floating_point:
            return math.prod(shape) * dtype.itemsize
        return (
            vectors * heads * (math.ceil(dim * dtype.itemsize / 4) * 4 + math.ceil(dim / _SCALE_VALUES) * _SCALE_BYTES)
        )

    def view(self, memory: Tensor, shape: TokenShape) -> Tensor:
        """Whole pages of bytes, as the cache that a layer gives its kernels."""
        own = self.for_layer(shape)
        pages = memory.view(-1, PAGE_TOKENS * self.token_bytes(shape)).view(own.dtype)
        return pages.view(len(pages), shape[1], 2, PAGE_TOKENS, -1) if own.by_head else pages.view(-1, *shape)
