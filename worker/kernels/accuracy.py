"""Compares a fast kernel with its reference: the random inputs that both get, and how far their results differ."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import (
    PAGE_TOKENS,
    AttentionParams,
    CacheIndirection,
    PageTables,
    Rows,
    Weights,
)
from octavo.worker.kernels.reference.fp8 import round_rows

_MOST_ERRORS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# A value near a tie may round either way, and FP8's steps are an eighth of a value.
FP8_ROUNDING = 0.03
# A row of random queries decodes if it has no more than this many.
_MOST_DECODED = 3


class CheckError(StartupError):
    """A fast path gave a wrong result."""


def worst_row_error(ours: Tensor, reference: Tensor) -> float:
    """The largest relative error of any row, so that one bad token is not lost in a batch. Integers must be equal."""
    if ours.shape != reference.shape or not reference.is_floating_point():
        return 0.0 if torch.equal(ours, reference) else math.inf
    ours, reference = (one.double().reshape(len(one), -1) for one in (ours, reference))
    sizes = reference.norm(dim=1)
    scales = sizes.maximum(sizes.mean() / 10).clamp(min=1e-30)
    worst = float(((ours - reference).norm(dim=1) / scales).max())
    return worst if math.isfinite(worst) else math.inf


def describe_error(error: float) -> str:
    if error == math.inf:
        return "differs from its reference in a shape, a whole number or a number that is not finite"
    return f"differs from its reference by {error:.2%}"


class RandomInputs:
    """Seeded inputs. The reference gets the same values as the fast kernel, widened to float32."""

    def __init__(self, device: torch.device, dtype: torch.dtype, widen: bool = False) -> None:
        self.device, self._dtype, self._computed_as = device, dtype, torch.float32 if widen else dtype
        self._random = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.cast(torch.randn(shape, generator=self._random) * scale)

    def float32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self.device)

    def cast(self, values: Tensor) -> Tensor:
        return values.to(self._dtype).to(self.device, self._computed_as)

    def below(self, end: int, *shape: int) -> Tensor:
        return self.ints(torch.randint(end, shape, generator=self._random))

    def shuffled(self, count: int) -> Tensor:
        return self.ints(torch.randperm(count, generator=self._random))

    def ints(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.device, torch.int32).contiguous()

    def fp8_weights(self, outputs: int, inputs: int, scale: float, bias: Tensor | None) -> Weights:
        codes, scales = round_rows(self.floats(outputs, inputs, scale=scale).float())
        return Weights(codes, scales.flatten(), bias)

    def attention(
        self, params: AttentionParams, shapes: Sequence[tuple[int, int]], beams: bool, cache_dtype: torch.dtype | None
    ) -> tuple[Rows, PageTables, Tensor, Tensor]:
        """A step's rows, page tables, queries and KV cache, given each row's numbers of queries and keys.

        They match a real step's in all that Triton specialises on, so the binary that is checked is the one that
        serves. With `beams`, the decoding rows read most of their keys through the indirection table.
        """
        counts, lengths = np.array(shapes, np.int32).T.copy()
        count, decodes = len(shapes), counts <= _MOST_DECODED
        rows = Rows(self.ints(range(count)), self.ints([0, *counts.cumsum()]), int(decodes.sum()), counts, lengths)
        if params.bidirectional_images:  # an image fills the second half of each prompt
            ahead = [np.arange(one)[::-1] * (np.arange(one) >= one // 2) * (one > _MOST_DECODED) for one in counts]
            rows = replace(rows, lookaheads=self.ints(np.concatenate(ahead)))
        width = (int(lengths.max()) // (4 * PAGE_TOKENS) + 1) * 4
        pages = self.shuffled(count * width).view(1, count, width)
        # A decoder is always given an indirection table, which only beams read.
        beam_starts = self.ints(np.where(decodes & beams, 2 * PAGE_TOKENS, 2**31 - 1))
        indirection = CacheIndirection(beam_starts, self.below(count, count, width * PAGE_TOKENS))
        keys = PageTables(self.ints(lengths), pages, PAGE_TOKENS, indirection if params.causal else None)
        qkv = self.floats(int(counts.sum()), params.heads + 2 * params.kv_heads, params.head_dim)
        cache = self.floats(pages.numel() * PAGE_TOKENS, 2, params.kv_heads, params.head_dim)
        return rows, keys, qkv[:, : params.heads], cache.to(cache_dtype or cache.dtype)

    def latent_attention(
        self, params: AttentionParams, shapes: Sequence[tuple[int, int]], beams: bool, cache_dtype: torch.dtype | None
    ) -> tuple[Rows, PageTables, Tensor, Tensor, Tensor, Tensor]:
        """The same for MLA, and then the two halves of `kv_b_proj`."""
        latent = params.latent
        assert latent
        one_head = replace(params, heads=1, kv_heads=1, head_dim=latent.rank + latent.rope_dim)
        rows, keys, queries, cache = self.attention(one_head, shapes, beams, None)
        halves = ((latent.rank, params.head_dim - latent.rope_dim), (latent.value_dim, latent.rank))
        up_keys, up_values = (self.floats(params.heads, *shape, scale=latent.rank**-0.5) for shape in halves)
        queries = self.floats(len(queries), params.heads * params.head_dim)
        return rows, keys, queries, cache[:, :1].contiguous().to(cache_dtype or cache.dtype), up_keys, up_values


class Comparison(NamedTuple):
    name: str
    # Each returns every tensor that its kernels return or change.
    fast: Callable[[RandomInputs], Sequence[Tensor]]
    reference: Callable[[RandomInputs], Sequence[Tensor]]
    # A larger tolerance, for a kernel that rounds more coarsely than its inputs' type does.
    rounding: float = 0.0


def compare(comparison: Comparison, device: torch.device, dtype: torch.dtype) -> tuple[float | None, float, str | None]:
    """Returns the error, the tolerance, and a description of the failure if there is one."""
    most_error = max(_MOST_ERRORS[dtype], comparison.rounding)
    try:
        inputs, wide_inputs = RandomInputs(device, dtype), RandomInputs(device, dtype, widen=True)
        pairs = zip(comparison.fast(inputs), comparison.reference(wide_inputs), strict=True)
        error = max(worst_row_error(ours.cpu(), theirs.cpu()) for ours, theirs in pairs)
    except Exception as failure:  # a compiler or a driver may raise anything
        return None, most_error, f"{type(failure).__name__}: {failure}"
    fault = None if error <= most_error else f"it {describe_error(error)}"
    return error if math.isfinite(error) else None, most_error, fault
