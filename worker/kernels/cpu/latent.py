"""The CPU's kernels for latent and sparse attention. Selected positions are float32, as all its activations are."""

from typing import Any, cast

import torch
from torch import Tensor

from octavo.worker.kernels.cpu import structs
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.structs import KVPages, Sequences, Span
from octavo.worker.kernels.interface import Attend, AttentionParams, HeadTransform, KeyBudget, Panels, UpProjection
from octavo.worker.kernels.reference.latent import absorbed


def _sequences(plan: Attend) -> Sequences:
    return cast(Sequences, cast(Any, plan).sequences)


def store(
    on: Launcher,
    queries: Tensor,
    keys: Tensor,
    query_transform: HeadTransform,
    key_transform: HeadTransform,
    cos_sin: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    page_table: int,
) -> Tensor:
    queries, keys, transforms = on.readable(queries), on.readable(keys), (query_transform, key_transform)
    arguments = structs.StoreLatents(on.span(queries), on.span(keys), *transforms, on.span(cos_sin), cache, page_table)
    on.launch(arguments, queries, slot_mapping=slot_mapping)
    return queries


def _multiply_heads(on: Launcher, x: Tensor, y: Tensor, inputs: int, matrices: Tensor | list[Panels]) -> None:
    """Multiplies each head's first `inputs` values by its own matrix, into the start of that head of `y`."""
    assert isinstance(matrices, list)

    def part(whole: Span, head: int, width: int) -> Span:
        return whole._replace(column=whole.column + head * whole.width // len(matrices), width=width)

    for head, panels in enumerate(matrices):
        spans = part(on.span(x), head, inputs), part(on.span(y), head, panels.outputs)
        on.launch(structs.Matmul(*spans, False, panels, None), y)


def attend(
    on: Launcher,
    plan: Attend,
    queries: Tensor,
    cache: Tensor,
    params: AttentionParams,
    up: UpProjection,
    selected: Tensor | None,
) -> Tensor:
    assert params.latent
    (rank, rope_dim, value_dim), heads, inner = vars(params.latent).values(), params.heads, absorbed(params)
    queries, wide = on.readable(queries), on.new(queries, heads * inner.head_dim)
    # This brings each head's rotated part to the end of the wider head. The matmuls overwrite the rest.
    order = torch.arange(1, heads + 1)[:, None] * params.head_dim + torch.arange(-inner.head_dim, 0).clamp(
        min=-rope_dim
    )
    on.launch(structs.Gather(on.span(queries), on.span(wide), order.flatten()), wide)
    _multiply_heads(on, queries, wide, params.head_dim - rope_dim, up.keys)
    mixed, y = _attend(on, plan, wide, cache, inner, selected, rank), on.new(queries, heads * value_dim)
    _multiply_heads(on, mixed, y, rank, up.values)
    return y


def _attend(
    on: Launcher,
    plan: Attend,
    queries: Tensor,
    cache: Tensor,
    params: AttentionParams,
    selected: Tensor | None,
    value_dim: int,
) -> Tensor:
    queries, y = on.readable(queries), on.new(queries, params.heads * value_dim)
    positions = None if selected is None else on.span(selected := on.readable(selected))
    arguments = structs.Attend(on.span(queries), on.span(y), KVPages.of(cache), params, positions)
    on.launch(arguments, y, decoder=_sequences(plan))
    return y


def attend_selected(
    on: Launcher, plan: Attend, queries: Tensor, cache: Tensor, params: AttentionParams, selected: Tensor
) -> Tensor:
    return torch.unflatten(_attend(on, plan, queries, cache, params, selected, params.head_dim), 1, (params.heads, -1))


def pool_keys(
    on: Launcher,
    plan: Attend,
    queries: Tensor,
    cache: Tensor,
    params: AttentionParams,
    transform: HeadTransform,
    rope_table: Tensor,
    group: int,
) -> None:
    arguments = structs.PoolKeys(cache, params.page_table, transform, rope_table, group)
    on.launch(arguments, queries, decoder=_sequences(plan))


def select_keys(
    on: Launcher,
    plan: Attend,
    queries: Tensor,
    weights: Tensor | None,
    cache: Tensor,
    params: AttentionParams,
    budget: KeyBudget,
) -> Tensor:
    queries, y = on.readable(queries), on.new(queries, budget.width)
    by_head = None if weights is None else on.span(weights := on.readable(weights))
    arguments = structs.SelectKeys(on.span(queries), by_head, on.span(y), cache, params, budget)
    on.launch(arguments, y, decoder=_sequences(plan))
    return y
