"""The indexer of sparse attention, which picks the keys that each token attends to."""

import torch
from torch import Tensor

from octavo.protocol.messages.capacity import FullAttentionSpec
from octavo.worker.kernels.interface import MOST_SCORES, HeadTransform, KeyBudget
from octavo.worker.layers.attention import Attention, CachingLayer
from octavo.worker.layers.base import Batch
from octavo.worker.layers.norm import NormLayer
from octavo.worker.loader.sharding import Shard


class Indexer(CachingLayer):
    """It caches one key of its own for each token, and is whole on every rank, so that all select alike.

    It rotates the start of each head, with the RoPE of `attention`. With groups, the mean of a group's keys is normed,
    and rotated at the group's first position.
    """

    def __init__(
        self,
        attention: Attention,
        heads: int,
        budget: KeyBudget,
        key_norm: NormLayer,
        query_norm: NormLayer | None = None,
        interleaved: bool = False,
    ) -> None:
        assert attention.rope
        super().__init__(Shard().heads(heads, 1, dim := key_norm.size), None)
        self.cache_spec, self.token_shape, self.budget = FullAttentionSpec(), (1, 1, dim), budget
        self._rope = (attention.rope, attention.rope_dim)
        self._query_transform = HeadTransform(dim, query_norm.params if query_norm else None, 0, interleaved)
        self._key_transform = HeadTransform(dim, key_norm.params, 0, interleaved)

    def select(self, queries: Tensor, keys: Tensor, weights: Tensor | None, batch: Batch) -> Tensor | None:
        """What to give an attention layer as `selected`. `weights` are those of the heads. It overwrites `queries`."""
        assert batch.attend
        self.claim(batch)
        kernels, params, cache, group = batch.kernels, self.params, self.kv_cache, self.budget.group
        self.check_width(queries, params.heads * params.head_dim)
        self.check_width(keys, params.head_dim, "keys")
        if weights is not None:
            self.check_width(weights, params.heads, "weights")
        stored_as = self._key_transform if group == 1 else HeadTransform(params.head_dim)
        place = (batch.cos_sin[self._rope], cache, batch.slot_mapping, params.page_table)
        queries = kernels.store_latents(queries, keys, self._query_transform, stored_as, *place)
        if group > 1:
            rope_table = batch.rope_tables[self._rope]
            kernels.pool_keys(batch.attend, queries, cache, params, self._key_transform, rope_table, group)
        return kernels.select_keys(batch.attend, queries, weights, cache, params, self.budget)

    def workspace_bytes(self, step_tokens: int, slots: int, max_length: int, dtype: torch.dtype) -> int:
        """The scores, and two layers' selections. They are needed only once a sequence passes the budget."""
        scores = min(MOST_SCORES, step_tokens * max_length * self.params.heads)
        return 4 * (scores + 2 * step_tokens * self.budget.width) if max_length > self.budget.width else 0
