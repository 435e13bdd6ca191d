"""The part of `CheckedKernels` that checks latent and sparse attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from octavo.worker.kernels import reference
from octavo.worker.kernels.interface import (
    FP8,
    Attend,
    AttentionParams,
    HeadTransform,
    Kernels,
    KeyBudget,
    UpProjection,
)
from octavo.worker.kernels.reference import sparse
from octavo.worker.kernels.reference.attention import PlannedAttention, kv_indices

_REFERENCE = reference.KERNELS
# An indexer that is checked keeps only this many groups, since the dummy prompts are within a real budget.
_CHECKED_GROUPS = 3


@dataclass(frozen=True)
class CheckedPlan:
    """A step's attention, with the two plans that it compares."""

    attend: Attend
    fast: Attend
    plain: PlannedAttention

    def __call__(self, queries: Tensor, cache: Tensor, params: AttentionParams) -> Tensor:
        return self.attend(queries, cache, params)


class CheckedLatentKernels:
    """Its methods take the place of the kernels of their names, and each `plan` is a `CheckedPlan`."""

    def __init__(
        self, fast: Kernels, cache_tokens: int, is_due: Callable[..., bool], compare: Callable[..., Tensor]
    ) -> None:
        self._fast, self._cache_tokens, self._is_due, self._compare = fast, cache_tokens, is_due, compare

    def store_latents(
        self,
        queries: Tensor,
        keys: Tensor,
        query_transform: HeadTransform,
        key_transform: HeadTransform,
        cos_sin: Tensor,
        cache: Tensor,
        slot_mapping: Tensor,
        page_table: int,
    ) -> Tensor:
        shared, expected = (query_transform, key_transform, cos_sin), None
        if self._is_due("latents", queries.shape, keys.shape):
            expected = reference.latent.transform_queries(queries.float(), query_transform, cos_sin)
        queries = self._fast.store_latents(queries, keys, *shared, cache, slot_mapping, page_table)
        if expected is not None:
            written = reference.fp8.gather_kv(cache, slot_mapping[page_table], keys.dtype).flatten(1)
            own = reference.pointwise.transform_heads(keys.float(), key_transform, cos_sin)
            self._compare("latent write", written, own, in_fp8=cache.dtype == FP8)
        return self._compare("latent RoPE", queries, expected)

    def attend_latent(
        self,
        plan: Attend,
        queries: Tensor,
        cache: Tensor,
        params: AttentionParams,
        up: UpProjection,
        selected: Tensor | None,
    ) -> Tensor:
        plan, expected = cast(CheckedPlan, plan), None
        if self._is_due("latent attention", queries.shape, plan.plain.rows.decode_rows, selected is None):
            wide = UpProjection(cast(Tensor, up.keys).float(), cast(Tensor, up.values).float())
            held = cache[: self._cache_tokens].float()
            expected = _REFERENCE.attend_latent(plan.plain, queries.float(), held, params, wide, selected)
        ours = self._fast.attend_latent(plan.fast, queries, cache, params, up, selected)
        return self._compare("latent attention", ours, expected)

    def pool_keys(
        self,
        plan: Attend,
        queries: Tensor,
        cache: Tensor,
        params: AttentionParams,
        transform: HeadTransform,
        rope_table: Tensor,
        group: int,
    ) -> None:
        plan, held, rest = cast(CheckedPlan, plan), cache[: self._cache_tokens], (params, transform, rope_table, group)
        expected = held.float().clone() if self._is_due("pooling", queries.shape) else None
        self._fast.pool_keys(plan.fast, queries, cache, *rest)
        if expected is not None:
            _REFERENCE.pool_keys(plan.plain, queries.float(), expected, *rest)
            own = kv_indices(plan.plain.keys, params.page_table, *sparse.locate(plan.plain))
            self._compare(
                "key pooling", reference.fp8.gather_kv(held, own, queries.dtype), expected[own], cache.dtype == FP8
            )

    def select_keys(
        self,
        plan: Attend,
        queries: Tensor,
        weights: Tensor | None,
        cache: Tensor,
        params: AttentionParams,
        budget: KeyBudget,
    ) -> Tensor | None:
        plan, given = cast(CheckedPlan, plan), (queries, weights, cache, params)
        if not self._is_due("selection", queries.shape):
            return self._fast.select_keys(plan.fast, *given, budget)
        budget = KeyBudget(_CHECKED_GROUPS * budget.group, budget.group)
        ours = self._fast.select_keys(plan.fast, *given, budget)
        if ours is not None and (theirs := _REFERENCE.select_keys(plan.plain, *given, budget)) is not None:
            self._compare("key selection", ours[:, budget.tokens :], theirs[:, budget.tokens :])
            # A near tie may go either way, so the groups are compared by their scores.
            for own, scores in sparse.score_keys(plan.plain, *given, budget.group):
                scores = torch.nn.functional.pad(scores.nan_to_num(neginf=0), (0, 1))
                kept = [scores.gather(1, one[own].long() // budget.group % scores.shape[1]) for one in (ours, theirs)]
                self._compare("key selection", kept[0].sort().values, kept[1].sort().values)
        return ours

    def attend_selected(
        self, plan: Attend, queries: Tensor, cache: Tensor, params: AttentionParams, selected: Tensor
    ) -> Tensor:
        plan, expected = cast(CheckedPlan, plan), None
        if self._is_due("sparse attention", queries.shape):
            held = cache[: self._cache_tokens].float()
            expected = _REFERENCE.attend_selected(plan.plain, queries.float(), held, params, selected)
        return self._compare(
            "sparse attention", self._fast.attend_selected(plan.fast, queries, cache, params, selected), expected
        )
