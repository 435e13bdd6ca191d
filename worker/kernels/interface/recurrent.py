"""Recurrent layers, and where their states lie."""

import math
from dataclasses import dataclass

from octavo.worker.kernels.interface.pointwise import Activation
from octavo.worker.kernels.interface.sequences import Rows
from octavo.worker.kernels.interface.tensors import Float32s, Int32s


@dataclass(frozen=True)
class StateTables:
    """Each slot's recurrent states. One is numbered by its slot times the number of `StateRole`s, plus its role."""

    pages: Int32s  # [states, the pages of a state]
    positions: Int32s  # [slots, roles], negative where the slot has no such state


@dataclass(frozen=True)
class StatePlan:
    """Which recurrent states a step's rows read and write. `columns.py` describes a move."""

    rows: Rows
    pages: Int32s  # as in `StateTables`
    moves: Int32s  # [rows, MOVE_COLUMNS]
    # How many tokens the decoding rows have, if some are draft tokens, and otherwise 0.
    draft_tokens: int = 0


@dataclass(frozen=True)
class StateMemory:
    """Where one layer keeps its part of each recurrent state: in the state's pages from the `first_page`-th on.

    Value i of state s is pages[StateTables.pages[s, first_page + i // floats], i % floats].
    """

    pages: Float32s  # [the pool's pages, floats]
    first_page: int


@dataclass(frozen=True)
class ConvParams:
    weight: Float32s  # [kernel size, channels], the oldest input's first
    bias: Float32s | None
    activation: Activation | None


@dataclass(frozen=True)
class ScanParams:
    """A linear attention layer, for this rank's heads. Each key head serves a run of neighbouring heads.

    For each token, step = clamp(softplus(gate + step_bias)), and the state S is first multiplied by
    exp(step * decay_rate). Mamba2 then adds step * k v^T, and gives S^T q + skip * v. The delta rule has a second gate
    b for each head, before the others. It scales k to length 1 and q to key_dim^-1/2, adds
    sigmoid(b) * k (v - S^T k)^T, and gives S^T q.
    """

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    delta_rule: bool
    # Each is [heads]. The rates are negative.
    decay_rates: Float32s
    step_bias: Float32s
    skip: Float32s | None = None
    least_step: float = 0.0
    most_step: float = math.inf
