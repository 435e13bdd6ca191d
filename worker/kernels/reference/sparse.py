"""Sparse attention in torch: an indexer scores a sequence's keys, and each query attends only to its best."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import MOST_SCORES, Attend, AttentionParams, HeadTransform, KeyBudget
from octavo.worker.kernels.reference.attention import PlannedAttention, kv_indices
from octavo.worker.kernels.reference.fp8 import gather_kv, store_kv
from octavo.worker.kernels.reference.pointwise import transform_heads

# Each piece of work makes a few temporary tensors of this many values.
_PIECE_VALUES = MOST_SCORES // 8


def locate(plan: PlannedAttention) -> tuple[Tensor, Tensor]:
    """Each token's slot and position."""
    rows, tokens = plan.rows, int(plan.rows.counts.sum())
    row_of = torch.repeat_interleave(rows.query_starts.diff(), output_size=tokens)
    slots = rows.slots[row_of]
    return slots, plan.keys.lengths[slots] - rows.query_starts[row_of + 1] + torch.arange(tokens, device=slots.device)


def pool_keys(
    plan: Attend,
    queries: Tensor,
    cache: Tensor,
    params: AttentionParams,
    transform: HeadTransform,
    rope_table: Tensor,
    group: int,
) -> None:
    """Where a token ends a group, replaces its cached key with the group's mean, transformed at the group's start.

    The other keys stay as they are, so a group can be pooled again when a draft token is rejected. `queries` only
    gives the number of tokens.
    """
    plan = cast(PlannedAttention, plan)
    slots, positions = locate(plan)
    members = (positions[:, None] + torch.arange(1 - group, 1, device=slots.device)).clamp(min=0)
    indices = kv_indices(plan.keys, params.page_table, slots[:, None], members)
    keys = gather_kv(cache, indices.flatten(), queries.dtype).view(len(slots), group, -1)
    pooled = transform_heads(keys.float().mean(dim=1), transform, rope_table[members[:, 0]]).to(keys.dtype)
    kept = torch.where(positions[:, None] % group == group - 1, pooled, keys[:, -1])
    store_kv(cache, indices[:, -1], kept[:, None, None])


def score_keys(
    plan: PlannedAttention, queries: Tensor, weights: Tensor | None, cache: Tensor, params: AttentionParams, group: int
) -> Iterator[tuple[slice, Tensor]]:
    """Yields some of the tokens, and their scores for each group of keys. One that they cannot see whole has -inf."""
    slots, positions = locate(plan)
    wide = queries.float().unflatten(1, (params.heads, -1))
    for count, end, bound in zip(plan.rows.counts, np.cumsum(plan.rows.counts), plan.rows.length_bounds, strict=True):
        lasts = torch.arange(1, bound // group + 1, device=slots.device) * group - 1
        held = lasts.minimum(positions[end - 1])  # what lies past the row's end may be NaN
        indices = kv_indices(plan.keys, params.page_table, slots[end - 1 : end], held)
        keys = gather_kv(cache, indices, queries.dtype).flatten(1).float()
        size = max(_PIECE_VALUES // (params.heads * int(bound)), 1)
        for own in (slice(first, min(first + size, end)) for first in range(end - count, end, size)):
            by_head = (wide[own] @ keys.T).relu_()
            scores = (by_head if weights is None else by_head.mul_(weights[own, :, None])).sum(dim=1)
            yield own, scores.masked_fill_(lasts > positions[own, None], -torch.inf)


def select_keys(
    plan: Attend, queries: Tensor, weights: Tensor | None, cache: Tensor, params: AttentionParams, budget: KeyBudget
) -> Tensor | None:
    """The positions that each token attends to, rising, and then -1: [tokens, `budget.width`].

    A group's score is the sum over the indexer's heads of weight * relu(query . key), with the key that its last token
    has in the cache. A tie goes to the earlier group. A back end may return None if every token sees all its keys.
    """
    plan, group = cast(PlannedAttention, plan), budget.group
    if plan.rows.length_bounds.max() <= budget.width:
        return None
    positions, never = locate(plan)[1][:, None], 2**31 - 1
    offsets, selected = torch.arange(group, device=cache.device), positions.new_empty(len(positions), budget.width)
    for own, scores in score_keys(plan, queries, weights, cache, params, group):
        best, groups = (one[:, : budget.tokens // group, None] for one in scores.sort(descending=True, stable=True))
        chosen = (groups * group + offsets).masked_fill_(best == -torch.inf, never).flatten(1)
        unfinished = (positions[own] + 1) // group * group + offsets[:-1]
        both = functional.pad(torch.cat([chosen, unfinished], dim=1), (0, budget.tokens - chosen.shape[1]), value=never)
        selected[own] = both.sort().values
    return selected.masked_fill_(selected > positions, -1).int()


def attend_selected(plan: Attend, queries: Tensor, cache: Tensor, params: AttentionParams, selected: Tensor) -> Tensor:
    """Attention over each token's selected positions. It takes and returns [tokens, heads, dim]."""
    plan, out = cast(PlannedAttention, plan), queries.new_empty(queries.shape)
    slots, size = locate(plan)[0], max(_PIECE_VALUES // (selected.shape[1] * cache[0].numel()), 1)
    for own in (slice(first, first + size) for first in range(0, len(queries), size)):
        indices = kv_indices(plan.keys, params.page_table, slots[own, None], selected[own].clamp(min=0))
        parts = gather_kv(cache, indices.flatten(), queries.dtype).unflatten(0, indices.shape).permute(2, 0, 3, 1, 4)
        grouped, seen = queries[own].unflatten(1, (params.kv_heads, -1)), selected[own, None, None] >= 0
        mixed = functional.scaled_dot_product_attention(grouped, parts[0], parts[-1], seen, scale=params.scale)
        out[own] = mixed.flatten(1, 2)
    return out
