"""The C++ kernels of recurrent layers."""

from torch import Tensor

from octavo.worker.kernels.columns import MOVE_COLUMNS, Function
from octavo.worker.kernels.cpu import structs
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.interface import (
    ConvParams,
    Rows,
    ScanParams,
    SlotTables,
    StateMemory,
    StatePlan,
    StateTables,
)


def plan(on: Launcher, slots: SlotTables, states: StateTables, rows: Rows, kept: Tensor | None) -> StatePlan:
    moves = rows.slots.new_empty(len(rows.slots), MOVE_COLUMNS)
    on.call("plan_states", structs.PlanStates(slots, states, rows, kept, moves))
    return StatePlan(rows, states.pages, moves)


def keep_draft_inputs(on: Launcher, x: Tensor, buffer: Tensor, plan: StatePlan) -> None:
    x = on.readable(x)
    on.launch(structs.KeepDraftInputs(on.span(x), buffer), x, states=plan)


def convolve(on: Launcher, x: Tensor, params: ConvParams, memory: StateMemory, plan: StatePlan) -> Tensor:
    x, y, function = on.readable(x), on.new(x, x.shape[1]), Function[(params.activation or "identity").upper()]
    on.launch(structs.Convolve(on.span(x), on.span(y), params.weight, params.bias, function, memory), y, states=plan)
    return y


def scan(on: Launcher, x: Tensor, gates: Tensor, params: ScanParams, memory: StateMemory, plan: StatePlan) -> Tensor:
    x, gates, y = on.readable(x), on.readable(gates), on.new(x, params.heads * params.value_dim)
    on.launch(structs.Scan(on.span(x), on.span(gates), on.span(y), params, memory), y, states=plan)
    return y
