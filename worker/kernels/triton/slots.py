"""Reading a step's inputs from the slot tables, and writing its tokens back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.interface import Inputs, Rows, SlotTables


@triton.jit(do_not_specialize=["mapping_stride"])
def _advance(
    slots, query_starts, lengths, tokens, pages, indirection, position_offsets, token_ids, positions, slot_mapping,
    tokens_stride, table_stride, pages_stride, mapping_stride, scratch_slot,
    TABLES: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    start = tl.load(query_starts + row)
    count = tl.load(query_starts + row + 1) - start
    length = tl.load(lengths + slot)
    shift = 0 if position_offsets is None else tl.load(position_offsets + slot)
    for first in range(0, count, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        live = offsets < count
        places = length + offsets
        tl.store(token_ids + start + offsets, tl.load(tokens + slot * tokens_stride + places, live, 0), live)
        tl.store(indirection + slot * tokens_stride + places, slot, live)
        tl.store(positions + start + offsets, places + shift, live)
        for table in tl.static_range(TABLES):
            page = tl.load(pages + table * table_stride + slot * pages_stride + places // PAGE, live, 0).to(tl.int64)
            tl.store(slot_mapping + table * mapping_stride + start + offsets, page * PAGE + places % PAGE, live)
    tl.debug_barrier()  # every warp has read the old length
    tl.store(lengths + slot, length + count, slot != scratch_slot)


def advance(tables: SlotTables, rows: Rows) -> Inputs:
    tokens, pages, empty = int(rows.counts.sum()), tables.pages, rows.slots.new_empty
    # Each row starts at a multiple of 16 bytes, or Triton would compile the kernels that read it again.
    slot_mapping = empty((len(pages), tokens + tokens % 2), dtype=torch.int64)[:, :tokens]
    inputs = Inputs(empty(tokens), empty(tokens), slot_mapping)
    _advance[(len(rows.slots),)](
        rows.slots, rows.query_starts, tables.lengths, tables.tokens, pages, tables.indirection.slots,
        tables.position_offsets, inputs.token_ids, inputs.positions, slot_mapping,
        tables.tokens.stride(0), pages.stride(0), pages.stride(1), slot_mapping.stride(0), len(tables.lengths) - 1,
        TABLES=len(pages), PAGE=tables.page_tokens, BLOCK=512,
    )  # fmt: skip
    return inputs


@triton.jit
def _record(slots, chosen, lengths, tokens, tokens_stride):
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    token = tl.maximum(tl.load(chosen + 2 * row), 0)
    tl.store(tokens + slot * tokens_stride + tl.load(lengths + slot), token, tl.load(chosen + 2 * row + 1) > 0)


def record(tables: SlotTables, slots: Tensor, chosen: Tensor) -> None:
    _record[(len(slots),)](slots, chosen, tables.lengths, tables.tokens, tables.tokens.stride(0), num_warps=1)
