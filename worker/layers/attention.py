"""Paged attention. Each layer declares the kind of KV cache that it needs, and `kv_cache.py` gives it the memory."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo.protocol.messages.capacity import CrossAttentionSpec, FullAttentionSpec, KVCacheSpec, SlidingWindowSpec
from octavo.worker.kernels.interface import AttentionParams, Norm
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from octavo.worker.layers.norm import NormLayer, RMSNorm
from octavo.worker.layers.rope import Rope
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads


class CachingLayer(Layer):
    """A layer that keeps KV in pages. A `cache_spec` of None asks for no pages of its own."""

    cache_spec: KVCacheSpec | None
    # As `KVFormat` lays out the tokens that the pool holds, each of `token_shape`.
    kv_cache: Tensor

    def __init__(self, heads: Heads, scale: float | None, **options: object) -> None:
        params = AttentionParams(len(heads.queries), len(heads.kv), heads.dim, scale or heads.dim**-0.5)
        self.params = replace(params, **options)  # type: ignore[arg-type]
        self.token_shape = (2, params.kv_heads, params.head_dim)

    def claim(self, batch: Batch) -> None:
        if self in batch.attended:
            raise ValueError(
                "an Attention holds one layer's KV, so a model that repeats a layer needs one for each use"
            )
        batch.attended.add(self)

    def workspace_bytes(self, step_tokens: int, slots: int, max_length: int, dtype: torch.dtype) -> int:
        """A bound on the memory that it needs at long contexts, which start-up's largest step does not reach."""
        return 0

    def _store(
        self,
        qkv: Tensor,
        batch: Batch,
        params: AttentionParams,
        cos_sin: Tensor | None = None,
        qk_norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        self.check_width(qkv, (params.heads + 2 * params.kv_heads) * params.head_dim)
        return batch.kernels.rotate_and_store(qkv, params, cos_sin, qk_norms, self.kv_cache, batch.slot_mapping)

    def _attend_encoder(self, queries: Tensor, batch: Batch, params: AttentionParams) -> Tensor:
        assert batch.attend_encoder
        self.check_width(queries, params.heads * params.head_dim)
        return batch.attend_encoder(queries.unflatten(1, (params.heads, -1)), self.kv_cache, params).flatten(1)


class Attention(CachingLayer):
    """Causal self-attention, with the QK norms, RoPE and the write to the KV cache that come before it.

    `AttentionParams` says what the other keywords do. The default scale is the head size to the -1/2.
    """

    def __init__(
        self,
        heads: Heads,
        *,
        scale: float | None = None,
        rope: Rope | None = None,
        qk_norms: tuple[NormLayer, NormLayer] | None = None,
        norms_values: bool = False,
        window: int = 0,
        chunked: bool = False,
        softcap: float = 0.0,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        masking = {"window": window, "chunked": chunked}
        super().__init__(heads, scale, norms_values=norms_values, softcap=softcap, bias=bias, sinks=sinks, **masking)
        self.cache_spec = SlidingWindowSpec(window) if window else FullAttentionSpec()
        if not all(norm.params.bias is None and norm.size == heads.dim for norm in qk_norms or ()):
            raise ValueError("qk_norms must be RMSNorms of one head's size. Apply any other norm before attention")
        self.rope, self._qk_norms = rope, (qk_norms[0].params, qk_norms[1].params) if qk_norms else None
        # The size from which RoPE's frequencies follow.
        self.rope_dim = heads.dim

    def forward(self, qkv: Tensor, batch: Batch, selected: Tensor | None = None) -> Tensor:
        """Takes the queries, keys and values side by side, and overwrites them. Returns [tokens, heads * head size].

        `selected` comes from an `Indexer`, and is for attention without a window, a soft cap, a bias or sinks.
        """
        assert batch.attend
        self.claim(batch)
        cos_sin = batch.cos_sin[self.rope, self.rope_dim] if self.rope else None
        queries = self._store(qkv, batch, self.params, cos_sin, self._qk_norms)
        if selected is not None:
            assert self.params.plain and not self.params.window
            return batch.kernels.attend_selected(batch.attend, queries, self.kv_cache, self.params, selected).flatten(1)
        return batch.attend(queries, self.kv_cache, self.params).flatten(1)


class BidirectionalAttention(Attention):
    """Self-attention in an encoder that has no decoder. A `window` reaches equally far on both sides.

    Its KV is needed only until the next layer, so all layers share one layer's memory.
    """

    def __init__(self, heads: Heads, *, rope: Rope | None = None, window: int = 0, bias: Tensor | None = None) -> None:
        super().__init__(heads, rope=rope, window=window, bias=bias)
        self.params, self.cache_spec = replace(self.params, causal=False), None

    def forward(self, qkv: Tensor, batch: Batch, selected: Tensor | None = None) -> Tensor:
        assert selected is None and batch.attend_encoder
        cos_sin = batch.cos_sin[self.rope, self.rope_dim] if self.rope else None
        queries = self._store(qkv, batch, self.params, cos_sin)
        return batch.attend_encoder(queries, self.kv_cache, self.params).flatten(1)


class SharedKVAttention(Attention):
    """Attends with its own queries to the KV of an earlier layer, `source`, and so holds none."""

    def __init__(self, source: Attention, q_norm: RMSNorm) -> None:
        vars(self).update(vars(source))  # it has the source's heads, window and RoPE
        self.source, self.cache_spec, self._qk_norms = source, None, (q_norm.params, q_norm.params)

    def forward(self, qkv: Tensor, batch: Batch, selected: Tensor | None = None) -> Tensor:
        """Takes the queries alone, and overwrites them."""
        assert selected is None and batch.attend and self.source in batch.attended
        params, cache = self.source.params, self.source.kv_cache
        self.check_width(qkv, params.heads * params.head_dim)
        cos_sin = batch.cos_sin[self.rope, params.head_dim] if self.rope else None
        without_kv = replace(params, kv_heads=0)
        queries = batch.kernels.rotate_and_store(qkv, without_kv, cos_sin, self._qk_norms, cache, batch.slot_mapping)
        return batch.attend(queries, cache, params).flatten(1)


class CrossAttention(CachingLayer):
    """x + attention over the encoder's output. `names` are those of its query, key, value and output layers."""

    def __init__(
        self,
        loader: Loader,
        names: Sequence[str],
        size: int,
        heads: Heads,
        scale: float | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__(heads, scale, causal=False)
        self.cache_spec = CrossAttentionSpec()
        self.q_proj = ColumnParallelLinear(loader, names[0], size, heads.size, heads.share, bias=bias)
        self.kv_proj = ColumnParallelLinear(loader, names[1:3], size, heads.kv_size, heads.kv_share, bias=bias)
        self.o_proj = RowParallelLinear(loader, names[3], heads.size, size, heads.share, bias=bias)

    def store(self, encoded: Tensor, batch: Batch) -> None:
        """Ends the encoder's pass, so the keys and values are computed once for each request."""
        self._store(self.kv_proj(encoded, batch), batch, replace(self.params, heads=0))

    def forward(self, x: Tensor, batch: Batch, norm: NormLayer | None = None) -> Tensor:
        attended = self._attend_encoder(self.q_proj(x, batch, norm=norm), batch, self.params)
        return self.o_proj(attended, batch, residual=x)


class EncoderAttention(CachingLayer):
    """An encoder's self-attention, in two halves, since all keys must be stored before any query attends.

    Its KV is needed only until the next layer, so it borrows the pages that cross-attention fills last.
    """

    def __init__(self, heads: Heads, *, scale: float | None = None, bias: Tensor | None = None) -> None:
        super().__init__(heads, scale, causal=False, bias=bias)
        self.cache_spec = None

    def store(self, qkv: Tensor, batch: Batch) -> Tensor:
        """Stores the keys and values, and returns the queries."""
        return self._store(qkv, batch, self.params).flatten(1)

    def forward(self, queries: Tensor, batch: Batch) -> Tensor:
        params = self.params if batch.chunk_bias is None else replace(self.params, bias=batch.chunk_bias)
        return self._attend_encoder(queries, batch, params)
