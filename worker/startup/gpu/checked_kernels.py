"""Kernels that also run their references, on the inputs that a real model gives them, and raise if the two differ.

Comparing each kernel, and not the model's logits, names the one at fault. It also keeps rounding from being mistaken
for a fault: over many layers, and through a router's choice of experts, small differences grow large.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo.protocol.messages.steps import SCRATCH_PAGE
from octavo.worker.kernels import reference
from octavo.worker.kernels.accuracy import CheckError, describe_error, worst_row_error
from octavo.worker.kernels.columns import KEPT, LIVE_STATE
from octavo.worker.kernels.interface import (
    FP8,
    Activation,
    ApplyLora,
    Attend,
    AttentionParams,
    ConvParams,
    Experts,
    GateActivation,
    GatedNorm,
    Inputs,
    Kernels,
    LoraMapping,
    LoraTables,
    LoraTargets,
    Norm,
    Packed,
    PageTables,
    Routing,
    Rows,
    ScanParams,
    SlotTables,
    StateMemory,
    StatePlan,
    StateTables,
    Weights,
)
from octavo.worker.kernels.reference import linear
from octavo.worker.kernels.reference.attention import PlannedAttention
from octavo.worker.kernels.reference.recurrent import pages_of
from octavo.worker.startup.gpu.checked_latent import CheckedLatentKernels, CheckedPlan

_REFERENCE = reference.KERNELS
# By the size of the type that results are rounded to. These are several times what rounding alone costs.
_MOST_ERRORS = {4: 0.002, 2: 0.05, 1: 0.15}
# Most layers are alike, so only this many of a kind are checked.
_CHECKS_OF_A_KIND = 2
# A recurrent state takes megabytes in each layer.
_MOST_CHECKED_STATES = 8


class CheckedKernels:
    def __init__(self, fast: Kernels, cache_tokens: int) -> None:
        """Wraps `fast` as `self.kernels`. Attention must read no more than the cache's first `cache_tokens`."""
        self._fast, self._cache_tokens = fast, cache_tokens
        self._calls: Counter[tuple[object, ...]] = Counter()
        latent = CheckedLatentKernels(fast, cache_tokens, self._is_due, _compare)
        self.kernels = replace(
            fast,
            advance=self._advance,
            record=self._record,
            embed_packed=self._embed_packed,
            normalize=self._normalize,
            add_normalized=self._add_normalized,
            rescale=self._rescale,
            activate=self._activate,
            gate=self._gate,
            rotate_and_store=self._rotate_and_store,
            plan_attention=self._plan_attention,
            plan_states=self._plan_states,
            convolve=self._convolve,
            scan=self._scan,
            store_latents=latent.store_latents,
            attend_latent=latent.attend_latent,
            pool_keys=latent.pool_keys,
            select_keys=latent.select_keys,
            attend_selected=latent.attend_selected,
            multiply_packed=self._multiply_packed,
            multiply_scaled=self._multiply_scaled,
            unpack_nibbles=self._unpack_nibbles,
            multiply_few=self._multiply_few if fast.multiply_few else None,
            route=self._route,
            mix_experts=self._mix_experts,
            plan_adapters=self._plan_adapters,
        )

    def _is_due(self, *kind: object) -> bool:
        self._calls[kind] += 1
        return self._calls[kind] <= _CHECKS_OF_A_KIND

    def _advance(self, tables: SlotTables, rows: Rows) -> Inputs:
        copy = replace(tables, lengths=tables.lengths.clone())
        expected, inputs = _REFERENCE.advance(copy, rows), self._fast.advance(tables, rows)
        for ours, theirs in zip(vars(inputs).values(), vars(expected).values(), strict=True):
            _compare("step input", ours, theirs.to(ours.dtype))
        _compare("step input", tables.lengths, copy.lengths)
        return inputs

    def _record(self, tables: SlotTables, slots: Tensor, chosen: Tensor) -> None:
        before = tables.tokens[slots]
        self._fast.record(tables, slots, chosen)
        ours, tables.tokens[slots] = tables.tokens[slots], before
        _REFERENCE.record(tables, slots, chosen)
        _compare("token recording", ours, tables.tokens[slots])

    def _embed_packed(self, table: Packed, ids: Tensor, dtype: torch.dtype, first_id: int | None) -> Tensor:
        expected = _REFERENCE.embed_packed(table, ids, dtype, first_id) if self._is_due("table", ids.shape) else None
        return _compare("quantised embedding", self._fast.embed_packed(table, ids, dtype, first_id), expected)

    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        expected = _REFERENCE.normalize(x, norm) if self._is_due("norm", x.shape) else None
        return _compare("norm", self._fast.normalize(x, norm), expected)

    def _add_normalized(self, residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None) -> Tensor:
        is_due = self._is_due("added norm", x.shape, scale is None)
        expected = _REFERENCE.add_normalized(residual.clone(), x, norm, scale) if is_due else None
        return _compare("norm", self._fast.add_normalized(residual, x, norm, scale), expected)

    def _rescale(self, x: Tensor, factor: float, softcap: float) -> Tensor:
        expected = _REFERENCE.rescale(x.clone(), factor, softcap) if self._is_due("rescale", x.shape) else None
        return _compare("scaling", self._fast.rescale(x, factor, softcap), expected)

    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        expected = _REFERENCE.activate(x.float(), activation, gated) if self._is_due(activation, x.shape) else None
        return _compare("activation", self._fast.activate(x, activation, gated), expected)

    def _gate(self, x: Tensor, gates: Tensor, activation: GateActivation, norm: GatedNorm | None) -> Tensor:
        is_due = self._is_due("gate", x.shape, activation, norm is None)
        expected = _REFERENCE.gate(x.float(), gates, activation, norm) if is_due else None
        return _compare("gate", self._fast.gate(x, gates, activation, norm), expected)

    def _rotate_and_store(
        self,
        qkv: Tensor,
        params: AttentionParams,
        cos_sin: Tensor | None,
        qk_norms: tuple[Norm, Norm] | None,
        cache: Tensor,
        slot_mapping: Tensor,
    ) -> Tensor:
        if not self._is_due("rope", qkv.shape, cos_sin is None):
            return self._fast.rotate_and_store(qkv, params, cos_sin, qk_norms, cache, slot_mapping)
        own = cache.new_empty((len(qkv), *cache.shape[1:]), dtype=FP8 if cache.dtype == FP8 else torch.float32)
        in_order = torch.arange(len(qkv), device=qkv.device).expand_as(slot_mapping)
        expected = _REFERENCE.rotate_and_store(
            qkv.to(torch.float32, copy=True), params, cos_sin, qk_norms, own, in_order
        )
        queries = self._fast.rotate_and_store(qkv, params, cos_sin, qk_norms, cache, slot_mapping)
        if params.kv_heads:
            written = reference.fp8.gather_kv(cache, slot_mapping[params.page_table], qkv.dtype)
            _compare("KV write", written, own.float(), in_fp8=cache.dtype == FP8)
        return _compare("RoPE", queries, expected)

    def _plan_attention(self, rows: Rows, keys: PageTables) -> Attend:
        fast, plain = self._fast.plan_attention(rows, keys), PlannedAttention(rows, keys)

        def attend(queries: Tensor, cache: Tensor, params: AttentionParams) -> Tensor:
            is_due = self._is_due("attention", queries.shape, rows.decode_rows, params.causal, params.window)
            expected = plain(queries.float(), cache[: self._cache_tokens].float(), params) if is_due else None
            return _compare("attention", fast(queries, cache, params), expected)

        return CheckedPlan(attend, fast, plain)

    def _plan_states(self, slots: SlotTables, states: StateTables, rows: Rows, kept: Tensor | None) -> StatePlan:
        plan = self._fast.plan_states(slots, states, rows, kept)
        _compare("state planning", plan.moves, _REFERENCE.plan_states(slots, states, rows, kept).moves)
        return plan

    def _convolve(self, x: Tensor, params: ConvParams, memory: StateMemory, plan: StatePlan) -> Tensor:
        if not self._is_due("convolution", x.shape, plan.rows.decode_rows):
            return self._fast.convolve(x, params, memory, plan)
        both = partial(self._fast.convolve, x, params), partial(_REFERENCE.convolve, x.float(), params)
        return _compare_recurrent("convolution", *both, memory, plan, params.weight[1:].numel())

    def _scan(self, x: Tensor, gates: Tensor, params: ScanParams, memory: StateMemory, plan: StatePlan) -> Tensor:
        if not self._is_due("scan", x.shape, plan.rows.decode_rows):
            return self._fast.scan(x, gates, params, memory, plan)
        both = partial(self._fast.scan, x, gates, params), partial(_REFERENCE.scan, x.float(), gates, params)
        return _compare_recurrent("scan", *both, memory, plan, params.heads * params.key_dim * params.value_dim)

    def _multiply_packed(self, x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        is_due = self._is_due("packed", x.shape, packed.codes.shape, packed.format)
        expected = _REFERENCE.multiply_packed(x.float(), packed, bias) if is_due else None
        return _compare("quantised matmul", self._fast.multiply_packed(x, packed, bias), expected)

    def _multiply_scaled(self, x: Tensor, weights: Weights) -> Tensor:
        is_due = self._is_due("scaled", x.shape, weights.values.shape)
        expected = _REFERENCE.multiply_scaled(x, weights) if is_due else None
        return _compare("FP8 matmul", self._fast.multiply_scaled(x, weights), expected, in_fp8=True)

    def _unpack_nibbles(self, weights: Weights) -> Tensor:
        unpacked, first_rows = self._fast.unpack_nibbles(weights), _rows_of(weights, slice(1024))
        _compare("unpacking", unpacked[:1024], _REFERENCE.unpack_nibbles(first_rows))
        return unpacked

    def _multiply_few(
        self,
        x: Tensor,
        weights: Weights,
        norm: Norm | None,
        activation: Activation | None,
        gated: bool,
        into: Tensor | None,
    ) -> Tensor | None:
        assert self._fast.multiply_few
        before = None if into is None else into.clone()
        product = self._fast.multiply_few(x, weights, norm, activation, gated, into)
        if product is None or not self._is_due("linear", x.shape, weights.values.shape):
            return product
        # A whole vocabulary's rows in float32 would take gigabytes.
        rows = slice(None if activation or into is not None else 16384)
        expected = linear.multiply_few(x, _rows_of(weights, rows), norm, activation, gated, before)
        _compare("linear layer", product[:, rows], expected, in_fp8=weights.values.dtype == FP8)
        return product

    def _route(self, logits: Tensor, routing: Routing) -> Tensor:
        routes = self._fast.route(logits, routing)
        if self._is_due("routing", logits.shape):
            # A tie may go either way, so tokens are left out if a slight tilt of the scores changes their experts.
            bias = 0 if routing.correction_bias is None else routing.correction_bias
            tilt = torch.arange(logits.shape[1], device=logits.device) * 1e-5
            tilted = (_REFERENCE.route(logits, replace(routing, correction_bias=bias + one)) for one in (tilt, -tilt))
            ours, expected, other = (_by_expert(one, logits.shape[1]) for one in (routes, *tilted))
            is_clear = ((expected > 0) == (other > 0)).all(dim=1)
            _compare("routing", ours[is_clear], expected[is_clear])
        return routes

    def _mix_experts(self, x: Tensor, routes: Tensor, experts: Experts, *addends: Tensor | None) -> Tensor:
        mixed = self._fast.mix_experts(x, routes, experts, *addends)
        formats = (one.format for one in (experts.up, experts.down) if isinstance(one, Packed))
        if self._is_due("experts", x.shape, *formats):  # the layers of a GGUF file differ in type
            alone = (x, routes, experts, None, None, None)  # a large residual would hide an error
            _compare("experts", self._fast.mix_experts(*alone), _REFERENCE.mix_experts(*alone))
            _compare("experts", mixed, _REFERENCE.mix_experts(x, routes, experts, *addends))
        return mixed

    def _plan_adapters(self, tables: LoraTables, mapping: LoraMapping) -> ApplyLora:
        fast, plain = self._fast.plan_adapters(tables, mapping), _REFERENCE.plan_adapters(tables, mapping)

        def adapt(x: Tensor, y: Tensor, targets: LoraTargets) -> None:
            expected = None
            if self._is_due("adapters", x.shape, targets.bounds):
                plain(x, expected := y.clone(), targets)
            fast(x, y, targets)
            _compare("adapter", y, expected)

        return adapt


def _by_expert(routes: Tensor, count: int) -> Tensor:
    """[tokens, experts]: each expert's weight, or 0 if it was not chosen."""
    ids, weights = routes.chunk(2, dim=1)
    return weights.new_zeros(len(routes), count).scatter_(1, ids.long().clamp(0, count - 1), weights)


def _rows_of(weights: Weights, rows: slice) -> Weights:
    scales, bias = (None if one is None else one[rows] for one in (weights.scales, weights.bias))
    return Weights(weights.values[rows], scales, bias, None if weights.groups is None else weights.groups[:, rows])


def _compare_recurrent(
    name: str,
    fast: Callable[[StateMemory, StatePlan], Tensor],
    plain: Callable[[StateMemory, StatePlan], Tensor],
    memory: StateMemory,
    plan: StatePlan,
    state_floats: int,
) -> Tensor:
    """Compares the outputs, and the first rows' new states. A dummy step never writes the states that it reads."""
    pages = pages_of(memory, plan, state_floats)[plan.moves[plan.moves[:, KEPT] > 0, LIVE_STATE]]
    pages = pages[(pages != SCRATCH_PAGE).all(dim=1)][:_MOST_CHECKED_STATES]
    expected, expected_states = plain(memory, plan), memory.pages[pages].flatten(1)[:, :state_floats]
    memory.pages[pages] = torch.nan
    ours = _compare(name, fast(memory, plan), expected)
    # A state is float32, but is no more exact than the activations that went into it.
    _compare(f"{name} state", memory.pages[pages].flatten(1)[:, :state_floats].to(ours.dtype), expected_states)
    return ours


def _compare(name: str, ours: Tensor, expected: Tensor | None, in_fp8: bool = False) -> Tensor:
    """Raises if `ours` differs, and otherwise returns it. Rows that the model itself overflows are ignored."""
    if expected is None or not expected.numel():
        return ours
    finite = expected.to(ours.dtype).reshape(len(expected), -1).isfinite().all(dim=1)
    error = worst_row_error(ours[finite], expected[finite]) if finite.any() else 0.0
    if error > _MOST_ERRORS[1 if in_fp8 else min(ours.element_size(), 4)]:
        raise CheckError(f"on this model, the {name} kernel {describe_error(error)}")
    return ours
