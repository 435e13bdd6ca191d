"""Reading a step's inputs from the slot tables, and writing its tokens back."""

import torch
from torch import Tensor

from octavo.worker.kernels.interface import Inputs, Rows, SlotTables


def advance(tables: SlotTables, rows: Rows) -> Inputs:
    """Gathers each row's next tokens, and adds them to its length. The scratch slot keeps its length."""
    tokens = int(rows.counts.sum())
    counts = rows.query_starts.diff()
    row_of = torch.repeat_interleave(counts, output_size=tokens)
    slot_of = rows.slots[row_of]
    offsets = torch.arange(tokens, dtype=torch.int32, device=counts.device) - rows.query_starts[row_of]
    positions = tables.lengths[slot_of] + offsets
    pages = tables.pages[:, slot_of, positions // tables.page_tokens]
    tables.indirection.slots[slot_of, positions] = slot_of
    tables.lengths.index_add_(0, rows.slots, counts * (rows.slots != len(tables.lengths) - 1))
    slot_mapping = pages.long() * tables.page_tokens + positions % tables.page_tokens
    shifted = positions if tables.position_offsets is None else positions + tables.position_offsets[slot_of]
    return Inputs(tables.tokens[slot_of, positions], shifted, slot_mapping)


def record(tables: SlotTables, slots: Tensor, chosen: Tensor) -> None:
    """Appends the token of each row of `chosen` ([rows, 2]: token, count) whose count is not 0."""
    ends = tables.lengths[slots]
    # NO_TOKEN becomes a real id, since steps in flight will embed it before the scheduler hears of it.
    tables.tokens[slots, ends] = torch.where(chosen[:, 1] > 0, chosen[:, 0].clamp(min=0), tables.tokens[slots, ends])
