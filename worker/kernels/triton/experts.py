"""A mixture of experts whose launches do not depend on the routing, so that it can be captured in a graph.

A pair is one token at one of its experts. A matmul program takes a tile of one expert's pairs, so an expert's weights
are read once for each tile and an idle expert's not at all. A step whose tokens fit one tile takes three launches: up
with the activation, down, and the sum. A larger step first lists each expert's pairs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.protocol.config.tuning import Shape
from octavo.worker.kernels.interface import ClampedSwiGLU, Experts, Packed, Panels, Stacked
from octavo.worker.kernels.triton.dequantize import kernel_arguments, load_block
from octavo.worker.kernels.triton.epilogue import matrix_rows
from octavo.worker.kernels.triton.grids import ceil_div, power_of_two
from octavo.worker.kernels.triton.pointwise import activated
from octavo.worker.kernels.tuned import UNTUNED, TunedTiles

_FEW_PAIRS, _MANY_PAIRS = 16, 64


class ExpertTile(NamedTuple):
    pairs: int
    outputs: int
    # The bytes of each row of floats to read at a time. Quantised weights have blocks of their own.
    input_bytes: int
    warps: int
    stages: int


@triton.jit
def _expert_of(routes, pairs, live, TOP_K: tl.constexpr):
    return tl.load(routes + pairs // TOP_K * TOP_K + pairs, live, -1.0).to(tl.int32)


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(routes, lists, counts, tokens, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), 0
    for block in range(0, tokens * TOP_K, BLOCK):
        pairs = block + tl.arange(0, BLOCK)
        own = (_expert_of(routes, pairs, pairs < tokens * TOP_K, TOP_K) == expert).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(own, 0) - 1, pairs, own > 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)


@triton.jit
def _listed_tile(lists, counts, tokens, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr):
    """This program's expert, its pairs, which of those are real, and whether it has any."""
    tile, ids = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    tiles = tl.cdiv(tl.load(counts + ids, ids < EXPERTS, 0), PAIR_BLOCK)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    places = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * PAIR_BLOCK + tl.arange(0, PAIR_BLOCK)
    live = places < tl.load(counts + expert, expert < EXPERTS, 0)
    return expert, tl.load(lists + expert * tokens + places, live, 0), live, expert < EXPERTS


@triton.jit
def _only_tile(routes, tokens, TOP_K: tl.constexpr, RANK_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr):
    """The same, with a program for each pair and a row for each token. An expert's first pair does all its work."""
    own, ids, ranks = tl.program_id(0), tl.arange(0, PAIR_BLOCK), tl.arange(0, RANK_BLOCK)
    expert, pairs = _expert_of(routes, own, own >= 0, TOP_K), ids[:, None] * TOP_K + ranks[None, :]
    matches = _expert_of(routes, pairs, (ids < tokens)[:, None] & (ranks < TOP_K)[None, :], TOP_K) == expert
    found = tl.max(tl.where(matches, pairs, -1), 1)
    return expert, tl.maximum(found, 0), found >= 0, tl.min(tl.where(found >= 0, found, own), 0) == own


@triton.jit
def _activate(product, alpha, limit, KIND: tl.constexpr, PARTS: tl.constexpr):
    if PARTS == 2:
        gates, ups = tl.split(product.reshape(product.shape[0], 2, product.shape[1] // 2).permute(0, 2, 1))
        if KIND == "clamped":  # the comparisons keep a NaN
            gates, ups = tl.where(gates > limit, limit, gates), tl.where(ups > limit, limit, ups)
            result = gates * tl.sigmoid(alpha * gates) * (tl.where(ups < -limit, -limit, ups) + 1.0)
        else:
            result = activated(gates, KIND) * ups
    else:
        result = activated(product, KIND)
    return result


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x, matrices, high_bits, scales, zeros, mins, super_scales, super_mins, row_scales, bias, out, routes, lists, counts,
    tokens, alpha, limit, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr, KIND: tl.constexpr, PARTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, RANK_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr, INPUT_BLOCK: tl.constexpr,
):  # fmt: skip
    """The up layer has an activation, and reads a row for each token. The down layer reads one for each pair."""
    if lists is None:
        expert, pairs, live, has_work = _only_tile(routes, tokens, TOP_K, RANK_BLOCK, PAIR_BLOCK)
    else:
        expert, pairs, live, has_work = _listed_tile(lists, counts, tokens, EXPERTS, EXPERT_BLOCK, PAIR_BLOCK)
    if not has_work:
        return
    pairs, inputs = pairs.to(tl.int64), tl.arange(0, INPUT_BLOCK)
    rows = x + ((pairs if KIND is None else pairs // TOP_K) * INPUTS)[:, None] + inputs[None, :]
    own = matrix_rows(tl.program_id(1), tl.arange(0, OUTPUT_BLOCK), WIDTH, OUTPUT_BLOCK, PARTS)
    own = expert.to(tl.int64) * (PARTS * WIDTH) + own
    product = tl.zeros([PAIR_BLOCK, OUTPUT_BLOCK], tl.float32)
    for block in range(0, INPUTS, INPUT_BLOCK):
        inside = block + inputs < INPUTS
        left = tl.load(rows + block, live[:, None] & inside[None, :], 0.0)
        if scales is None:
            right = tl.load(matrices + (own * INPUTS + block)[None, :] + inputs[:, None], inside[:, None], 0.0)
            product = tl.dot(left, right, product, input_precision="ieee")
        else:
            right, scale = load_block(
                matrices, high_bits, scales, zeros, mins, super_scales, super_mins, own, own >= 0, block // INPUT_BLOCK,
                LAYOUT,
            )  # fmt: skip
            product += tl.dot(left, tl.trans(right.to(left.dtype)), input_precision="ieee") * scale[None, :]
    if row_scales is not None:
        product *= tl.load(row_scales + own)[None, :]
    if bias is not None:
        product += tl.load(bias + own).to(tl.float32)[None, :]
    if KIND is None:
        result = product * tl.load(routes + (pairs // TOP_K + 1) * TOP_K + pairs, live, 0.0)[:, None]
    else:
        result = _activate(product, alpha, limit, KIND, PARTS)
    outputs = tl.program_id(1) * (OUTPUT_BLOCK // PARTS) + tl.arange(0, OUTPUT_BLOCK // PARTS)
    tl.store(out + pairs[:, None] * WIDTH + outputs[None, :], result, live[:, None] & (outputs < WIDTH)[None, :])


@triton.jit
def _sum_pairs(
    weighted, residual, shared, shared_gate, out, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, total = columns < WIDTH, tl.zeros([BLOCK], tl.float32)
    if shared is not None:
        total += tl.load(shared + token * WIDTH + columns, live, 0.0).to(tl.float32)
    if shared_gate is not None:
        total *= tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
    for rank in tl.static_range(TOP_K):
        total += tl.load(weighted + (token * TOP_K + rank) * WIDTH + columns, live, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + columns, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, live)


def _rows(matrices: Stacked) -> int:
    assert not isinstance(matrices, Panels)
    return len(matrices.codes if isinstance(matrices, Packed) else matrices)


def _choose_tile(x: Tensor, top_k: int, experts: Experts, tiles: TunedTiles) -> ExpertTile:
    (tokens, width), up, count = x.shape, experts.up, experts.count
    name, group = (up.format, up.group) if isinstance(up, Packed) else ("floats", 0)
    rows = _rows(up) // count * (1 if experts.gated else 2)  # the tuner's experts all have a gate
    if tuned := tiles.find(Shape("experts", name, rows, width, (count, top_k, group)), tokens):
        return ExpertTile._make(tuned)
    is_few = power_of_two(tokens) * top_k <= _FEW_PAIRS * count
    return ExpertTile(_FEW_PAIRS if is_few else _MANY_PAIRS, 64, 128, 4, 8 // x.element_size())


def mix(
    x: Tensor,
    routes: Tensor,
    experts: Experts,
    residual: Tensor | None = None,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    tiles: TunedTiles = UNTUNED,
) -> Tensor:
    (tokens, width), top_k, count = x.shape, routes.shape[1] // 2, experts.count
    tile, pairs, routes = _choose_tile(x, top_k, experts, tiles), tokens * top_k, routes.contiguous()
    programs, lists, counts = pairs, None, None
    if tokens > _FEW_PAIRS:
        lists, counts = (x.new_empty(size, dtype=torch.int32) for size in (count * tokens, count))
        _list_pairs[(count,)](routes, lists, counts, tokens, TOP_K=top_k, BLOCK=1024)
        programs = min(pairs, pairs // tile.pairs + count)
    function, float_block = experts.activation, tile.input_bytes // x.element_size()
    kind, *clamp = (
        ("clamped", function.alpha, function.limit) if isinstance(function, ClampedSwiGLU) else (function, 0.0, 0.0)
    )

    def through(rows: Tensor, matrices: Stacked, bias: Tensor | None, kind: object, parts: int) -> Tensor:
        tables, layout = kernel_arguments(matrices) if isinstance(matrices, Packed) else ((matrices, *[None] * 7), None)
        out = x.new_empty(pairs, _rows(matrices) // count // parts)
        _multiply[(programs, ceil_div(out.shape[1], tile.outputs // parts))](
            rows, *tables, bias, out, routes, lists, counts, tokens, *clamp,
            EXPERTS=count, TOP_K=top_k, INPUTS=rows.shape[1], WIDTH=out.shape[1], KIND=kind, PARTS=parts,
            LAYOUT=layout, INPUT_BLOCK=layout.block if layout else float_block,
            EXPERT_BLOCK=power_of_two(count), RANK_BLOCK=power_of_two(top_k),
            PAIR_BLOCK=tile.pairs, OUTPUT_BLOCK=tile.outputs, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    inner = through(x.contiguous(), experts.up, experts.up_bias, kind, 1 + experts.gated)
    weighted, out = through(inner, experts.down, experts.down_bias, None, 1), x.new_empty(tokens, width)
    addends = (None if one is None else one.contiguous() for one in (residual, shared, shared_gate))
    _sum_pairs[(tokens, ceil_div(width, 512))](weighted, *addends, out, TOP_K=top_k, WIDTH=width, BLOCK=512)
    return out
