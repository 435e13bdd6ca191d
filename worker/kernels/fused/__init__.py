"""Triton kernels for Ampere and newer cards.

None of them reads a device value on the host, so all can be captured in CUDA graphs. Every argument that changes
from step to step is marked `do_not_specialize`, and no pointer is a slice that starts at a varying offset, so that
warm-up compiles every variant there will ever be.
"""

from collections.abc import Collection
from functools import partial

from octavo.protocol.settings import Trial
from octavo.worker.kernels.fused import (
    adapters,
    attention,
    beams,
    experts,
    fp8,
    matvec,
    packed,
    pointwise,
    sampling,
    slots,
)
from octavo.worker.kernels.interface import Kernels


def paged_attention(trials: Collection[Trial]) -> partial[attention.PlannedAttention]:
    kind = attention.ListedAttention if "splits" in trials else attention.PlannedAttention
    return partial(kind, overlap="overlap" in trials)


def kernels(trials: Collection[Trial] = ()) -> Kernels:
    """Triton's alone. `choice` checks them, and adds the libraries' attention."""
    overlap = "overlap" in trials
    return Kernels(
        advance=slots.advance,
        record=slots.record,
        normalize=partial(pointwise.normalize, overlap=overlap),
        activate=partial(pointwise.activate, overlap=overlap),
        rotate_and_store=partial(pointwise.rotate_and_store, overlap=overlap),
        plan_attention=paged_attention(trials),
        multiply_packed=packed.multiply,
        multiply_scaled=partial(fp8.multiply_scaled, overlap=overlap),
        plan_adapters=adapters.PlannedAdapters,
        mix_experts=experts.mix,
        select=sampling.select,
        prepare_beams=beams.prepare,
        pick_beams=beams.pick,
        reorder_beams=beams.reorder,
        multiply_few=partial(matvec.multiply_few, overlap=overlap) if "matvec" in trials else None,
        plan_padded_attention=paged_attention(["splits", *trials]) if "step-graphs" in trials else None,
    )


KERNELS = kernels()
