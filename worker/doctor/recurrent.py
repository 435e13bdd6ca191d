"""Test cases for the kernels of recurrent layers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.steps import StateRole
from octavo.worker.doctor.layers import Case
from octavo.worker.kernels.accuracy import RandomInputs
from octavo.worker.kernels.columns import NO_STATE
from octavo.worker.kernels.interface import (
    PAGE_TOKENS,
    CacheIndirection,
    ConvParams,
    Kernels,
    Rows,
    ScanParams,
    SlotTables,
    StateMemory,
    StatePlan,
    StateTables,
)


class Move(NamedTuple):
    """A row's tokens, the state that it starts from, and after how many tokens it stores each of its two states."""

    tokens: int
    source: StateRole | None
    kept: int
    saved: int = 0


class Moves(NamedTuple):
    decoding: Sequence[Move]
    prompts: Sequence[Move]


class ScanSizes(NamedTuple):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    delta_rule: bool


_LIVE, _INITIAL = StateRole.LIVE, StateRole.INITIAL
_MOVES = Moves(
    [Move(1, _LIVE, 1), Move(1, _INITIAL, 1, 1), Move(4, _LIVE, 2, 1), Move(1, None, 0)],
    [Move(2, _LIVE, 2), Move(70, None, 70, 64), Move(75, _LIVE, 67, 16)],
)
_FIRST_PAGE = 1


def _rows(rand: RandomInputs, slots: Tensor, counts: Sequence[int], decode_rows: int) -> Rows:
    on_host = np.array(counts, np.int32)
    return Rows(slots, rand.ints([0, *on_host.cumsum()]), decode_rows, on_host, on_host)


def _states(rand: RandomInputs, moves: Moves, rows: int, width: int) -> tuple[StateMemory, StatePlan]:
    """States of that shape in shuffled pages, which they do not fill. What no row reads is NaN."""
    every, roles, page_rows = [*moves.decoding, *moves.prompts], len(StateRole), rows // 3 + 1
    tables = rand.shuffled(len(every) * roles * 4).view(-1, 4)
    pool = rand.float32(tables.numel(), page_rows * width + 3)
    unread, listed = torch.ones(len(tables), dtype=torch.bool, device=rand.device), []
    for first, move in zip(range(0, len(tables), roles), every, strict=True):
        source = NO_STATE if move.source is None else first + move.source
        listed.append([source, first + StateRole.LIVE, move.kept, first + StateRole.CHECKPOINT, move.saved])
        unread[source] &= source == NO_STATE
    pool[tables[unread].flatten()] = pool[tables[:, :_FIRST_PAGE].flatten()] = pool[:, -3:] = torch.nan
    step = _rows(rand, rand.ints(range(len(every))), [move.tokens for move in every], len(moves.decoding))
    return StateMemory(pool[:, :-3], _FIRST_PAGE), StatePlan(step, tables, rand.ints(listed))


def _stored(memory: StateMemory, plan: StatePlan, size: int) -> Tensor:
    """Every state, with zeros where nothing was ever written."""
    return memory.pages[plan.pages[:, _FIRST_PAGE:]].flatten(1)[:, :size].nan_to_num()


def convolve(
    taps: int, channels: int, plain: bool, kernels: Kernels, rand: RandomInputs, moves: Moves = _MOVES
) -> list[Tensor]:
    """A `plain` convolution has no bias and no activation."""
    memory, plan = _states(rand, moves, (taps - 1) * channels, 1)
    params = ConvParams(rand.float32(taps, channels), *((None, None) if plain else (rand.float32(channels), "silu")))
    x = rand.floats(int(plan.rows.counts.sum()), channels + 16)[:, :channels]
    return [kernels.convolve(x, params, memory, plan), _stored(memory, plan, (taps - 1) * channels)]


def scan(sizes: ScanSizes, kernels: Kernels, rand: RandomInputs, moves: Moves = _MOVES) -> list[Tensor]:
    """The first head forgets slowly and the last almost at once. Keys point much the same way, as after a SiLU."""
    heads, key_heads, key_dim, value_dim, delta_rule = sizes
    memory, plan = _states(rand, moves, heads * key_dim, value_dim)
    rates, tokens = -torch.logspace(-2, 1.2, heads, device=rand.device), int(plan.rows.counts.sum())
    params = ScanParams(*sizes, rates, rand.float32(heads))
    if not delta_rule:
        params = replace(params, skip=rand.float32(heads), least_step=0.01, most_step=3.0)
    x = rand.cast(torch.nn.functional.silu(rand.float32(tokens, 2 * key_heads * key_dim + heads * value_dim)))
    gates = rand.floats(tokens, 3 + heads * (1 + delta_rule), scale=3)[:, 3:]
    return [kernels.scan(x, gates, params, memory, plan), _stored(memory, plan, heads * key_dim * value_dim)]


def _plan_states(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    """Positions are few, so that rows often begin at one that is set, or reach one. The last two rows are padding."""
    count = 150
    lengths, parents = rand.below(4, count + 1), rand.below(count, count + 1, 4)
    slots = SlotTables(parents, lengths, lengths, parents, PAGE_TOKENS, CacheIndirection(lengths, parents))
    states = StateTables(parents, rand.below(8, count + 1, len(StateRole)) - 3)
    counts = 1 + rand.below(3, count + 2)
    rows = _rows(rand, torch.cat([rand.shuffled(count), rand.ints([count, count])]), counts.tolist(), 100)
    return [kernels.plan_states(slots, states, rows, kept).moves for kept in (None, counts // 2)]


def _keep_draft_inputs(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    buffer, (_, plan) = rand.floats(9, 40), _states(rand, _MOVES, 1, 1)
    kernels.keep_draft_inputs(rand.floats(12, 50)[:, :40], buffer, replace(plan, draft_tokens=7))
    return [buffer]


CASES: list[tuple[tuple[str, ...], str, Case]] = [
    (("plan_states",), "planning recurrent states", _plan_states),
    (("keep_draft_inputs",), "keeping draft tokens' inputs", _keep_draft_inputs),
    (("convolve",), "short convolution", partial(convolve, 4, 530, False)),
    (("scan",), "gated delta rule", partial(scan, ScanSizes(2, 1, 128, 64, True))),
    (("scan",), "Mamba2's scan", partial(scan, ScanSizes(2, 1, 128, 64, False))),
]
