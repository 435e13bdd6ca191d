"""Recurrent layers in torch, a row at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from octavo.protocol.messages.steps import StateRole
from octavo.worker.kernels.columns import NO_STATE
from octavo.worker.kernels.interface import (
    ConvParams,
    Rows,
    ScanParams,
    SlotTables,
    StateMemory,
    StatePlan,
    StateTables,
)
from octavo.worker.kernels.reference.pointwise import activate

_CHUNK_TOKENS = 64
_L2_EPS = 1e-6


def plan(slots: SlotTables, states: StateTables, rows: Rows, kept: Tensor | None) -> StatePlan:
    """Finds the states that each row reads and writes, before its slot advances.

    A row keeps all its tokens, unless `kept` says otherwise, or it has draft tokens or the scratch slot. A beam reads
    the state of the beam that computed its last position, so beams write their two live states by turns.
    """
    own, counts, roles = rows.slots, rows.query_starts.diff(), len(StateRole)
    starts, positions = slots.lengths[own], states.positions[own]
    if kept is None:
        kept = counts * ((counts == 1) | (torch.arange(len(own), device=own.device) >= rows.decode_rows))
    kept = kept * (own != len(slots.lengths) - 1)
    is_beam = positions[:, StateRole.SECOND_LIVE] >= 0
    parents = torch.where(is_beam, slots.indirection.slots[own, (starts - 1).clamp(min=0)], own)
    sources = parents * roles + starts % 2 * is_beam
    sources = torch.where(starts == positions[:, StateRole.INITIAL], own * roles + StateRole.INITIAL, sources)
    saved = positions[:, StateRole.CHECKPOINT] - starts
    columns = (
        sources.masked_fill(starts == 0, NO_STATE),
        *(own * roles + (starts + kept) % 2 * is_beam, kept),
        *(own * roles + StateRole.CHECKPOINT, saved * ((saved > 0) & (saved <= kept))),
    )
    return StatePlan(rows, states.pages, torch.stack(columns, dim=1).int())


def keep_draft_inputs(x: Tensor, buffer: Tensor, plan: StatePlan) -> None:
    if tokens := plan.draft_tokens:
        buffer[:tokens] = x[:tokens]


def convolve(x: Tensor, params: ConvParams, memory: StateMemory, plan: StatePlan) -> Tensor:
    """The state is [kernel size - 1, channels]: the inputs before the row's, oldest first."""

    def run(state: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state, x[tokens].float()])
        windows = inputs.unfold(0, len(params.weight), 1)
        return (windows * params.weight.T).sum(dim=2), inputs[len(windows) :]

    y = _each_row(run, (len(params.weight) - 1, x.shape[1]), memory, plan)
    y = y if params.bias is None else y + params.bias
    return (activate(y, params.activation, False) if params.activation else y).to(x.dtype)


def scan(x: Tensor, gates: Tensor, params: ScanParams, memory: StateMemory, plan: StatePlan) -> Tensor:
    """The state is [heads, key size, value size]."""
    heads, keys = params.heads, params.key_heads * params.key_dim
    qk = x[:, : 2 * keys].float().unflatten(1, (2, params.key_heads, -1))
    values, gates = x[:, 2 * keys :].float().unflatten(1, (heads, -1)), gates.float()
    steps = functional.softplus(gates[:, -heads:] + params.step_bias).clamp(params.least_step, params.most_step)
    if params.delta_rule:
        qk = qk * (qk.square().sum(dim=3, keepdim=True) + _L2_EPS).rsqrt()
        qk[:, 0] *= params.key_dim**-0.5
    q, k = qk.repeat_interleave(heads // params.key_heads, dim=2).unbind(1)
    strengths = gates[:, :heads].sigmoid() if params.delta_rule else steps
    by_head = [one.transpose(0, 1) for one in (q, k, values, strengths[..., None], steps * params.decay_rates)]

    def run(state: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        outputs = []
        for chunk in zip(*(one[:, tokens].split(_CHUNK_TOKENS, dim=1) for one in by_head), strict=True):
            y, state = _scan_chunk(params.delta_rule, state, *chunk)
            outputs.append(y.transpose(0, 1))
        return torch.cat(outputs), state

    y = _each_row(run, (heads, params.key_dim, params.value_dim), memory, plan)
    return (y if params.skip is None else y + values * params.skip[:, None]).flatten(1).to(x.dtype)


def _scan_chunk(
    delta_rule: bool, state: Tensor, q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's recurrence as matmuls. Tensors are [heads, tokens, ...]."""
    totals = log_decays.cumsum(dim=1)
    since_start = totals.exp()[..., None]
    between = (totals[:, :, None] - totals[:, None, :]).tril().exp().tril()
    written = strengths * v
    if delta_rule:  # each token corrects what the state and the chunk's earlier tokens already hold for its key
        written = written - strengths * since_start * (k @ state)
        overlaps = strengths * between * (k @ k.mT)
        written = torch.linalg.solve_triangular(overlaps, written, upper=False, unitriangular=True)
    y = since_start * (q @ state) + (between * (q @ k.mT)) @ written
    return y, since_start[:, -1:] * state + (k * between[:, -1, :, None]).mT @ written


def pages_of(memory: StateMemory, plan: StatePlan, size: int) -> Tensor:
    """For every state, the pages of a layer that keeps `size` values."""
    return plan.pages[:, memory.first_page : memory.first_page - (-size // memory.pages.shape[1])]


def _each_row(
    run: Callable[[Tensor, slice], tuple[Tensor, Tensor]], shape: tuple[int, ...], memory: StateMemory, plan: StatePlan
) -> Tensor:
    """`run` takes a state and some of a row's tokens, and returns their outputs and the next state."""
    size, page_floats = torch.Size(shape).numel(), memory.pages.shape[1]
    pages, outputs, start = pages_of(memory, plan, size), [], 0
    for count, (source, *stores) in zip(plan.rows.counts.tolist(), plan.moves.tolist(), strict=True):
        if source == NO_STATE:
            state = memory.pages.new_zeros(shape)
        else:
            state = memory.pages[pages[source]].flatten()[:size].view(shape)
        done = 0
        for end in sorted({count, *stores[1::2]} - {0}):
            y, state = run(state, slice(start + done, start + (done := end)))
            outputs.append(y)
            for target, after in zip(stores[::2], stores[1::2], strict=True):
                if after == end:
                    padded = functional.pad(state.flatten(), (0, -size % page_floats))
                    memory.pages[pages[target]] = padded.view(-1, page_floats)
        start += count
    return torch.cat(outputs)
