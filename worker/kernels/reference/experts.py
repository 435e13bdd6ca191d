"""A mixture of experts in torch: tokens are sorted by expert, and each expert that has any runs once."""

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import ClampedSwiGLU, Experts, Packed, Routing, Stacked
from octavo.worker.kernels.reference.packed import multiply_rows
from octavo.worker.kernels.reference.pointwise import activate


def route(logits: Tensor, routing: Routing) -> Tensor:
    """[tokens, 2 * top_k] in float32: the ids of each token's experts, best first, and then their weights."""
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(dim=1)
    choice = scores if routing.correction_bias is None else scores + routing.correction_bias
    if routing.top_groups < routing.groups:
        grouped = choice.unflatten(1, (routing.groups, -1))
        totals = grouped.topk(1 if routing.groups_by_best else 2).values.sum(dim=2)
        dropped = torch.ones_like(totals, dtype=torch.bool).scatter_(1, totals.topk(routing.top_groups).indices, False)
        choice = grouped.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
    ids = choice.topk(routing.top_k).indices
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights /= weights.sum(dim=1, keepdim=True) + routing.eps
    if routing.expert_scales is not None:
        weights *= routing.expert_scales[ids]
    return torch.cat([ids.float(), weights * routing.scale], dim=1)


def mix(
    x: Tensor,
    routes: Tensor,
    experts: Experts,
    residual: Tensor | None = None,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, + residual + shared * sigmoid(shared_gate)."""
    ids, weights = routes.chunk(2, dim=1)
    ordered, pairs = ids.long().flatten().sort()
    used, counts = (part.tolist() for part in ordered.unique_consecutive(return_counts=True))
    tokens = pairs // ids.shape[1]

    def through(inputs: Tensor, matrices: Stacked, bias: Tensor | None) -> Tensor:
        parts = zip(used, inputs.split(counts), strict=True)
        product = torch.cat([_multiply(part, matrices, expert, experts.count) for expert, part in parts])
        return product if bias is None else product.add_(bias.view(experts.count, -1)[ordered])

    inner = _activate(through(x[tokens], experts.up, experts.up_bias), experts)
    weighted = through(inner, experts.down, experts.down_bias) * weights.flatten()[pairs, None]
    total = weighted.new_zeros(x.shape).index_add_(0, tokens, weighted)
    if shared is not None:
        total += shared if shared_gate is None else shared * shared_gate.float().sigmoid()
    return (total if residual is None else total.add_(residual)).to(x.dtype)


def _activate(x: Tensor, experts: Experts) -> Tensor:
    activation = experts.activation
    return (
        clamped_swiglu(x, activation)
        if isinstance(activation, ClampedSwiGLU)
        else activate(x, activation, experts.gated)
    )


def clamped_swiglu(x: Tensor, clamped: ClampedSwiGLU) -> Tensor:
    gate, up = x.clamp(max=clamped.limit).chunk(2, dim=1)
    return gate * (clamped.alpha * gate).sigmoid() * (up.clamp(min=-clamped.limit) + 1)


def _multiply(x: Tensor, matrices: Stacked, expert: int, count: int) -> Tensor:
    if isinstance(matrices, Tensor):
        return functional.linear(x, matrices.unflatten(0, (count, -1))[expert])
    assert isinstance(matrices, Packed)
    outputs = len(matrices.codes) // count
    return multiply_rows(x, matrices, range(expert * outputs, (expert + 1) * outputs))
