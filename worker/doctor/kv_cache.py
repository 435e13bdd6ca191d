"""Checks of the CPU's attention over each type of KV cache, as its own kernel writes it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from octavo.worker.doctor.layers import GROUPED, attend
from octavo.worker.kernels import reference
from octavo.worker.kernels.accuracy import Comparison, RandomInputs
from octavo.worker.kernels.interface import AttentionParams, Kernels
from octavo.worker.kernels.kv_format import KVFormat

# A row that decodes across several blocks of keys, and a prompt.
_ROWS = ((3, 700), (18, 83))
_ROUNDING = {torch.float32: 0.0, torch.int16: 1e-3, torch.int8: 0.03}


def store_by_head(kernels: Kernels, floats: Tensor, dtype: torch.dtype) -> Tensor:
    """Writes a cache of [tokens held, 2, heads, dim] into a new one, in the C++ kernels' layout."""
    (tokens, _, heads, dim), kv_format = floats.shape, KVFormat(dtype, by_head=True)
    memory = torch.full((tokens * kv_format.token_bytes((2, heads, dim)),), 0xFF, dtype=torch.uint8)
    cache, params = kv_format.view(memory, (2, heads, dim)), AttentionParams(0, heads, dim, 1.0)
    kernels.rotate_and_store(floats.flatten(1), params, None, None, cache, torch.arange(tokens)[None])
    return cache


def _store_and_attend(kernels: Kernels, dtype: torch.dtype, rand: RandomInputs) -> list[Tensor]:
    rows, keys, queries, floats = rand.attention(GROUPED, _ROWS, False, None)
    return [kernels.plan_attention(rows, keys)(queries, store_by_head(kernels, floats, dtype), GROUPED)]


def comparisons(kernels: Kernels) -> Iterator[Comparison]:
    expected = partial(attend, GROUPED, reference.KERNELS, shapes=_ROWS)
    for dtype, rounding in _ROUNDING.items():
        name = f"attention, {str(dtype).removeprefix('torch.')} KV cache"
        yield Comparison(name, partial(_store_and_attend, kernels, dtype), expected, rounding)
