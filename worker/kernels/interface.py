"""The data that kernels take, and the set of kernels that makes a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

# The most keys that attention copies out of the pages at once. Start-up reserves memory for them.
MOST_GATHERED_KEYS = 1 << 17


@dataclass(frozen=True)
class Norm:
    """RMSNorm without a bias, LayerNorm with one."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class AttentionRule:
    """What one layer's attention computes, for this rank's heads."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # When false, a query sees every key: an encoder, or cross-attention.
    causal: bool = True
    # A query sees itself and the `window - 1` keys before it. 0 is no window.
    window: int = 0
    softcap: float = 0.0
    # [heads, 2 * reach + 1] in float32, added by key position minus query position, clamped to the reach.
    bias: Tensor | None = None


@dataclass(frozen=True)
class SlotTables:
    """Sequence state on the device, a row for each slot. The last slot is scratch, for padding rows."""

    tokens: Tensor  # [slots, max_length]
    lengths: Tensor  # [slots], positions that have KV
    prefill_ends: Tensor  # [slots], the length from which a slot's logits are sampled
    pages: Tensor  # [slots, most pages]
    page_tokens: int


@dataclass(frozen=True)
class Rows:
    """One step's sequences. Their queries lie end to end in the flat batch, decoding rows first."""

    slots: Tensor  # [rows]
    query_starts: Tensor  # [rows + 1]
    decode_rows: int
    # On the host, for planning launches: each row's queries, and a bound on its keys that is exact in prefill.
    counts: Ints
    length_bounds: Ints


@dataclass(frozen=True)
class Keys:
    """Where attention finds each slot's keys. Cross-attention passes the encoder's lengths and pages."""

    lengths: Tensor
    pages: Tensor
    page_tokens: int
    # [slots, max_length]: the slot whose pages hold each position. Beams reorder this table and copy no KV.
    ancestry: Tensor | None = None


@dataclass(frozen=True)
class Inputs:
    """For each token of the flat batch: its id, its position, and the cell of the cache that takes its KV."""

    token_ids: Tensor
    positions: Tensor
    cells: Tensor


# Columns of SamplingTables.floats and .ints.
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = range(FLOAT_COLUMNS := 6)
TOP_K, KEY_LOW, KEY_HIGH, PENALISED, BIASES, BANS, BANNED_BELOW = range(INT_COLUMNS := 7)


@dataclass(frozen=True)
class SamplingTables:
    floats: Tensor  # [slots, FLOAT_COLUMNS]
    ints: Tensor  # [slots, INT_COLUMNS]
    bias_ids: Tensor  # [slots, most biases]
    bias_values: Tensor
    ban_ids: Tensor  # [slots, most bans]
    # [slots, vocab]: twice a token's count in the output, plus one if the prompt has it. Penalised slots only.
    seen: Tensor


# (queries [tokens, heads, dim], one layer's cache [cells, 2, kv_heads, dim], rule) -> [tokens, heads, dim]
Attend = Callable[[Tensor, Tensor, AttentionRule], Tensor]


@dataclass(frozen=True)
class Kernels:
    """The twins' docstrings say what each one does."""

    advance: Callable[[SlotTables, Rows], Inputs]
    record: Callable[[SlotTables, Tensor, Tensor], None]
    normalize: Callable[[Tensor, Norm], Tensor]
    activate: Callable[[Tensor, Activation, bool], Tensor]
    rotate_and_store: Callable[[Tensor, AttentionRule, Tensor | None, tuple[Norm, Norm] | None, Tensor, Tensor], Tensor]
    plan_attention: Callable[[Rows, Keys], Attend]
    select: Callable[[Tensor, Tensor, SlotTables, SamplingTables, Tensor], None]
