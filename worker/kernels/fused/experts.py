"""A mixture of experts whose launches do not depend on the routing, so that it can be captured in a graph.

A pair is one token at one of its experts. Each expert's pairs are listed, and a matmul program takes a tile of one
list, so an expert's weights are read once for each tile and an idle expert's not at all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.fused.grids import ceil_div, power_of_two
from octavo.worker.kernels.fused.pointwise import activate
from octavo.worker.kernels.interface import Experts

_FEW_PAIRS, _MANY_PAIRS = 16, 64


@triton.jit
def _route(
    logits, chosen, weights,
    EXPERTS: tl.constexpr, PER_TOKEN: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, ids = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(logits + token * EXPERTS + ids, ids < EXPERTS, -float("inf")).to(tl.float32)
    odds = tl.exp(values - tl.max(values, 0))
    # A token whose logits are NaN must still get distinct, real experts. Its weights carry the NaN on.
    left, ranks = tl.where(ids < EXPERTS, tl.where(odds == odds, odds, 0.0), -1.0), tl.full([BLOCK], -1, tl.int32)
    for rank in tl.static_range(PER_TOKEN):
        best = ids == tl.argmax(left, 0)
        left, ranks = tl.where(best, -1.0, left), tl.where(best, rank, ranks)
    total = tl.sum(tl.where(ranks >= 0, odds, 0.0) if RENORMALIZE else odds, 0)
    tl.store(chosen + token * PER_TOKEN + ranks, ids, ranks >= 0)
    tl.store(weights + token * PER_TOKEN + ranks, odds / total, ranks >= 0)


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _list_pairs(chosen, lists, counts, pairs, tokens, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), 0
    for block in range(0, pairs, BLOCK):
        ids = block + tl.arange(0, BLOCK)
        own = (tl.load(chosen + ids, ids < pairs, -1) == expert).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(own, 0) - 1, ids, own > 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x, matrices, out, lists, counts, weights, tokens,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr, INPUT_BLOCK: tl.constexpr,
):  # fmt: skip
    tile, ids = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    tiles = tl.cdiv(tl.load(counts + ids, ids < EXPERTS, 0), PAIR_BLOCK)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * PAIR_BLOCK + tl.arange(0, PAIR_BLOCK)
    live = places < tl.load(counts + expert)
    pairs = tl.load(lists + expert * tokens + places, live, 0).to(tl.int64)
    outputs, inputs = tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK), tl.arange(0, INPUT_BLOCK)
    rows = x + (pairs // PAIRS_PER_INPUT * INPUTS)[:, None] + inputs[None, :]
    columns = matrices + ((expert.to(tl.int64) * OUTPUTS + outputs) * INPUTS)[None, :] + inputs[:, None]
    product = tl.zeros([PAIR_BLOCK, OUTPUT_BLOCK], tl.float32)
    for block in range(0, INPUTS, INPUT_BLOCK):
        inside = block + inputs < INPUTS
        left = tl.load(rows + block, live[:, None] & inside[None, :], 0.0)
        right = tl.load(columns + block, inside[:, None] & (outputs < OUTPUTS)[None, :], 0.0)
        product = tl.dot(left, right, product, input_precision="ieee")
    if weights is not None:
        product *= tl.load(weights + pairs, live, 0.0)[:, None]
    tl.store(out + pairs[:, None] * OUTPUTS + outputs[None, :], product, live[:, None] & (outputs < OUTPUTS)[None, :])


def mix(x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    (tokens, count), per_token = router_logits.shape, experts.per_token
    pairs = tokens * per_token
    chosen, lists, counts = (x.new_empty(size, dtype=torch.int32) for size in (pairs, count * tokens, count))
    weights = x.new_empty(pairs, dtype=torch.float32)
    _route[(tokens,)](
        router_logits, chosen, weights,
        EXPERTS=count, PER_TOKEN=per_token, RENORMALIZE=experts.renormalize, BLOCK=power_of_two(count), num_warps=1,
    )  # fmt: skip
    _list_pairs[(count,)](chosen, lists, counts, pairs, tokens, BLOCK=1024)
    pair_block = _FEW_PAIRS if pairs <= _FEW_PAIRS * count else _MANY_PAIRS

    def through(rows: Tensor, matrices: Tensor, scales: Tensor | None, pairs_per_input: int) -> Tensor:
        _, outputs, inputs = matrices.shape
        out = x.new_empty(pairs, outputs)
        _multiply[(min(pairs, pairs // pair_block + count), ceil_div(outputs, 64))](
            rows, matrices, out, lists, counts, scales, tokens,
            EXPERTS=count, INPUTS=inputs, OUTPUTS=outputs, PAIRS_PER_INPUT=pairs_per_input,
            EXPERT_BLOCK=power_of_two(count), PAIR_BLOCK=pair_block, OUTPUT_BLOCK=64,
            INPUT_BLOCK=128 // x.element_size(), num_stages=4,
        )  # fmt: skip
        return out

    inner = activate(through(x, experts.up, None, per_token), experts.activation, True)
    return through(inner, experts.down, weights, 1).view(tokens, per_token, -1).sum(dim=1)
