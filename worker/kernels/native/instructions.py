"""A call of each kernel, with its fields in the order of its struct in `source/`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from octavo.worker.kernels.interface import AdapterTables, AttentionRule, Keys, Norm, Rows, Sites
from octavo.worker.kernels.native.library import Field, pack
from octavo.worker.kernels.native.panels import FLOAT_FORMATS, Panels

Function = Literal["silu", "gelu", "gelu_tanh", "relu", "softcap", "scale", "add"]
# The kernel's name, and its fields.
Instruction = tuple[str, Sequence[Field]]

_MOST_ROPES = 2


class Span(NamedTuple):
    """Columns of a float32 matrix that has a row for each token."""

    start: int
    stride: int
    column: int
    width: int

    @classmethod
    def of(cls, x: Tensor) -> "Span":
        """For a step without an arena. Each row must be contiguous."""
        assert x.element_size() == 4
        return cls(0, x.stride(0), x.data_ptr() // 4, x[0].numel())

    def columns(self, first: int, end: int) -> "Span":
        return Span(self.start, self.stride, self.column + first, end - first)


NOTHING = Span(0, 0, 0, 0)


def step(
    tokens: int,
    arena: Tensor | None = None,
    *,
    token_ids: Tensor | None = None,
    positions: Tensor | None = None,
    cells: Tensor | None = None,
    adapter_slots: Tensor | None = None,
    turns: Sequence[Tensor] = (),
    attended: Sequence[bytes] = (),
) -> bytes:
    """`attended` has the `sequences` of self-attention, and then those of cross-attention."""
    assert len(turns) <= _MOST_ROPES
    ropes = [*turns, *[None] * (_MOST_ROPES - len(turns))]
    return pack(arena, tokens, token_ids, positions, cells, adapter_slots, *ropes) + b"".join(attended)


def sequences(rows: Rows, keys: Keys) -> bytes:
    beams = keys.ancestry
    ancestry = (beams.starts, beams.pages, beams.pages.stride(0)) if beams else (None, None, 0)
    pages = (keys.pages, keys.pages.stride(0), keys.page_tokens)
    return pack(len(rows.slots), rows.slots, rows.query_starts, keys.lengths, *pages, *ancestry)


def _norm(norm: Norm | None) -> tuple[Field, ...]:
    return (norm.weight, norm.bias, float(norm.eps)) if norm else (None, None, 0.0)


def look_up(y: Span, table: Tensor, first_id: int = 0, *, by_position: bool = False) -> Instruction:
    return "look_up", (*y, by_position, table, FLOAT_FORMATS[table.dtype], first_id, len(table))


def normalize(x: Span, y: Span, norm: Norm) -> Instruction:
    return "normalize", (*x, *y, *_norm(norm))


def apply(x: Span, y: Span, function: Function, factor: float = 1.0) -> Instruction:
    return "map", (*x, *y, get_args(Function).index(function), float(factor))


def gather(x: Span, y: Span, order: Tensor | None, factors: Tensor | None) -> Instruction:
    return "gather", (*x, *y, order, factors)


def matmul(x: Span, y: Span, panels: Panels, bias: Tensor | None, accumulates: bool) -> Instruction:
    groups = (panels.scales, panels.offsets, 0 if panels.scales is None else panels.scales.shape[1], panels.group)
    return "matmul", (*x, *y, accumulates, panels.format, panels.words, panels.words[0].nbytes, *groups, bias)


def rotate_and_store(
    qkv: Span, rule: AttentionRule, qk_norms: tuple[Norm, Norm] | None, rope: int, rotated: int, cache: Tensor
) -> Instruction:
    query_norm, key_norm = map(_norm, qk_norms or (None, None))
    heads = (rule.heads, rule.kv_heads, rule.head_dim)
    return "rotate_and_store", (*qkv, *heads, *query_norm, *key_norm, rope, rotated, cache)


def attend(queries: Span, y: Span, rule: AttentionRule, cache: Tensor, is_cross: bool = False) -> Instruction:
    shape = (rule.heads, rule.kv_heads, rule.head_dim, rule.causal, rule.window)
    bias = (rule.bias, 0 if rule.bias is None else rule.bias.shape[1] // 2)
    return "attend", (*queries, *y, is_cross, cache, *shape, float(rule.scale), float(rule.softcap), *bias, rule.sinks)


def adapt(x: Span, y: Span, tables: AdapterTables, sites: Sites) -> Iterator[Instruction]:
    """An embedding's `x` is `NOTHING`."""
    slots = (tables.weights, tables.weights.stride(0), tables.places, tables.places.shape[1])
    for site, (first, end) in enumerate(itertools.pairwise(sites.bounds), sites.first):
        yield "adapt", (*x, *y.columns(first, end), *slots, site)
