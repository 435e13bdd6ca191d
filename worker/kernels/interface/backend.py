"""The set of kernels that makes a back end."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.worker.kernels.interface.attention import (
    Attend,
    AttentionParams,
    HeadTransform,
    KeyBudget,
    PlanAttention,
    UpProjection,
)
from octavo.worker.kernels.interface.lora import ApplyLora, LoraMapping, LoraTables
from octavo.worker.kernels.interface.pointwise import Activation, GateActivation, GatedNorm, Norm
from octavo.worker.kernels.interface.recurrent import ConvParams, ScanParams, StateMemory, StatePlan, StateTables
from octavo.worker.kernels.interface.sampling import BeamTables, SamplingTables
from octavo.worker.kernels.interface.sequences import Inputs, Rows, SlotTables
from octavo.worker.kernels.interface.weights import Experts, MultiplyFew, Packed, Panels, Routing, Weights


@dataclass(frozen=True)
class Kernels:
    """One back end. The docstrings in `reference/` say what each kernel does."""

    advance: Callable[[SlotTables, Rows], Inputs]
    record: Callable[[SlotTables, Tensor, Tensor], None]
    embed: Callable[[Tensor, Tensor, torch.dtype, int | None], Tensor]
    embed_packed: Callable[[Packed, Tensor, torch.dtype, int | None], Tensor]
    normalize: Callable[[Tensor, Norm], Tensor]
    add_normalized: Callable[[Tensor, Tensor, Norm, Tensor | None], Tensor]
    rescale: Callable[[Tensor, float, float], Tensor]
    activate: Callable[[Tensor, Activation, bool], Tensor]
    gate: Callable[[Tensor, Tensor, GateActivation, GatedNorm | None], Tensor]
    rotate_and_store: Callable[
        [Tensor, AttentionParams, Tensor | None, tuple[Norm, Norm] | None, Tensor, Tensor], Tensor
    ]
    plan_attention: PlanAttention
    plan_states: Callable[[SlotTables, StateTables, Rows, Tensor | None], StatePlan]
    keep_draft_inputs: Callable[[Tensor, Tensor, StatePlan], None]
    convolve: Callable[[Tensor, ConvParams, StateMemory, StatePlan], Tensor]
    scan: Callable[[Tensor, Tensor, ScanParams, StateMemory, StatePlan], Tensor]
    store_latents: Callable[[Tensor, Tensor, HeadTransform, HeadTransform, Tensor, Tensor, Tensor, int], Tensor]
    # These four take what the same back end's `plan_attention` returned.
    attend_latent: Callable[[Attend, Tensor, Tensor, AttentionParams, UpProjection, Tensor | None], Tensor]
    pool_keys: Callable[[Attend, Tensor, Tensor, AttentionParams, HeadTransform, Tensor, int], None]
    select_keys: Callable[[Attend, Tensor, Tensor | None, Tensor, AttentionParams, KeyBudget], Tensor | None]
    attend_selected: Callable[[Attend, Tensor, Tensor, AttentionParams, Tensor], Tensor]
    multiply_packed: Callable[[Tensor, Packed, Tensor | None], Tensor]
    multiply_scaled: Callable[[Tensor, Weights], Tensor]
    unpack_nibbles: Callable[[Weights], Tensor]
    plan_adapters: Callable[[LoraTables, LoraMapping], ApplyLora]
    route: Callable[[Tensor, Routing], Tensor]
    mix_experts: Callable[[Tensor, Tensor, Experts, Tensor | None, Tensor | None, Tensor | None], Tensor]
    select: Callable[[Tensor, Tensor, SlotTables, SamplingTables, Tensor], None]
    prepare_beams: Callable[[Tensor, Tensor, SlotTables, SamplingTables, BeamTables], None]
    pick_beams: Callable[[Tensor, Tensor, SlotTables, SamplingTables, BeamTables, Tensor], None]
    reorder_beams: Callable[[Tensor, SlotTables, BeamTables, Tensor], None]
    # Calls a function of tensors, whose result is shaped like the first. A CPU's recorder takes it as one operation.
    run_in_torch: Callable[..., Tensor] = operator.call
    # Only some back ends have the rest.
    multiply_few: MultiplyFew | None = None
    # Attention for graphs: it works for any rows within the given bounds, and ignores tokens that belong to no row.
    plan_padded_attention: PlanAttention | None = None
    # (table, token ids, width, the id of the table's first row)
    embed_from_panels: Callable[[Panels, Tensor, int, int | None], Tensor] | None = None
    # (x, weights, the order in which they take the inputs, bias, a tensor to add to)
    multiply_panels: Callable[[Tensor, Panels, Tensor | None, Tensor | None, Tensor | None], Tensor] | None = None
    # (x, the weights, order and bias of each matrix). Each writes its own columns of one result.
    multiply_side_by_side: Callable[[Tensor, Sequence[tuple[Panels, Tensor | None, Tensor | None]]], Tensor] | None = (
        None
    )
