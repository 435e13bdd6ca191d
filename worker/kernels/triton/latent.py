"""Multi-head latent attention (MLA), which reads latents in place.

`kv_b_proj` is absorbed, as in the reference. That takes about three times the arithmetic for each pair of a query and
a key. So a prefill with many queries for each key expands its latents, a few heads at a time, for FlashAttention.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels import cards
from octavo.worker.kernels.interface import MOST_GATHERED_KEYS, Attend, AttentionParams, UpProjection
from octavo.worker.kernels.reference.fp8 import gather_kv
from octavo.worker.kernels.triton import lookup, wide_heads, work_list
from octavo.worker.kernels.triton.attention import PagedAttention, merge_splits
from octavo.worker.kernels.triton.flash import FlashPrefill, takes
from octavo.worker.kernels.triton.fp8 import to_read
from octavo.worker.kernels.triton.lookup import cache_rows
from octavo.worker.kernels.triton.sparse import attend_selected
from octavo.worker.kernels.triton.wide_heads import add_keys, finish, load_part

# At DeepSeek V3's sizes, expanding a cached latent costs as much arithmetic as it saves for this many queries.
_FEWEST_QUERIES_PER_KEY = 192


@triton.jit(do_not_specialize=["splits", *lookup.VARYING[1:]])
def _attend_latent(
    queries, rotated_queries, cache, out, partials, log_sums, listed, splits, rotated_stride, scale,
    pages, pages_stride, forks, indirection, indirection_stride, PAGE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr,
    PAIR_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one entry of the work list."""
    entry = listed + tl.program_id(0) * work_list.ENTRY_INTS
    count, length = tl.load(entry + work_list.QUERIES), tl.load(entry + work_list.LENGTH)
    if count == 0:
        return
    slot, first_pair = tl.load(entry + work_list.SLOT).to(tl.int64), tl.load(entry + work_list.FIRST_PAIR)
    split, split_keys = tl.load(entry + work_list.SPLIT), tl.load(entry + work_list.SPLIT_KEYS)
    pairs = first_pair + tl.arange(0, PAIR_BLOCK)
    places, live = tl.load(entry + work_list.FIRST_TOKEN).to(tl.int64) * HEADS + pairs, pairs < count * HEADS
    q = load_part(queries + places * DIM, live, DIM, DIM_BLOCK)
    rotated = load_part(rotated_queries + places * rotated_stride, live, ROPE, ROPE_BLOCK)
    end = tl.minimum((split + 1) * split_keys, length)
    end = tl.minimum(end, length - count + (first_pair + PAIR_BLOCK - 1) // HEADS + 1)
    lasts = tl.minimum(length - count + pairs // HEADS, end - 1)
    # A finite floor, so that a block in which a query sees nothing adds zero and not NaN.
    top, total = tl.full([PAIR_BLOCK], -1e30, tl.float32), tl.zeros([PAIR_BLOCK], tl.float32)
    acc = tl.zeros([PAIR_BLOCK, DIM_BLOCK], tl.float32)
    for block in range(split * split_keys, end, KEY_BLOCK):
        keys = block + tl.arange(0, KEY_BLOCK)
        positions = tl.minimum(keys, end - 1)  # what lies past the end may be NaN
        held = cache_rows(slot, positions, pages, pages_stride, forks, indirection, indirection_stride, PAGE)
        sources, visible = cache + held * (DIM + ROPE), keys[None, :] <= lasts[:, None]
        top, total, acc = add_keys(q, rotated, top, total, acc, sources, visible, scale, DIM, ROPE, 0)
    finish(out, partials, log_sums, places, live, top, total, acc, split_keys >= length, split, splits, DIM)


def _attend_paged(
    paged: PagedAttention, queries: Tensor, rotated: Tensor, cache: Tensor, params: AttentionParams, rows: int
) -> Tensor:
    """Attention for the first `rows` rows, to which all the `queries` belong."""
    out, decode_rows = queries.new_empty(queries.shape), paged.rows.decode_rows
    for span, tokens, pairs, shares in (
        (range(decode_rows), min(paged.decode_tokens, len(out)), params.heads, 4),
        (range(decode_rows, rows), len(out), 64, 2),
    ):
        if not span:
            continue
        tiles = wide_heads.tiling(out.device, out.shape[2], out.element_size(), pairs)
        if (key := ("latent", span, params.heads, tiles)) not in paged.work_lists:
            sizes = (tokens, shares * cards.multiprocessors(out.device), wide_heads.most_splits(out, tokens))
            listed = work_list.list_work(paged.rows, paged.keys, span, *sizes, params.heads, tiles.pairs, tiles.keys)
            paged.work_lists[key] = listed
        work = paged.work_lists[key]
        partials, log_sums = wide_heads.split_buffers(out, tokens, work.splits)
        _attend_latent[(len(work.entries),)](
            queries, rotated, to_read(cache), out, partials, log_sums, work.entries,
            work.splits, params.head_dim, params.scale,
            **lookup.page_arguments(paged, params.page_table), **wide_heads.launch_options(params, out.shape[2], tiles),
        )  # fmt: skip
        merge_splits(out, partials, log_sums, work.used_splits)
    return out


def _is_worth_expanding(flash: FlashPrefill, params: AttentionParams, dtype: torch.dtype) -> bool:
    if not (flash.suits and takes(params, dtype, flash.most_keys)):
        return False
    rows = flash.rows
    counts, lengths = (one[rows.decode_rows :].astype(np.int64) for one in (rows.counts, rows.length_bounds))
    return bool(counts @ lengths >= _FEWEST_QUERIES_PER_KEY * (lengths - counts).sum())


def _attend_expanded(
    flash: FlashPrefill, queries: Tensor, cache: Tensor, params: AttentionParams, up: UpProjection, out: Tensor
) -> None:
    """Takes the prefilling rows' queries, and fills their part of the result."""
    assert params.latent and isinstance(up.keys, Tensor) and isinstance(up.values, Tensor)
    indices, *starts = flash.layout
    cached = gather_kv(cache, indices[params.page_table], queries.dtype).flatten(1)
    latents, rotated = cached.tensor_split([params.latent.rank], dim=1)
    size = MOST_GATHERED_KEYS // len(cached)
    for own in (slice(first, first + size) for first in range(0, params.heads, size)):
        k = torch.einsum("kr,hrd->khd", latents, up.keys[own])
        k = torch.cat([k, rotated[:, None].expand(-1, k.shape[1], -1)], dim=2)
        # FlashAttention takes values only as wide as the keys.
        v = torch.einsum("kr,hvr->khv", latents, up.values[own])
        v = functional.pad(v, (0, params.head_dim - params.latent.value_dim))
        mixed = flash.varlen(
            queries[:, own], k, v, starts[0], starts[1], flash.most_queries, flash.most_keys, params.scale
        )
        out[:, own] = mixed[:, :, : params.latent.value_dim]


def attend(
    plan: Attend, queries: Tensor, cache: Tensor, params: AttentionParams, up: UpProjection, selected: Tensor | None
) -> Tensor:
    assert params.latent and isinstance(up.keys, Tensor) and isinstance(up.values, Tensor)
    paged = plan.paged if isinstance(plan, FlashPrefill) else plan
    if not isinstance(paged, PagedAttention):  # a draft model is given the plan that suits the model, such as cuDNN's
        paged = PagedAttention(*lookup.sequences_of(plan))
    queries, rows, tokens = queries.contiguous().unflatten(1, (params.heads, -1)), len(paged.rows.counts), len(queries)
    out = queries.new_empty((tokens, params.heads, params.latent.value_dim))
    if selected is None and isinstance(plan, FlashPrefill) and _is_worth_expanding(plan, params, queries.dtype):
        rows, tokens = paged.rows.decode_rows, paged.decode_tokens
        _attend_expanded(plan, queries[tokens:], cache, params, up, out[tokens:])
    if tokens:
        plain, rotated = queries[:tokens].tensor_split([-params.latent.rope_dim], dim=2)
        wide = queries.new_empty((tokens, params.heads, params.latent.rank))
        torch.bmm(plain.transpose(0, 1), up.keys.mT, out=wide.transpose(0, 1))
        if selected is None:
            mixed = _attend_paged(paged, wide, rotated, cache, params, rows)
        else:
            mixed = attend_selected(paged, wide, cache, params, selected, rotated)
        torch.bmm(mixed.transpose(0, 1), up.values.mT, out=out[:tokens].transpose(0, 1))
    return out.flatten(1)
