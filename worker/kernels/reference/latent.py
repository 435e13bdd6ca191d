"""Multi-head latent attention (MLA) in torch.

The cache holds each token's latent, and no head's key or value is ever computed from it. Instead `kv_b_proj` is
absorbed: its keys' half is applied to the queries, and its values' half to the result. What is left is attention with
one KV head.
"""

from dataclasses import replace

import torch
from torch import Tensor

from octavo.worker.kernels.interface import Attend, AttentionParams, HeadTransform, UpProjection
from octavo.worker.kernels.reference.fp8 import store_kv
from octavo.worker.kernels.reference.pointwise import transform_heads
from octavo.worker.kernels.reference.sparse import attend_selected


def absorbed(params: AttentionParams) -> AttentionParams:
    """The attention that is left once `kv_b_proj` is absorbed."""
    assert params.latent
    return replace(params, kv_heads=1, head_dim=params.latent.rank + params.latent.rope_dim)


def store(
    queries: Tensor,
    keys: Tensor,
    query_transform: HeadTransform,
    key_transform: HeadTransform,
    cos_sin: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    page_table: int,
) -> Tensor:
    """Transforms each token's one key and writes it to the cache, and returns its transformed queries.

    It serves MLA's latents and an indexer's keys. `queries` is [tokens, heads * dim], and may be overwritten.
    """
    store_kv(cache, slot_mapping[page_table], transform_heads(keys, key_transform, cos_sin)[:, None, None])
    return transform_queries(queries, query_transform, cos_sin)


def transform_queries(queries: Tensor, transform: HeadTransform, cos_sin: Tensor) -> Tensor:
    """A `cos_sin` of odd width ends in a scale for each token's queries."""
    transformed = transform_heads(queries, transform, cos_sin)
    return transformed.mul_(cos_sin[:, -1:]) if cos_sin.shape[1] % 2 else transformed


def attend(
    plan: Attend, queries: Tensor, cache: Tensor, params: AttentionParams, up: UpProjection, selected: Tensor | None
) -> Tensor:
    """Takes [tokens, heads * head_dim] and returns [tokens, heads * value_dim]. `selected` is from `select_keys`."""
    assert params.latent and isinstance(up.keys, Tensor) and isinstance(up.values, Tensor)
    plain, rotated = queries.unflatten(1, (params.heads, -1)).tensor_split([-params.latent.rope_dim], dim=2)
    wide = torch.cat([torch.einsum("thd,hrd->thr", plain, up.keys), rotated], dim=2)
    inner = absorbed(params)
    mixed = plan(wide, cache, inner) if selected is None else attend_selected(plan, wide, cache, inner, selected)
    return torch.einsum("thr,hvr->thv", mixed[:, :, : params.latent.rank], up.values).flatten(1)
