"""Chooses and weighs each token's experts, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.interface import Routing
from octavo.worker.kernels.triton.grids import power_of_two

# An expert whose score is NaN ranks above one outside the best groups, and both above one that cannot be chosen.
_NOT_A_NUMBER, _DROPPED, _ABSENT = tl.constexpr(-1e30), tl.constexpr(-1e35), tl.constexpr(-float("inf"))


@triton.jit
def _keep_best_groups(
    choice, TOP_GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, MEMBER_BLOCK: tl.constexpr, BY_BEST: tl.constexpr
):
    grouped, groups = choice.reshape(GROUP_BLOCK, MEMBER_BLOCK), tl.arange(0, GROUP_BLOCK)
    is_best = tl.arange(0, MEMBER_BLOCK)[None, :] == tl.argmax(grouped, 1)[:, None]
    totals = tl.max(grouped, 1) + (0.0 if BY_BEST else tl.max(tl.where(is_best, _ABSENT, grouped), 1))
    ties = (totals[None, :] == totals[:, None]) & (groups[None, :] < groups[:, None])
    ranks = tl.sum(((totals[None, :] > totals[:, None]) | ties).to(tl.int32), 1)
    kept = tl.where((ranks < TOP_GROUPS)[:, None], grouped, tl.minimum(grouped, _DROPPED))
    return kept.reshape(GROUP_BLOCK * MEMBER_BLOCK)


@triton.jit
def _route(
    logits, correction_bias, expert_scales, routes, eps, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, MEMBER_BLOCK: tl.constexpr,
    BY_BEST: tl.constexpr,
):  # fmt: skip
    token, places = tl.program_id(0), tl.arange(0, GROUP_BLOCK * MEMBER_BLOCK)
    ids = places // MEMBER_BLOCK * (EXPERTS // GROUPS) + places % MEMBER_BLOCK
    real = (places % MEMBER_BLOCK < EXPERTS // GROUPS) & (ids < EXPERTS)
    values = tl.load(logits + token * EXPERTS + ids, real, _ABSENT).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(values)
    else:
        scores = tl.exp(values - tl.max(values, 0))
        scores /= tl.sum(scores, 0)
    choice = scores
    if correction_bias is not None:
        choice = scores + tl.load(correction_bias + ids, real, 0.0)
    # A token whose logits are NaN must still get distinct, real experts. Its weights carry the NaN on.
    choice = tl.where(real, tl.where(choice > _NOT_A_NUMBER, choice, _NOT_A_NUMBER), _ABSENT)
    if TOP_GROUPS < GROUPS:
        choice = _keep_best_groups(choice, TOP_GROUPS, GROUP_BLOCK, MEMBER_BLOCK, BY_BEST)
    ranks = tl.full(places.shape, -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = places == tl.argmax(choice, 0)
        choice, ranks = tl.where(best, _ABSENT, choice), tl.where(best, rank, ranks)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0), 0) + eps
    if expert_scales is not None:
        scores *= tl.load(expert_scales + ids, real, 0.0)
    tl.store(routes + token * 2 * TOP_K + ranks, ids.to(tl.float32), ranks >= 0)
    tl.store(routes + token * 2 * TOP_K + TOP_K + ranks, scores * scale, ranks >= 0)


def route(logits: Tensor, routing: Routing) -> Tensor:
    (tokens, count), groups = logits.shape, routing.groups
    routes = logits.new_empty(tokens, 2 * routing.top_k, dtype=torch.float32)
    _route[(tokens,)](
        logits.contiguous(), routing.correction_bias, routing.expert_scales, routes, routing.eps, routing.scale,
        EXPERTS=count, TOP_K=routing.top_k, SIGMOID=routing.sigmoid, RENORMALIZE=routing.renormalize,
        GROUPS=groups, TOP_GROUPS=routing.top_groups, BY_BEST=routing.groups_by_best,
        GROUP_BLOCK=power_of_two(groups), MEMBER_BLOCK=power_of_two(count // groups), num_warps=1,
    )  # fmt: skip
    return routes
