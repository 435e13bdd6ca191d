"""Triton kernels for Ampere and newer cards.

None of them reads a device value on the host, so all can be captured in CUDA graphs. Every argument that changes
from step to step is marked `do_not_specialize`, and no pointer is a slice that starts at a varying offset, so that
warm-up compiles every variant there will ever be.
"""

from octavo.worker.kernels.fused import adapters, attention, beams, experts, packed, pointwise, sampling, slots
from octavo.worker.kernels.interface import Kernels

KERNELS = Kernels(
    advance=slots.advance,
    record=slots.record,
    normalize=pointwise.normalize,
    activate=pointwise.activate,
    rotate_and_store=pointwise.rotate_and_store,
    plan_attention=attention.PlannedAttention,
    multiply_packed=packed.multiply,
    plan_adapters=adapters.PlannedAdapters,
    mix_experts=experts.mix,
    select=sampling.select,
    prepare_beams=beams.prepare,
    pick_beams=beams.pick,
    reorder_beams=beams.reorder,
)
