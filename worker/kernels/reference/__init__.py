"""Plain torch kernels: the reference for all the others, and the fallback for old cards and CPUs with no compiler."""

from octavo.worker.kernels.interface import Kernels
from octavo.worker.kernels.reference import (
    adapters,
    attention,
    beams,
    experts,
    fp8,
    nibbles,
    packed,
    pointwise,
    recurrent,
    sampling,
    slots,
)

KERNELS = Kernels(
    advance=slots.advance,
    record=slots.record,
    embed=pointwise.embed,
    normalize=pointwise.normalize,
    add_normalized=pointwise.add_normalized,
    rescale=pointwise.rescale,
    activate=pointwise.activate,
    gate=pointwise.gate,
    rotate_and_store=pointwise.rotate_and_store,
    plan_attention=attention.PlannedAttention,
    plan_states=recurrent.plan,
    keep_draft_inputs=recurrent.keep_draft_inputs,
    convolve=recurrent.convolve,
    scan=recurrent.scan,
    multiply_packed=packed.multiply,
    multiply_scaled=fp8.multiply_scaled,
    unpack_nibbles=nibbles.unpack,
    plan_adapters=adapters.PlannedLora,
    route=experts.route,
    mix_experts=experts.mix,
    select=sampling.select,
    prepare_beams=beams.prepare,
    pick_beams=beams.pick,
    reorder_beams=beams.reorder,
)
