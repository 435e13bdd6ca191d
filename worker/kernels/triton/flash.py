"""FlashAttention for the prefills that it can take, over KV gathered from the pages."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from octavo.worker.kernels.interface import MOST_GATHERED_KEYS, AttentionParams, PageTables, Rows
from octavo.worker.kernels.reference.attention import kv_indices
from octavo.worker.kernels.reference.fp8 import gather_kv
from octavo.worker.kernels.triton.attention import PagedAttention

# (q, k, v, query starts, key starts, most queries, most keys, scale), causal with the ends aligned.
Varlen = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int, int, float], Tensor]
Paged = Callable[[Rows, PageTables], PagedAttention]

# With few queries over many keys, the copy costs more than the faster kernel saves.
_MOST_KEYS_PER_QUERY = 64


def from_package(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, most_q: int, most_k: int, scale: float
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    out: Tensor = flash_attn_varlen_func(q, k, v, q_starts, k_starts, most_q, most_k, softmax_scale=scale, causal=True)
    return out


def from_torch(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, most_q: int, most_k: int, scale: float
) -> Tensor:
    # torch.nn.attention.varlen wraps this operator, but its signature differs across the versions that we support.
    forward = torch.ops.aten._flash_attention_forward
    out: Tensor = forward(q, k, v, q_starts, k_starts, most_q, most_k, 0.0, True, False, scale=scale)[0]
    return out


def takes(params: AttentionParams, dtype: torch.dtype, most_keys: int) -> bool:
    if params.latent:  # it is given the latents' expansion, with the values padded to the keys' width
        return params.latent.value_dim <= params.head_dim and takes(replace(params, latent=None), dtype, most_keys)
    sees_all = not 0 < params.window < most_keys
    return params.plain and sees_all and dtype != torch.float32 and params.head_dim % 8 == 0 and params.head_dim <= 256


def implementations(params: AttentionParams, dtype: torch.dtype) -> dict[str, Varlen]:
    """The installed FlashAttentions that can run this attention, by name, best first."""
    package = {"the flash-attn package": from_package} if importlib.util.find_spec("flash_attn") else {}
    return {**package, "torch's FlashAttention": from_torch} if takes(params, dtype, most_keys=0) else {}


class FlashPrefill:
    """Gives prefills to FlashAttention. Decoding rows, and prefills that it cannot take, go to the paged kernel."""

    def __init__(self, varlen: Varlen, rows: Rows, keys: PageTables, paged: Paged = PagedAttention) -> None:
        self.varlen, self.rows, self.keys, self.paged = varlen, rows, keys, paged(rows, keys)
        counts, lengths = rows.counts[rows.decode_rows :], rows.length_bounds[rows.decode_rows :]
        self._total_keys = int(lengths.sum(dtype=np.int64))
        self.suits = 0 < self._total_keys <= min(MOST_GATHERED_KEYS, _MOST_KEYS_PER_QUERY * int(counts.sum()))
        self.most_queries, self.most_keys = int(counts.max(initial=0)), int(lengths.max(initial=0))

    @cached_property
    def layout(self) -> tuple[list[Tensor], Tensor, Tensor]:
        """The rows of the cache to gather for each page table, and where each row's queries and keys start."""
        slots = self.rows.slots[self.rows.decode_rows :]
        lengths = self.keys.lengths[slots]
        key_starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        row_of = torch.repeat_interleave(lengths, output_size=self._total_keys)
        positions = torch.arange(self._total_keys, device=slots.device) - key_starts[row_of]
        query_starts = self.rows.query_starts[self.rows.decode_rows :] - self.paged.decode_tokens
        indices = [kv_indices(self.keys, table, slots[row_of], positions) for table in range(len(self.keys.pages))]
        return indices, query_starts, key_starts

    def __call__(self, queries: Tensor, cache: Tensor, params: AttentionParams) -> Tensor:
        if not (self.suits and takes(params, queries.dtype, self.most_keys) and params.lookaheads(self.rows) is None):
            return self.paged(queries, cache, params)
        indices, query_starts, key_starts = self.layout
        first = self.paged.decode_tokens
        k, v = gather_kv(cache, indices[params.page_table], queries.dtype).unbind(1)
        prefilled = self.varlen(
            queries[first:], k, v, query_starts, key_starts, self.most_queries, self.most_keys, params.scale
        )
        if not first:
            return prefilled
        out = queries.new_empty(queries.shape)
        self.paged.decode(queries, cache, params, out)
        out[first:] = prefilled
        return out
