"""Writes to the caches that hold one vector for each token: MLA's latents, and an indexer's keys."""

import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.interface import Attend, AttentionParams, HeadTransform
from octavo.worker.kernels.triton import lookup
from octavo.worker.kernels.triton.fp8 import narrow, to_write, widen
from octavo.worker.kernels.triton.grids import ceil_div, power_of_two
from octavo.worker.kernels.triton.lookup import cache_rows, locate

_HEAD_BLOCK = 8


@triton.jit
def _transformed(
    values, cos_sin, gain, bias, eps,
    NORMED: tl.constexpr, ROPE_START: tl.constexpr, INTERLEAVED: tl.constexpr, ROTATED: tl.constexpr,
):  # fmt: skip
    """Applies a `HeadTransform` to [heads, dims] in float32."""
    dims = tl.arange(0, values.shape[1])[None, :]
    if gain is not None:
        normed = dims < NORMED
        own = tl.where(normed, values, 0.0)
        if bias is not None:
            own = tl.where(normed, own - tl.sum(own, 1)[:, None] / NORMED, 0.0)
        own *= tl.rsqrt(tl.sum(own * own, 1) / NORMED + eps)[:, None] * tl.load(gain + dims, normed, 0.0).to(tl.float32)
        if bias is not None:
            own += tl.load(bias + dims, normed, 0.0).to(tl.float32)
        values = tl.where(normed, own, values)
    if ROPE_START >= 0:
        rotates = (dims >= ROPE_START) & (dims < ROPE_START + ROTATED)
        places = tl.where(rotates, dims - ROPE_START, 0)
        if INTERLEAVED:
            partners, columns = places ^ 1, places // 2 + places % 2 * (ROTATED // 2)
        else:
            partners, columns = (places + ROTATED // 2) % ROTATED, places
        others = tl.gather(values, tl.broadcast_to(ROPE_START + partners, values.shape), 1)
        cos, sin = tl.load(cos_sin + columns), tl.load(cos_sin + ROTATED + columns)
        values = tl.where(rotates, values * cos + others * sin, values)
    return values


def _arguments(transform: HeadTransform, prefix: str = "") -> dict[str, object]:
    norm = transform.norm
    given = {"gain": norm and norm.weight, "bias": norm and norm.bias, "eps": norm.eps if norm else 0.0}
    constants = {
        "DIM": transform.dim,
        "BLOCK": power_of_two(transform.dim),
        "NORMED": len(norm.weight) if norm else 0,
        "ROPE_START": transform.rope_start,
        "INTERLEAVED": transform.interleaved,
    }
    return {(prefix.upper() if name.isupper() else prefix) + name: one for name, one in (given | constants).items()}


@triton.jit
def _store_latents(
    queries, keys, out, cos_sin, cache, slot_mapping, query_stride, key_stride,
    q_gain, q_bias, q_eps, gain, bias, eps,
    Q_DIM: tl.constexpr, Q_BLOCK: tl.constexpr, Q_NORMED: tl.constexpr, Q_ROPE_START: tl.constexpr,
    Q_INTERLEAVED: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, NORMED: tl.constexpr, ROPE_START: tl.constexpr,
    INTERLEAVED: tl.constexpr, ROTATED: tl.constexpr, SCALED: tl.constexpr,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr,
):  # fmt: skip
    """A token's first program takes its key, and each of the others a block of its queries."""
    token = tl.program_id(0).to(tl.int64)
    cos_sin += token * (2 * ROTATED + SCALED)
    if tl.program_id(1) == 0:
        dims = tl.arange(0, BLOCK)[None, :]
        key = tl.load(keys + token * key_stride + dims, dims < DIM, 0.0).to(tl.float32)
        key = _transformed(key, cos_sin, gain, bias, eps, NORMED, ROPE_START, INTERLEAVED, ROTATED)
        tl.store(cache + tl.load(slot_mapping + token) * DIM + dims, narrow(key, cache), dims < DIM)
    else:
        heads = (tl.program_id(1) - 1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        columns = tl.arange(0, Q_BLOCK)[None, :]
        places, live = heads * Q_DIM + columns, (heads < HEADS) & (columns < Q_DIM)
        q = tl.load(queries + token * query_stride + places, live, 0.0).to(tl.float32)
        q = _transformed(q, cos_sin, q_gain, q_bias, q_eps, Q_NORMED, Q_ROPE_START, Q_INTERLEAVED, ROTATED)
        if SCALED:
            q *= tl.load(cos_sin + 2 * ROTATED)
        tl.store(out + token * HEADS * Q_DIM + places, q, live)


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
    out, heads = queries.new_empty(queries.shape), queries.shape[1] // query_transform.dim
    _store_latents[(len(queries), 1 + ceil_div(heads, _HEAD_BLOCK))](
        queries, keys, out, cos_sin, to_write(cache), slot_mapping[page_table], queries.stride(0), keys.stride(0),
        **_arguments(query_transform, "q_"), **_arguments(key_transform),
        ROTATED=cos_sin.shape[1] // 2, SCALED=cos_sin.shape[1] % 2, HEADS=heads, HEAD_BLOCK=_HEAD_BLOCK,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=lookup.VARYING)
def _pool_keys(
    cache, rope_table, gain, bias, eps,
    slots, query_starts, lengths, rows, pages, pages_stride, forks, indirection, indirection_stride, PAGE: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr, NORMED: tl.constexpr, ROPE_START: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROTATED: tl.constexpr, GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr,
):  # fmt: skip
    slot, seen = locate(tl.program_id(0), slots, query_starts, lengths, rows)
    if (seen > 0) & (seen % GROUP == 0):
        members, dims = tl.arange(0, GROUP_BLOCK), tl.arange(0, BLOCK)[None, :]
        positions = seen - 1 - tl.where(members < GROUP, members, 0)
        held = cache_rows(slot, positions, pages, pages_stride, forks, indirection, indirection_stride, PAGE)
        keys = tl.load(cache + held[:, None] * DIM + dims, (members < GROUP)[:, None] & (dims < DIM), 0.0)
        key = tl.sum(widen(keys, tl.float32), 0)[None, :] / GROUP
        cos_sin = rope_table + (seen - GROUP).to(tl.int64) * 2 * ROTATED
        key = _transformed(key, cos_sin, gain, bias, eps, NORMED, ROPE_START, INTERLEAVED, ROTATED)
        last = tl.sum(tl.where(members == 0, held, 0), 0)
        tl.debug_barrier()  # the last key is rewritten in place, perhaps by other threads than read it
        tl.store(cache + last * DIM + dims, narrow(key, cache), dims < DIM)


def pool_keys(
    plan: Attend,
    queries: Tensor,
    cache: Tensor,
    params: AttentionParams,
    transform: HeadTransform,
    rope_table: Tensor,
    group: int,
) -> None:
    _pool_keys[(len(queries),)](
        to_write(cache), rope_table, **_arguments(transform),
        **lookup.row_arguments(plan), **lookup.page_arguments(plan, params.page_table),
        ROTATED=rope_table.shape[1] // 2, GROUP=group, GROUP_BLOCK=power_of_two(group),
    )  # fmt: skip
