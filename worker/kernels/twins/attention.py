"""Paged attention in torch. Rows of like size are padded into a few buckets, so no loop runs over sequences."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import AttentionRule, Keys, Rows

# Rows shorter than this share a bucket: padding them costs less than another round of operators.
_SHORT_KEYS = 256
# Bounds on one bucket's gathered keys and its mask. A single row may pass them.
_BUCKET_KEYS = 1 << 15
_BUCKET_SCORES = 1 << 22


def key_cells(keys: Keys, slots: Tensor, positions: Tensor) -> Tensor:
    """The cells of the cache that hold these positions of these slots. The two are broadcast together."""
    owners = slots if keys.ancestry is None else keys.ancestry[slots, positions]
    pages = keys.pages[owners, positions // keys.page_tokens].long()
    return pages * keys.page_tokens + positions % keys.page_tokens


class _Bucket:
    def __init__(self, rows: Rows, keys: Keys, members: NDArray[np.int64]) -> None:
        device = rows.slots.device
        counts = rows.counts[members, None]
        starts = (np.cumsum(rows.counts) - rows.counts)[members, None]
        self.rows, self.queries, self.keys = len(members), int(counts.max()), int(rows.length_bounds[members].max())
        # Padding repeats a row's last query and last key. It never reads a stale cell, which could hold NaN.
        offsets = np.minimum(np.arange(self.queries), counts - 1)
        self.tokens = torch.from_numpy(starts + offsets).to(device).flatten()
        slots = rows.slots[torch.from_numpy(members).to(device), None]
        self._lengths = keys.lengths[slots].clamp(min=1)
        self._query_positions = (self._lengths + torch.from_numpy(offsets - counts).to(device)).clamp(min=0)
        self._key_positions = torch.arange(self.keys, device=device)
        self.cells = key_cells(keys, slots, self._key_positions.minimum(self._lengths - 1)).flatten()
        self._masks: dict[tuple[object, ...], Tensor] = {}

    def mask(self, rule: AttentionRule, dtype: torch.dtype) -> Tensor:
        """Additive, [rows, 1 or kv_heads, group * queries, keys]. Layers with the same rule share it."""
        key = (rule.causal, rule.window, id(rule.bias))
        if key not in self._masks:
            distances = self._key_positions - self._query_positions[:, :, None]
            hidden = (self._key_positions >= self._lengths[:, :, None]).expand_as(distances)
            if rule.causal:
                hidden = hidden | (distances > 0)
            if rule.window:
                hidden = hidden | (distances <= -rule.window)
            if rule.bias is None:
                shape = (self.rows, rule.heads // rule.kv_heads, self.queries, self.keys)
                added = torch.zeros(shape, dtype=dtype, device=hidden.device)
            else:
                reach = rule.bias.shape[1] // 2
                added = rule.bias[:, distances.clamp(-reach, reach) + reach].transpose(0, 1).to(dtype)
            self._masks[key] = added.masked_fill_(hidden[:, None], -torch.inf).reshape(
                self.rows, -1, rule.heads // rule.kv_heads * self.queries, self.keys
            )
        return self._masks[key]

    def attend(self, queries: Tensor, cache: Tensor, rule: AttentionRule) -> Tensor:
        """Takes and returns [rows * queries, heads, dim]. A KV head's group is folded into its queries."""
        gathered = cache.index_select(0, self.cells).view(self.rows, self.keys, 2, rule.kv_heads, rule.head_dim)
        k, v = gathered.permute(2, 0, 3, 1, 4)
        q = queries.view(self.rows, self.queries, rule.heads, rule.head_dim).transpose(1, 2)
        q = q.reshape(self.rows, rule.kv_heads, -1, rule.head_dim)
        mask = self.mask(rule, q.dtype)
        if rule.softcap:
            scores = torch.tanh(q.float() @ k.float().mT * (rule.scale / rule.softcap)) * rule.softcap
            mixed: Tensor = (scores + mask).softmax(-1).to(v.dtype) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=rule.scale)
        return mixed.reshape(self.rows, rule.heads, self.queries, -1).transpose(1, 2).flatten(0, 1)


class PlannedAttention:
    """Built once a step and called by each layer. A row's queries are the last positions of its keys."""

    def __init__(self, rows: Rows, keys: Keys) -> None:
        self._rows, self._keys = rows, keys

    @cached_property
    def _buckets(self) -> list[_Bucket]:
        counts, lengths = self._rows.counts, self._rows.length_bounds
        classes = np.ceil(np.log2(counts)) * 64 + np.ceil(np.log2(np.maximum(lengths, _SHORT_KEYS)))
        buckets = []
        for size_class in np.unique(classes):
            members = np.flatnonzero(classes == size_class)
            most_keys, most_queries = int(lengths[members].max()), int(counts[members].max())
            size = max(1, min(_BUCKET_KEYS, _BUCKET_SCORES // most_queries) // most_keys)
            buckets += [_Bucket(self._rows, self._keys, members[i : i + size]) for i in range(0, len(members), size)]
        return buckets

    def __call__(self, queries: Tensor, cache: Tensor, rule: AttentionRule) -> Tensor:
        first = self._buckets[0]
        if len(self._buckets) == 1 and first.rows * first.queries == len(queries):
            return first.attend(queries, cache, rule)
        mixed = queries.new_empty(queries.shape)
        for bucket in self._buckets:
            mixed.index_copy_(0, bucket.tokens, bucket.attend(queries.index_select(0, bucket.tokens), cache, rule))
        return mixed
