"""Multi-head latent attention (MLA), which caches one short vector for each token in place of every head's KV."""

from dataclasses import replace

import torch
from torch import Tensor

from octavo.worker.kernels.interface import MOST_GATHERED_KEYS, MOST_SCORES, HeadTransform, LatentShape, UpProjection
from octavo.worker.layers.attention import Attention
from octavo.worker.layers.base import Batch
from octavo.worker.layers.norm import RMSNorm
from octavo.worker.layers.rope import Rope
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads, scaled
from octavo.worker.loader.stored import StoredLinear


class LatentAttention(Attention):
    """It loads `kv_b_proj`. Each rank has its own heads, whose rotated part comes last, and caches the whole latent.

    `kv_b_proj` is kept as floats, a matrix for each head, so an adapter that changes it is refused.
    """

    def __init__(
        self,
        loader: Loader,
        heads: Heads,
        latent: LatentShape,
        norm: RMSNorm,
        rope: Rope,
        scale: float,
        interleaved: bool,
    ) -> None:
        super().__init__(heads, scale=scale, rope=rope)
        self.params, self.rope_dim = replace(self.params, latent=latent), latent.rope_dim
        self.token_shape, plain = (1, 1, latent.rank + latent.rope_dim), heads.dim - latent.rope_dim
        self._query_transform = HeadTransform(heads.dim, None, plain, interleaved)
        self._key_transform = HeadTransform(self.token_shape[2], norm.params, latent.rank, interleaved)
        width = plain + latent.value_dim
        stored = StoredLinear(f"{loader.prefix}kv_b_proj", latent.rank, heads.count * width, sensitive=True)
        weight = loader.read(stored, scaled(heads.queries, width), range(latent.rank))
        self.up = UpProjection(*loader.by_head(weight, width, plain))

    def forward(self, queries: Tensor, latents: Tensor, batch: Batch, selected: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """Takes `kv_a_proj_with_mqa`'s output as `latents`, and overwrites `queries`. Returns each head's values."""
        assert batch.attend and self.rope
        self.claim(batch)
        self.check_width(queries, self.params.heads * self.params.head_dim)
        self.check_width(latents, self.token_shape[2], "latents")
        place = (batch.cos_sin[self.rope, self.rope_dim], self.kv_cache, batch.slot_mapping, self.params.page_table)
        queries = batch.kernels.store_latents(queries, latents, self._query_transform, self._key_transform, *place)
        return batch.kernels.attend_latent(batch.attend, queries, self.kv_cache, self.params, self.up, selected)

    def workspace_bytes(self, step_tokens: int, slots: int, max_length: int, dtype: torch.dtype) -> int:
        """The larger of what its two ways need: absorbed queries and partial sums, or expanded keys and values."""
        heads = self.params.heads
        absorbed = 2 * step_tokens * heads * self.token_shape[2] * dtype.itemsize
        partial_sums = MOST_SCORES // 2 * torch.float32.itemsize
        expanded = 4 * min(MOST_GATHERED_KEYS, slots * max_length * heads) * self.params.head_dim * dtype.itemsize
        return max(absorbed + partial_sums, expanded)
