"""Recurrent states: which ones a step reads and writes, and where their values lie."""

import triton
import triton.language as tl
from torch import Tensor

from octavo.protocol.messages.steps import StateRole
from octavo.worker.kernels import columns
from octavo.worker.kernels.interface import Rows, SlotTables, StateMemory, StatePlan, StateTables
from octavo.worker.kernels.triton.grids import ceil_div

SOURCE, LIVE_STATE, KEPT, SAVED_STATE, SAVED, MOVE_COLUMNS = map(tl.constexpr, range(columns.MOVE_COLUMNS + 1))
_NO_STATE, _ROLES = tl.constexpr(columns.NO_STATE), tl.constexpr(len(StateRole))
_, _SECOND_LIVE, _INITIAL, _CHECKPOINT = (tl.constexpr(role.value) for role in StateRole)


@triton.jit(do_not_specialize=["count", "decode_rows", "has_kept"])
def _plan_states(
    moves, slots, query_starts, given_kept, lengths, indirection, positions,
    count, decode_rows, has_kept, indirection_stride, scratch_slot, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = rows < count
    own = tl.load(slots + rows, live, scratch_slot)
    counts = tl.load(query_starts + rows + 1, live, 0) - tl.load(query_starts + rows, live, 0)
    starts, first_state = tl.load(lengths + own), own * _ROLES
    kept = tl.where((counts == 1) | (rows >= decode_rows), counts, 0)
    kept = tl.where(own == scratch_slot, 0, tl.where(has_kept > 0, tl.load(given_kept + rows, live, 0), kept))
    is_beam = tl.load(positions + first_state + _SECOND_LIVE) >= 0
    parents = tl.load(indirection + own.to(tl.int64) * indirection_stride + starts - 1, is_beam & (starts > 0), 0)
    sources = tl.where(is_beam, parents * _ROLES + starts % 2, first_state)
    sources = tl.where(starts == tl.load(positions + first_state + _INITIAL), first_state + _INITIAL, sources)
    saved = tl.load(positions + first_state + _CHECKPOINT) - starts
    moves += rows * MOVE_COLUMNS
    tl.store(moves + SOURCE, tl.where(starts == 0, _NO_STATE, sources), live)
    tl.store(moves + LIVE_STATE, first_state + tl.where(is_beam, (starts + kept) % 2, 0), live)
    tl.store(moves + KEPT, kept, live)
    tl.store(moves + SAVED_STATE, first_state + _CHECKPOINT, live)
    tl.store(moves + SAVED, tl.where((saved > 0) & (saved <= kept), saved, 0), live)


def plan(slots: SlotTables, states: StateTables, rows: Rows, kept: Tensor | None) -> StatePlan:
    count, indirection = len(rows.slots), slots.indirection.slots
    moves = rows.slots.new_empty(count, columns.MOVE_COLUMNS)
    _plan_states[(ceil_div(count, 128),)](
        moves, rows.slots, rows.query_starts, rows.slots if kept is None else kept, slots.lengths, indirection,
        states.positions, count, rows.decode_rows, int(kept is not None), indirection.stride(0), len(slots.lengths) - 1,
        BLOCK=128,
    )  # fmt: skip
    return StatePlan(rows, states.pages, moves)


@triton.jit
def locate(pool, tables, table_stride, state, rows, live, WIDTH: tl.constexpr, PAGE_ROWS: tl.constexpr, PAGE_STRIDE):
    """Where these rows of a state begin, as a matrix of that width. `tables` starts at the layer's first page."""
    pages = tl.load(tables + state.to(tl.int64) * table_stride + rows // PAGE_ROWS, live, 0)
    return pool + pages.to(tl.int64) * PAGE_STRIDE + rows % PAGE_ROWS * WIDTH


def paging(memory: StateMemory, width: int) -> dict[str, int]:
    """The constants that `locate` takes."""
    return {"PAGE_ROWS": memory.pages.shape[1] // width, "PAGE_STRIDE": memory.pages.stride(0)}
