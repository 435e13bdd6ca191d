"""The C++ kernels as a back end. Each function fills in its kernel's struct, and gives it to a `Launcher`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from octavo.worker.kernels import reference
from octavo.worker.kernels.columns import Function
from octavo.worker.kernels.cpu import latent, recurrent, structs
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.panels import FLOAT_FORMATS
from octavo.worker.kernels.cpu.structs import KVPages, Selection, Sequences
from octavo.worker.kernels.interface import (
    Activation,
    AttentionParams,
    BeamTables,
    ClampedSwiGLU,
    Experts,
    GateActivation,
    GatedNorm,
    Inputs,
    Kernels,
    LoraTables,
    LoraTargets,
    Norm,
    Panels,
    Routing,
    Rows,
    SamplingTables,
    SlotTables,
)


def _embed(on: Launcher, table: Tensor, ids: Tensor, dtype: torch.dtype, first_id: int | None) -> Tensor:
    y, stored = on.new(ids, table.shape[1]), FLOAT_FORMATS[table.dtype]
    on.launch(structs.Embed(on.span(y), on.is_positions(ids), table, stored, first_id or 0), y, token_ids=ids)
    return y


def _embed_from_panels(on: Launcher, table: Panels, ids: Tensor, width: int, first_id: int | None) -> Tensor:
    y = on.new(ids, width)
    on.launch(structs.EmbedFromPanels(on.span(y), table, first_id or 0), y, token_ids=ids)
    return y


def _normalize(on: Launcher, x: Tensor, norm: Norm) -> Tensor:
    x, y = on.readable(x), on.new(x, x.shape[1])
    on.launch(structs.Normalize(on.span(x), on.span(y), norm), y)
    return y


def _add_normalized(on: Launcher, residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None) -> Tensor:
    x, y = on.readable(x), on.readable(residual)
    on.launch(structs.AddNormalized(on.span(x), on.span(y), norm, len(norm.weight), scale), y)
    return y


def _rescale(on: Launcher, x: Tensor, factor: float, softcap: float) -> Tensor:
    x = on.readable(x)
    on.launch(structs.Rescale(on.span(x), factor, softcap), x)
    return x


def _activate(on: Launcher, x: Tensor, activation: Activation, gated: bool) -> Tensor:
    x, y = on.readable(x), on.new(x, x.shape[1] // (1 + gated))
    on.launch(structs.Map(on.span(x), on.span(y), Function[activation.upper()]), y)
    return y


def _gate(on: Launcher, x: Tensor, gates: Tensor, activation: GateActivation, norm: GatedNorm | None) -> Tensor:
    x, gates, y = on.readable(x), on.readable(gates), on.new(x, x.shape[1])
    on.launch(structs.Gate(on.span(x), on.span(gates), on.span(y), Function[activation.upper()], norm), y)
    return y


def multiply_panels(
    on: Launcher,
    x: Tensor,
    panels: Panels,
    order: Tensor | None = None,
    bias: Tensor | None = None,
    into: Tensor | None = None,
) -> Tensor:
    x = _in_order(on, x, order)
    y = on.new(x, panels.outputs) if into is None else on.readable(into)
    on.launch(structs.Matmul(on.span(x), on.span(y), into is not None, panels, bias), y)
    return y


def _multiply_side_by_side(
    on: Launcher, x: Tensor, parts: Sequence[tuple[Panels, Tensor | None, Tensor | None]]
) -> Tensor:
    x, y = on.readable(x), on.new(x, sum(panels.outputs for panels, _, _ in parts))
    own = on.span(y)._replace(width=0)
    for panels, order, bias in parts:
        inputs, own = _in_order(on, x, order), own._replace(column=own.column + own.width, width=panels.outputs)
        on.launch(structs.Matmul(on.span(inputs), own, False, panels, bias), y)
    return y


def _in_order(on: Launcher, x: Tensor, order: Tensor | None) -> Tensor:
    x = on.readable(x)
    if order is not None:
        unordered, x = x, on.new(x, len(order))
        on.launch(structs.Gather(on.span(unordered), on.span(x), order), x)
    return x


def _rotate_and_store(
    on: Launcher,
    qkv: Tensor,
    params: AttentionParams,
    cos_sin: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
    cache: Tensor,
    slot_mapping: Tensor,
) -> Tensor:
    qkv, angles = on.readable(qkv), None if cos_sin is None else on.span(cos_sin)
    arguments = structs.RotateAndStore(on.span(qkv), angles, params, KVPages.of(cache), *qk_norms or ())
    on.launch(arguments, qkv, slot_mapping=slot_mapping)
    return torch.unflatten(qkv, 1, (-1, params.head_dim))[:, : params.heads]


@dataclass(frozen=True)
class CpuAttention:
    on: Launcher
    sequences: Sequences

    def __call__(self, queries: Tensor, cache: Tensor, params: AttentionParams) -> Tensor:
        on = self.on
        queries, y = on.readable(queries), on.new(queries, params.heads * params.head_dim)
        arguments = structs.Attend(on.span(queries), on.span(y), KVPages.of(cache), params)
        on.launch(arguments, y, decoder=self.sequences, encoder=self.sequences)
        return torch.unflatten(y, 1, (params.heads, -1))


@dataclass(frozen=True)
class CpuLora:
    on: Launcher
    tables: LoraTables
    slots: Tensor

    def __call__(self, x: Tensor, y: Tensor, targets: LoraTargets) -> None:
        on, token_ids = self.on, None if x.dtype.is_floating_point else x
        inputs, outputs = on.span(x := on.readable(x)) if token_ids is None else None, on.span(y)
        for target, (first, end) in enumerate(itertools.pairwise(targets.bounds), targets.first):
            own = outputs._replace(column=outputs.column + first, width=end - first)
            on.launch(
                structs.ApplyLora(inputs, own, self.tables, target), y, token_ids=token_ids, lora_slots=self.slots
            )


def _route(on: Launcher, logits: Tensor, routing: Routing) -> Tensor:
    logits, routes = on.readable(logits), on.new(logits, 2 * routing.top_k)
    on.launch(structs.Route(on.span(logits), on.span(routes), routing), routes)
    return routes


def _mix_experts(
    on: Launcher,
    x: Tensor,
    routes: Tensor,
    experts: Experts,
    residual: Tensor | None = None,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    up, down, activation = experts.up, experts.down, experts.activation
    assert isinstance(up, Panels) and isinstance(down, Panels)
    x, routes = on.readable(x), on.readable(routes)
    addends = [None if one is None else on.readable(one) for one in (residual, shared, shared_gate)]
    y, workspace = on.new(x, x.shape[1]), on.new(x, routes.shape[1] // 2 * (x.shape[1] + up.outputs))
    spans = [None if one is None else on.span(one) for one in (x, y, routes, workspace, *addends)]
    weights = (experts.count, up, down, experts.up_bias, experts.down_bias, experts.gated)
    function = (None, activation) if isinstance(activation, ClampedSwiGLU) else (Function[activation.upper()], None)
    on.launch(structs.MixExperts._make([*spans, *weights, *function]), y)
    return y


def _advance(on: Launcher, tables: SlotTables, rows: Rows) -> Inputs:
    tokens, empty = int(rows.counts.sum()), rows.slots.new_empty
    inputs = Inputs(empty(tokens), empty(tokens), empty((len(tables.pages), tokens), dtype=torch.int64))
    on.call("advance", tables, rows, structs.Step(tokens, **vars(inputs)))
    return inputs


def cpu_kernels(on: Launcher) -> Kernels:
    """Activations are float32, and every matrix is in panels."""

    def select(scores: Tensor, slots: Tensor, tables: SlotTables, sampling: SamplingTables, chosen: Tensor) -> None:
        on.call("choose", Selection(tables, slots, chosen, scores, sampling))

    def rank_beams(
        function: str,
        scores: Tensor,
        slots: Tensor,
        tables: SlotTables,
        sampling: SamplingTables,
        beams: BeamTables,
        picks: Tensor | None = None,
    ) -> None:
        on.call(function, Selection(tables, slots, picks, scores, sampling, beams))

    def reorder_beams(slots: Tensor, tables: SlotTables, beams: BeamTables, picks: Tensor) -> None:
        on.call("reorder_beams", Selection(tables, slots, picks, beams=beams))

    return replace(
        reference.KERNELS,
        advance=partial(_advance, on),
        record=lambda tables, slots, chosen: on.call("record", Selection(tables, slots, chosen)),
        embed=partial(_embed, on),
        normalize=partial(_normalize, on),
        add_normalized=partial(_add_normalized, on),
        rescale=partial(_rescale, on),
        activate=partial(_activate, on),
        gate=partial(_gate, on),
        rotate_and_store=partial(_rotate_and_store, on),
        plan_attention=lambda rows, keys: CpuAttention(on, Sequences(rows, keys)),
        plan_states=partial(recurrent.plan, on),
        keep_draft_inputs=partial(recurrent.keep_draft_inputs, on),
        convolve=partial(recurrent.convolve, on),
        scan=partial(recurrent.scan, on),
        store_latents=partial(latent.store, on),
        attend_latent=partial(latent.attend, on),
        pool_keys=partial(latent.pool_keys, on),
        select_keys=partial(latent.select_keys, on),
        attend_selected=partial(latent.attend_selected, on),
        plan_adapters=lambda tables, mapping: CpuLora(on, tables, torch.from_numpy(mapping.slots)),
        route=partial(_route, on),
        mix_experts=partial(_mix_experts, on),
        select=select,
        prepare_beams=partial(rank_beams, "prepare_beams"),
        pick_beams=partial(rank_beams, "pick_beams"),
        reorder_beams=reorder_beams,
        run_in_torch=on.run_in_torch,
        embed_from_panels=partial(_embed_from_panels, on),
        multiply_panels=partial(multiply_panels, on),
        multiply_side_by_side=partial(_multiply_side_by_side, on),
    )
