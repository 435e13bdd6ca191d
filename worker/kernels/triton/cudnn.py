"""cuDNN's attention for long prompts, one row at a time, over KV gathered from the pages.

It builds a kernel for each shape, so rows are padded to a few lengths, all built at start-up. Its causal mask starts
at the top left corner, so a row that has cached keys is given a stand-in query for each of them.
"""

import itertools
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from octavo.worker.kernels.interface import CUDNN_LENGTHS, Attend, AttentionParams, PageTables, Rows
from octavo.worker.kernels.reference.attention import kv_indices
from octavo.worker.kernels.reference.fp8 import gather_kv
from octavo.worker.kernels.triton import flash

BACK_END = SDPBackend.CUDNN_ATTENTION
# Padding may multiply a row's work by this much. cuDNN is 1.8 times as fast as FlashAttention 2 on an H100.
_MOST_WASTE = 1.5


def _attend(q: Tensor, kv: Tensor, scale: float) -> Tensor:
    """Causal attention, with `q` as [length, heads, dim] and `kv` as [length, 2, kv_heads, dim]."""
    q, k, v = (part[None].transpose(1, 2) for part in (q, *kv.unbind(1)))
    with sdpa_kernel(BACK_END):
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def build_kernels(device: torch.device, dtype: torch.dtype, params: AttentionParams) -> None:
    for length in CUDNN_LENGTHS:
        q = torch.zeros(length, params.heads, params.head_dim, device=device, dtype=dtype)
        _attend(q, q.new_zeros(length, 2, params.kv_heads, params.head_dim), params.scale)


def _padded_length(count: int, length: int) -> int:
    """The length to pad a row to, or 0 if it is too long or the padding would waste too much."""
    padded = next((one for one in CUDNN_LENGTHS if one >= length), 0)
    return padded if padded**2 <= _MOST_WASTE * (length**2 - (length - count) ** 2) else 0


def _heads(params: AttentionParams) -> tuple[int, int, int]:
    return params.heads, params.kv_heads, params.head_dim


class _LongRow:
    """Attention for one padded row. Padding repeats real queries and keys, since what follows the row may be NaN."""

    def __init__(self, keys: PageTables, slot: Tensor, count: int, length: int, padded: int) -> None:
        positions, self._real = torch.arange(padded, device=slot.device), slice(length - count, length)
        self._tokens = (positions - self._real.start).clamp_(0, count - 1)
        positions.clamp_(max=length - 1)
        self._indices = [kv_indices(keys, table, slot, positions) for table in range(len(keys.pages))]

    def __call__(self, queries: Tensor, cache: Tensor, params: AttentionParams) -> Tensor:
        kv = gather_kv(cache, self._indices[params.page_table], queries.dtype)
        return _attend(queries.index_select(0, self._tokens), kv, params.scale)[self._real]


class CudnnPrefill:
    """Gives long prefills to cuDNN. `others` takes the other rows, and layers whose heads differ from `built`."""

    def __init__(
        self, others: Callable[[Rows, PageTables], Attend], built: AttentionParams, rows: Rows, keys: PageTables
    ) -> None:
        self.rows, self.keys, self._others, self._built = rows, keys, others, built
        prefills = zip(*(one[rows.decode_rows :].tolist() for one in (rows.counts, rows.length_bounds)), strict=True)
        self._padded = [0] * rows.decode_rows + list(itertools.starmap(_padded_length, prefills))
        self._longest = max(itertools.compress(rows.length_bounds.tolist(), self._padded), default=0)

    @cached_property
    def _whole(self) -> Attend:
        return self._others(self.rows, self.keys)

    @cached_property
    def _parts(self) -> list[tuple[slice, Attend]]:
        """Each long row, and each run of other rows, with its tokens."""
        rows, starts = self.rows, [0, *self.rows.counts.cumsum().tolist()]
        cuts = {0, len(rows.counts)} | {row + end for row, size in enumerate(self._padded) if size for end in (0, 1)}
        parts: list[tuple[slice, Attend]] = []
        for first, end in itertools.pairwise(sorted(cuts)):
            # A copy, since Triton would compile again for a pointer that is not aligned.
            slots = rows.slots[first:end].clone()
            counts, lengths = rows.counts[first:end], rows.length_bounds[first:end]
            if padded := self._padded[first]:
                attend: Attend = _LongRow(self.keys, slots, int(counts[0]), int(lengths[0]), padded)
            else:
                own_starts = rows.query_starts[first : end + 1] - starts[first]
                decode_rows = max(rows.decode_rows - first, 0)
                attend = self._others(Rows(slots, own_starts, decode_rows, counts, lengths), self.keys)
            parts.append((slice(starts[first], starts[end]), attend))
        return parts

    def __call__(self, queries: Tensor, cache: Tensor, params: AttentionParams) -> Tensor:
        has_kernels = _heads(params) == _heads(self._built)
        suits = self._longest and has_kernels and params.lookaheads(self.rows) is None
        if not (suits and flash.takes(params, queries.dtype, self._longest)):
            return self._whole(queries, cache, params)
        out = [attend(queries[tokens], cache, params) for tokens, attend in self._parts]
        return torch.cat(out) if len(out) > 1 else out[0]
