"""The structs that Python passes to the C++ kernels.

`setup.py` writes the C++ from these classes, and from those in `interface/` that they refer to. A tensor becomes an
`Array` of its type, and None becomes zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.worker.kernels.interface import (
    PAGE_TOKENS,
    AttentionParams,
    BeamTables,
    ClampedSwiGLU,
    Float32s,
    GatedNorm,
    HeadTransform,
    Int32s,
    Int64s,
    KeyBudget,
    LoraTables,
    Norm,
    PageTables,
    Panels,
    Routing,
    Rows,
    SamplingTables,
    ScanParams,
    SlotTables,
    StateMemory,
    StatePlan,
    StateTables,
)


class Span(NamedTuple):
    """Columns of a float32 matrix with a row for each token. It lies `start` floats a token into the arena."""

    start: int = 0
    stride: int = 0
    column: int = 0
    width: int = 0


class Sequences(NamedTuple):
    rows: Rows | None = None
    keys: PageTables | None = None


class Step(NamedTuple):
    """All that depends on the batch. The kernels of a forward pass take it, and then the struct of their own name."""

    tokens: int
    # Null outside a recorded pass, where a span's `column` is an address.
    arena: Tensor | None = None
    token_ids: Int32s | None = None
    positions: Int32s | None = None
    slot_mapping: Int64s | None = None
    lora_slots: Int32s | None = None
    decoder: Sequences | None = None
    encoder: Sequences | None = None
    states: StatePlan | None = None


class Embed(NamedTuple):
    y: Span
    by_position: bool
    table: Tensor
    format: int
    first_id: int


class EmbedFromPanels(NamedTuple):
    y: Span
    panels: Panels
    first_id: int


class Normalize(NamedTuple):
    x: Span
    y: Span
    norm: Norm


class AddNormalized(NamedTuple):
    x: Span
    y: Span
    norm: Norm
    size: int
    scale: Float32s | None


class Rescale(NamedTuple):
    x: Span
    factor: float
    softcap: float


class Map(NamedTuple):
    """Applies a `Function`. If `x` is twice as wide as `y`, its second half multiplies the result."""

    x: Span
    y: Span
    function: int


class Gate(NamedTuple):
    x: Span
    gates: Span
    y: Span
    function: int
    norm: GatedNorm | None


class Gather(NamedTuple):
    x: Span
    y: Span
    order: Int64s


class Matmul(NamedTuple):
    x: Span
    y: Span
    accumulates: bool
    panels: Panels
    bias: Float32s | None


class Route(NamedTuple):
    logits: Span
    routes: Span
    routing: Routing


class MixExperts(NamedTuple):
    x: Span
    y: Span
    routes: Span
    # Room for the inputs and the outputs of the up layer, for each of a token's experts.
    workspace: Span
    residual: Span | None
    shared: Span | None
    shared_gate: Span | None
    experts: int
    up: Panels
    down: Panels
    up_bias: Float32s | None
    down_bias: Float32s | None
    gated: bool
    # The activation is one of these.
    function: int | None
    clamped: ClampedSwiGLU | None


class KVPages(NamedTuple):
    """One layer's KV cache, which holds float32, int16 or int8. The strides, and a value's offset, are in bytes."""

    data: Tensor
    item_bytes: int
    page_stride: int
    token_stride: int
    head_stride: int
    value_offset: int

    @classmethod
    def of(cls, cache: Tensor) -> "KVPages":
        """Takes either of `KVFormat`'s layouts."""
        if cache.dtype not in (torch.float32, torch.int16, torch.int8):
            raise TypeError(f"a CPU kernel cannot read a KV cache of {cache.dtype}")
        strides = [stride * cache.itemsize for stride in cache.stride()]
        if cache.dim() == 5:
            page, head, value, token, _ = strides
        else:
            token, value, head, _ = strides
            page = PAGE_TOKENS * token
        # In MLA a value is the first part of its key.
        return cls(cache, cache.itemsize, page, token, head, 0 if cache.shape[-3] == 1 else value)


class RotateAndStore(NamedTuple):
    qkv: Span
    cos_sin: Span | None
    params: AttentionParams
    cache: KVPages
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Attend(NamedTuple):
    queries: Span
    y: Span
    cache: KVPages
    params: AttentionParams
    # For sparse attention: the positions that each token sees, and then negative ones.
    selected: Span | None = None


class StoreLatents(NamedTuple):
    queries: Span
    keys: Span
    query_transform: HeadTransform
    key_transform: HeadTransform
    cos_sin: Span
    cache: Float32s
    page_table: int


class PoolKeys(NamedTuple):
    cache: Float32s
    page_table: int
    transform: HeadTransform
    rope_table: Float32s
    group: int


class SelectKeys(NamedTuple):
    queries: Span
    weights: Span | None
    y: Span
    cache: Float32s
    params: AttentionParams
    budget: KeyBudget


class KeepDraftInputs(NamedTuple):
    x: Span
    buffer: Float32s


class Convolve(NamedTuple):
    x: Span
    y: Span
    weight: Float32s
    bias: Float32s | None
    function: int
    memory: StateMemory


class Scan(NamedTuple):
    x: Span
    gates: Span
    y: Span
    params: ScanParams
    memory: StateMemory


class ApplyLora(NamedTuple):
    # An embedding has no `x`, and its A is [ids, rank].
    x: Span | None
    y: Span
    tables: LoraTables
    target: int


class Instruction(NamedTuple):
    """The addresses of a kernel and of its struct."""

    kernel: int
    arguments: int


class PlanStates(NamedTuple):
    tables: SlotTables
    states: StateTables
    rows: Rows
    kept: Int32s | None
    moves: Int32s


class Selection(NamedTuple):
    """For the kernels that choose and record tokens."""

    tables: SlotTables
    slots: Int32s
    # For each row, a token and a count, or else a beam's two picks.
    results: Int32s | None
    scores: Float32s | None = None
    sampling: SamplingTables | None = None
    beams: BeamTables | None = None
