"""Reading a step's inputs from the slot tables, and writing its tokens back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.interface import Inputs, Rows, SlotTables


@triton.jit
def _advance(
    slots, query_starts, lengths, tokens, pages, ancestry, token_ids, positions, cells,
    tokens_stride, pages_stride, scratch_slot, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    start = tl.load(query_starts + row)
    count = tl.load(query_starts + row + 1) - start
    length = tl.load(lengths + slot)
    for first in range(0, count, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        live = offsets < count
        places = length + offsets
        page = tl.load(pages + slot * pages_stride + places // PAGE, live, 0).to(tl.int64)
        tl.store(token_ids + start + offsets, tl.load(tokens + slot * tokens_stride + places, live, 0), live)
        tl.store(ancestry + slot * tokens_stride + places, page, live)
        tl.store(positions + start + offsets, places, live)
        tl.store(cells + start + offsets, page * PAGE + places % PAGE, live)
    tl.debug_barrier()  # every warp has read the old length
    tl.store(lengths + slot, length + count, slot != scratch_slot)


def advance(tables: SlotTables, rows: Rows) -> Inputs:
    tokens = int(rows.counts.sum())
    inputs = Inputs(
        rows.slots.new_empty(tokens), rows.slots.new_empty(tokens), rows.slots.new_empty(tokens, dtype=torch.int64)
    )
    _advance[(len(rows.slots),)](
        rows.slots, rows.query_starts, tables.lengths, tables.tokens, tables.pages, tables.ancestry.pages,
        inputs.token_ids, inputs.positions, inputs.cells,
        tables.tokens.stride(0), tables.pages.stride(0), len(tables.lengths) - 1, PAGE=tables.page_tokens, BLOCK=512,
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
