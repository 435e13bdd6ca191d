"""The work between matmuls, one launch each. Arithmetic is float32, rounded once on the way out."""

import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.interface import Activation, AttentionParams, GateActivation, GatedNorm, Norm
from octavo.worker.kernels.triton.fp8 import narrow, to_write
from octavo.worker.kernels.triton.grids import ceil_div, power_of_two
from octavo.worker.kernels.triton.overlap import await_inputs, overlapping


@triton.jit
def _normalize(
    x, weight, bias, out, scale, eps,
    WIDTH: tl.constexpr, ADDS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    offsets = tl.arange(0, BLOCK)
    live = offsets < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + offsets
    gain = tl.load(weight + offsets, live, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    values = tl.load(x + places, live, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(live, values - tl.sum(values, 0) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * gain
    if bias is not None:
        values += tl.load(bias + offsets, live, 0.0).to(tl.float32)
    if ADDS:
        values += tl.load(out + places, live, 0.0).to(tl.float32)
    if scale is not None:
        values *= tl.load(scale)
    tl.store(out + places, values, live)


def _launch_norm(x: Tensor, norm: Norm, out: Tensor, adds: bool, scale: Tensor | None, overlap: bool) -> Tensor:
    block = power_of_two(width := len(norm.weight))
    _normalize[(x.numel() // width,)](
        x.contiguous(), norm.weight, norm.bias, out, scale, norm.eps,
        WIDTH=width, ADDS=adds, BLOCK=block, num_warps=min(max(block // 512, 1), 16), **overlapping(overlap),
    )  # fmt: skip
    return out


def normalize(x: Tensor, norm: Norm, overlap: bool = False) -> Tensor:
    return _launch_norm(x, norm, x.new_empty(x.shape), False, None, overlap)


def add_normalized(residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None, overlap: bool = False) -> Tensor:
    return _launch_norm(x, norm, residual.contiguous(), True, scale, overlap)


@triton.jit
def _rescale(x, factor, WIDTH: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = x + tl.program_id(0).to(tl.int64) * WIDTH + offsets
    values = tl.load(places, offsets < WIDTH, 0.0).to(tl.float32) * factor
    if SOFTCAP > 0:  # tanh z is 2 sigmoid 2z - 1
        values = SOFTCAP * (2 * tl.sigmoid(values * (2 / SOFTCAP)) - 1)
    tl.store(places, values, offsets < WIDTH)


def rescale(x: Tensor, factor: float, softcap: float, overlap: bool = False) -> Tensor:
    x, width = x.contiguous(), x.shape[1]
    _rescale[(len(x), ceil_div(width, 1024))](
        x, float(factor), WIDTH=width, SOFTCAP=softcap, BLOCK=1024, **overlapping(overlap)
    )
    return x


@triton.jit
def activated(values, KIND: tl.constexpr):
    if KIND == "silu":
        values *= tl.sigmoid(values)
    elif KIND == "gelu_tanh":  # (1 + tanh z) / 2 is sigmoid 2z
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif KIND == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif KIND == "relu":
        values = tl.maximum(values, 0.0)
    elif KIND == "relu2":
        values *= tl.maximum(values, 0.0)
    elif KIND == "sigmoid":
        values = tl.sigmoid(values)
    return values


@triton.jit
def _activate(
    x, out, WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = offsets < WIDTH
    source = x + row * (2 * WIDTH if GATED else WIDTH) + offsets
    values = activated(tl.load(source, live, 0.0).to(tl.float32), KIND)
    if GATED:
        values *= tl.load(source + WIDTH, live, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + offsets, values, live)


def activate(x: Tensor, activation: Activation, gated: bool, overlap: bool = False) -> Tensor:
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty(len(x), width)
    _activate[(len(x), ceil_div(width, 1024))](
        x.contiguous(), out, WIDTH=width, KIND=activation, GATED=gated, BLOCK=1024, **overlapping(overlap)
    )
    return out


@triton.jit
def _gate(
    x, gates, weight, out, x_stride, gate_stride, eps,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, KIND: tl.constexpr, BEFORE_GATE: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    channels = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]) * GROUP + within
    live = (within < GROUP) & (channels < WIDTH)
    await_inputs(OVERLAP)
    values = tl.load(x + token * x_stride + channels, live, 0.0).to(tl.float32)
    factors = activated(tl.load(gates + token * gate_stride + channels, live, 0.0).to(tl.float32), KIND)
    y = values * factors
    if weight is not None:
        normed = values if BEFORE_GATE else y
        y *= tl.rsqrt(tl.sum(normed * normed, 1) / GROUP + eps)[:, None] * tl.load(weight + channels, live, 0.0)
    tl.store(out + token * WIDTH + channels, y, live)


def gate(x: Tensor, gates: Tensor, activation: GateActivation, norm: GatedNorm | None, overlap: bool = False) -> Tensor:
    x, gates, out, width = dense_rows(x), dense_rows(gates), x.new_empty(x.shape), x.shape[1]
    weight, group, eps = (norm.weight, norm.group, norm.eps) if norm else (None, 1024, 0.0)
    block = power_of_two(group)
    groups = max(1024 // block, 1)
    _gate[(len(x), ceil_div(width, groups * group))](
        x, gates, weight, out, x.stride(0), gates.stride(0), eps,
        WIDTH=width, GROUP=group, KIND=activation, BEFORE_GATE=bool(norm and norm.before_gate),
        GROUPS=groups, BLOCK=block, num_warps=min(max(block // 512, 4), 16), **overlapping(overlap),
    )  # fmt: skip
    return out


def dense_rows(x: Tensor) -> Tensor:
    """Leaves some of a matrix's columns where they lie, for a kernel that takes the stride of its rows."""
    return x if x.stride(1) == 1 else x.contiguous()


@triton.jit
def _rotate_and_store(
    qkv, cos_sin, q_gain, k_gain, cache, slot_mapping, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr,
    SCALES_QUERIES: tl.constexpr, NORMS_VALUES: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One program takes a block of a token's heads, each as the pairs of dimensions that RoPE mixes."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    pairs = tl.arange(0, HALF_BLOCK)[None, :]
    in_head, rotates = pairs < DIM // 2, pairs < ROTATED // 2
    if ROTATED == DIM:
        lows, highs = pairs, pairs + DIM // 2
    else:  # the dimensions that are not rotated are paired off too
        lows = pairs + tl.where(rotates, 0, ROTATED // 2)
        highs = pairs + tl.where(rotates, ROTATED // 2, DIM // 2)
    live = (heads < HEADS + 2 * KV_HEADS) & in_head
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM
    target = cache + (tl.load(slot_mapping + token) * 2 * KV_HEADS + heads - HEADS) * DIM
    if q_gain is not None:
        low_gain = tl.where(is_query, tl.load(q_gain + lows, in_head), tl.load(k_gain + lows, in_head))
        high_gain = tl.where(is_query, tl.load(q_gain + highs, in_head), tl.load(k_gain + highs, in_head))
    if cos_sin is not None:
        cos_sin += token * (2 * ROTATED + SCALES_QUERIES)
        cos = tl.load(cos_sin + pairs, rotates, 1.0)
        sin = tl.load(cos_sin + ROTATED + ROTATED // 2 + pairs, rotates, 0.0)
        if SCALES_QUERIES:
            query_scale = tl.where(is_query, tl.load(cos_sin + 2 * ROTATED), 1.0)
            cos, sin = cos * query_scale, sin * query_scale
    await_inputs(OVERLAP)
    low, high = tl.load(source + lows, live, 0.0).to(tl.float32), tl.load(source + highs, live, 0.0).to(tl.float32)
    new_low, new_high = low, high
    if q_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        new_low, new_high = low * scale * low_gain.to(tl.float32), high * scale * high_gain.to(tl.float32)
        if NORMS_VALUES:
            low, high = low * scale, high * scale
    if cos_sin is not None:
        new_low, new_high = new_low * cos - new_high * sin, new_high * cos + new_low * sin
    low, high = tl.where(is_value, low, new_low), tl.where(is_value, high, new_high)
    tl.debug_barrier()  # the queries are rewritten in place, perhaps by other threads than read them
    tl.store(source + lows, low, live & is_query)
    tl.store(source + highs, high, live & is_query)
    tl.store(target + lows, narrow(low, cache), live & (heads >= HEADS))
    tl.store(target + highs, narrow(high, cache), live & (heads >= HEADS))


def rotate_and_store(
    qkv: Tensor,
    params: AttentionParams,
    cos_sin: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
    cache: Tensor,
    slot_mapping: Tensor,
    overlap: bool = False,
) -> Tensor:
    qkv = qkv.contiguous()
    q_gain, k_gain, eps = (qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else (None, None, 0.0)
    _rotate_and_store[(len(qkv), ceil_div(params.heads + 2 * params.kv_heads, 16))](
        qkv, cos_sin, q_gain, k_gain, to_write(cache), slot_mapping[params.page_table], eps,
        HEADS=params.heads, KV_HEADS=params.kv_heads, DIM=params.head_dim,
        ROTATED=params.head_dim if cos_sin is None else cos_sin.shape[1] // 2,
        SCALES_QUERIES=0 if cos_sin is None else cos_sin.shape[1] % 2, NORMS_VALUES=params.norms_values,
        HEAD_BLOCK=16, HALF_BLOCK=power_of_two(params.head_dim // 2), **overlapping(overlap),
    )  # fmt: skip
    return qkv.view(len(qkv), -1, params.head_dim)[:, : params.heads]
