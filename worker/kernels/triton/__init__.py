"""Triton kernels for Ampere and newer cards.

None of them reads a device value on the host, so all can be captured in CUDA graphs. Every argument that changes
from step to step is marked `do_not_specialize`, and no pointer is a slice that starts at a varying offset, so that
warm-up compiles every variant there will ever be.
"""

from functools import partial

from octavo.worker.kernels.interface import Kernels
from octavo.worker.kernels.reference.pointwise import embed
from octavo.worker.kernels.reference.recurrent import keep_draft_inputs
from octavo.worker.kernels.triton import (
    adapters,
    attention,
    beams,
    experts,
    fp8,
    indexer,
    latent,
    latent_store,
    linear,
    nibbles,
    packed,
    pointwise,
    routing,
    sampling,
    slots,
    sparse,
)
from octavo.worker.kernels.triton.recurrent import convolution, scan, states
from octavo.worker.kernels.tuned import UNTUNED, TunedTiles


def kernels(overlap: bool = False, own_matmuls: bool = False, tiles: TunedTiles = UNTUNED) -> Kernels:
    """The Triton back end. `choice.py` checks it, and adds FlashAttention or cuDNN for prefill."""
    return Kernels(
        advance=slots.advance,
        record=slots.record,
        embed=embed,
        embed_packed=packed.embed,
        normalize=partial(pointwise.normalize, overlap=overlap),
        add_normalized=partial(pointwise.add_normalized, overlap=overlap),
        rescale=partial(pointwise.rescale, overlap=overlap),
        activate=partial(pointwise.activate, overlap=overlap),
        gate=partial(pointwise.gate, overlap=overlap),
        rotate_and_store=partial(pointwise.rotate_and_store, overlap=overlap),
        plan_attention=partial(attention.PagedAttention, overlap=overlap),
        plan_states=states.plan,
        keep_draft_inputs=keep_draft_inputs,
        convolve=partial(convolution.convolve, overlap=overlap),
        scan=partial(scan.scan, overlap=overlap),
        store_latents=latent_store.store,
        attend_latent=latent.attend,
        pool_keys=latent_store.pool_keys,
        select_keys=indexer.select_keys,
        attend_selected=sparse.attend_selected,
        multiply_packed=partial(packed.multiply, tiles=tiles),
        multiply_scaled=partial(fp8.multiply_scaled, overlap=overlap),
        unpack_nibbles=nibbles.unpack,
        plan_adapters=partial(adapters.PlannedLora, overlap=overlap, tiles=tiles),
        route=routing.route,
        mix_experts=partial(experts.mix, tiles=tiles),
        select=sampling.select,
        prepare_beams=beams.prepare,
        pick_beams=beams.pick,
        reorder_beams=beams.reorder,
        multiply_few=partial(linear.multiply_few, overlap=overlap, tiles=tiles) if own_matmuls else None,
        plan_padded_attention=partial(attention.PagedAttention, overlap=overlap),
    )
