"""Paged attention in torch. Rows of similar size are padded into a few buckets, so no loop runs over sequences."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import AttentionParams, PageTables, Rows
from octavo.worker.kernels.reference.fp8 import gather_kv

# Rows shorter than this share a bucket: padding them costs less than another round of operators.
_SHORT_KEYS = 256
# Bounds on one bucket's gathered keys and its mask. A single row may pass them.
_BUCKET_KEYS = 1 << 15
_BUCKET_SCORES = 1 << 22
# A mask larger than the first is not kept for the next layer. It is built in pieces the size of the second.
_KEPT_MASK_VALUES, _PIECE_MASK_VALUES = 1 << 26, 1 << 22


def kv_indices(keys: PageTables, page_table: int, slots: Tensor, positions: Tensor) -> Tensor:
    """The rows of the KV cache that hold these positions of these slots. The two are broadcast together."""
    if beams := keys.indirection:
        slots = torch.where(positions >= beams.starts[slots], beams.slots[slots, positions], slots)
    pages = keys.pages[page_table, slots, positions // keys.page_tokens]
    return pages.long() * keys.page_tokens + positions % keys.page_tokens


class _Bucket:
    """Rows that are padded to one size, and computed in one call."""

    def __init__(self, rows: Rows, keys: PageTables, members: NDArray[np.int64]) -> None:
        device = rows.slots.device
        counts = rows.counts[members, None]
        starts = (np.cumsum(rows.counts) - rows.counts)[members, None]
        self.rows, self.queries, self.keys = len(members), int(counts.max()), int(rows.length_bounds[members].max())
        # Padding repeats a row's last query.
        offsets = np.minimum(np.arange(self.queries), counts - 1)
        self.tokens = torch.from_numpy(starts + offsets).to(device).flatten()
        slots = rows.slots[torch.from_numpy(members).to(device), None]
        self._lengths = keys.lengths[slots].clamp(min=1)
        self._query_positions = (self._lengths + torch.from_numpy(offsets - counts).to(device)).clamp(min=0)
        self._key_positions = torch.arange(self.keys, device=device)
        self._tables, self._slots, self._rows = keys, slots, rows
        self._indices: dict[tuple[int, int], Tensor] = {}
        self._masks: dict[tuple[object, ...], Tensor] = {}

    def attend(self, queries: Tensor, cache: Tensor, params: AttentionParams) -> Tensor:
        """Attention for this bucket's rows. It takes and returns [rows * queries, heads, dim]."""
        gathered = gather_kv(cache, self._kv_indices(params), queries.dtype).unflatten(0, (self.rows, self.keys))
        parts = gathered.permute(2, 0, 3, 1, 4)
        k, v = parts[0], parts[-1]  # in MLA, one vector is both
        q = queries.view(self.rows, self.queries, params.heads, params.head_dim)
        heads_share_values = params.bias is None and params.sinks is None and not params.softcap
        values_per_query = self.rows * self.keys * params.heads // (params.kv_heads if heads_share_values else 1)
        if values_per_query * self.queries <= _KEPT_MASK_VALUES:
            masking = (params.causal, params.bidirectional_images, params.window, params.chunked)
            if (key := (*masking, params.heads // params.kv_heads, id(params.bias))) not in self._masks:
                self._masks[key] = self._mask(params, q.dtype, slice(None))
            return _attend(q, k, v, self._masks[key], params).flatten(0, 1)
        size = max(_PIECE_MASK_VALUES // values_per_query, 1 if params.latent else 16)
        pieces = [slice(first, first + size) for first in range(0, self.queries, size)]
        out = [_attend(q[:, piece], k, v, self._mask(params, q.dtype, piece), params) for piece in pieces]
        return torch.cat(out, dim=1).flatten(0, 1)

    def _kv_indices(self, params: AttentionParams) -> Tensor:
        """The cache rows to gather. Masked keys point at visible ones, since their pages may be free and hold NaN."""
        if (key := (params.page_table, params.window)) not in self._indices:
            positions = self._key_positions.minimum(self._lengths - 1)
            if params.window:
                positions = positions.maximum(self._query_positions[:, :1] - params.window + 1)
            self._indices[key] = kv_indices(self._tables, params.page_table, self._slots, positions).flatten()
        return self._indices[key]

    def _mask(self, params: AttentionParams, dtype: torch.dtype, piece: slice) -> Tensor:
        """The additive attention mask of that piece of the queries, as [rows, 1 or kv_heads, group * queries, keys]."""
        query_positions, lookaheads = self._query_positions[:, piece], params.lookaheads(self._rows)
        group, queries = params.heads // params.kv_heads, query_positions.shape[1]
        distances = self._key_positions - query_positions[:, :, None]
        hidden = (self._key_positions >= self._lengths[:, :, None]).expand_as(distances)
        if params.causal:
            ahead = 0 if lookaheads is None else lookaheads[self.tokens].view(self.rows, -1, 1)[:, piece]
            hidden = hidden | (distances > ahead)
        if params.window:
            seen = query_positions[:, :, None] % params.window + 1 if params.chunked else params.window
            hidden = hidden | ((-distances if params.causal else distances.abs()) >= seen)
        if params.bias is None:
            added = torch.zeros((self.rows, group, queries, self.keys), dtype=dtype, device=hidden.device)
        else:
            reach = params.bias.shape[1] // 2
            places = distances.clamp_(-reach, reach).add_(reach).view(self.rows, 1, -1).expand(-1, params.heads, -1)
            added = params.bias.to(dtype).expand(self.rows, -1, -1).gather(2, places).unflatten(2, (queries, self.keys))
        return added.masked_fill_(hidden[:, None], -torch.inf).view(self.rows, -1, group * queries, self.keys)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """Attention over [rows, queries, heads, dim]. The query heads of one KV head are treated as more queries."""
    folded = q.transpose(1, 2).reshape(len(q), params.kv_heads, -1, params.head_dim)
    if params.softcap or params.sinks is not None:
        scores = folded.float() @ k.float().mT * params.scale
        scores = (torch.tanh(scores / params.softcap) * params.softcap if params.softcap else scores) + mask
        if params.sinks is not None:
            sinks = params.sinks.repeat_interleave(q.shape[1]).view(params.kv_heads, -1, 1)
            scores = torch.cat([scores, sinks.expand(len(q), -1, -1, -1)], dim=3)
        out: Tensor = scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v
    else:
        out = functional.scaled_dot_product_attention(folded, k, v, mask, scale=params.scale)
    return out.reshape(len(q), params.heads, q.shape[1], -1).transpose(1, 2)


class PlannedAttention:
    """A step's attention, built once and called by each layer. A row's queries are its last positions."""

    def __init__(self, rows: Rows, keys: PageTables) -> None:
        self.rows, self.keys = rows, keys

    @cached_property
    def _buckets(self) -> list[_Bucket]:
        counts, lengths = self.rows.counts, self.rows.length_bounds
        classes = np.ceil(np.log2(counts)) * 64 + np.ceil(np.log2(np.maximum(lengths, _SHORT_KEYS)))
        buckets = []
        for size_class in np.unique(classes):
            members = np.flatnonzero(classes == size_class)
            most_keys, most_queries = int(lengths[members].max()), int(counts[members].max())
            size = max(1, min(_BUCKET_KEYS, _BUCKET_SCORES // most_queries) // most_keys)
            buckets += [_Bucket(self.rows, self.keys, members[i : i + size]) for i in range(0, len(members), size)]
        return buckets

    def __call__(self, queries: Tensor, cache: Tensor, params: AttentionParams) -> Tensor:
        first = self._buckets[0]
        if len(self._buckets) == 1 and first.rows * first.queries == len(queries):
            return first.attend(queries, cache, params)
        out = queries.new_empty(queries.shape)
        for bucket in self._buckets:
            out.index_copy_(0, bucket.tokens, bucket.attend(queries.index_select(0, bucket.tokens), cache, params))
        return out
