"""Chooses a device's kernels, checks the optional ones against their references, and logs the choice."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import torch

from octavo.protocol.config.settings import Settings, Trial
from octavo.protocol.errors import StartupError
from octavo.worker.kernels import cards, reference
from octavo.worker.kernels.accuracy import CheckError, RandomInputs, describe_error, worst_row_error
from octavo.worker.kernels.cpu.library import Library, open_library, runnable_builds
from octavo.worker.kernels.interface import (
    CUDNN_LENGTHS,
    FP8,
    AttentionParams,
    Kernels,
    PlanAttention,
    UpProjection,
)
from octavo.worker.kernels.kv_format import KVFormat
from octavo.worker.kernels.tuned import UNTUNED, TunedTiles

log = logging.getLogger(__name__)

_MOST_ERROR = 0.03
# (queries, keys) of a decoding row, a fresh prompt, a later chunk, and a chunk long enough for the kernel's main loop.
CHECKED_ROWS = ((1, 700), (19, 19), (7, 45), (200, 1500))
# The C++ kernels keep integers of the size that is asked for. With their scales they are quicker than floats of that
# size, and cannot overflow.
_CPU_KV_DTYPES = {
    "float32": torch.float32,
    **dict.fromkeys(("int16", "float16", "bfloat16"), torch.int16),
    **dict.fromkeys(("int8", "fp8", "q8_0"), torch.int8),
}


def choose_library(device: torch.device, wanted: str, int8_dots: bool = False) -> Library | None:
    """Opens the C++ kernels for this CPU, or returns None if they are not to be used."""
    if device.type != "cpu" and wanted != "auto":
        raise StartupError("--cpu-kernels would have no effect on a GPU. Pass --device cpu with it")
    if device.type != "cpu" or wanted == "torch":
        return None
    if wanted == "auto" and not runnable_builds():
        log.warning("Octavo was installed without a C++ compiler, so the CPU runs torch kernels, which are slower")
        return None
    # Without VNNI, AVX-512's floats are slower than AVX2's integer dot products.
    libraries = list(map(open_library, runnable_builds() if wanted == "auto" else [wanted]))
    library = next((one for one in libraries if one.has_int8_dots or not int8_dots), libraries[0])
    if int8_dots and not library.has_int8_dots:
        log.info("the %s kernels have no integer dot products here, so they multiply in float32", library.name)
    return library


def choose_kv_format(settings: Settings, library: Library | None, dtype: torch.dtype, is_quantised: bool) -> KVFormat:
    """How the KV cache is kept. `dtype` is the model's, and `is_quantised` says whether its checkpoint is."""
    wanted, name = settings.kv_cache_dtype, str(dtype).removeprefix("torch.")
    if library and wanted == "auto":
        is_rounded = settings.dtype != "float32" and (is_quantised or settings.quantize or dtype != torch.float32)
        return KVFormat(torch.int16 if is_rounded else torch.float32, by_head=True)
    if library:
        return KVFormat(_CPU_KV_DTYPES[wanted], by_head=True)
    if wanted not in ("auto", name, "fp8"):
        raise StartupError(
            f"--kv-cache-dtype {wanted} needs the CPU's own kernels. "
            f"Here the cache can be {name}, like the model, or fp8"
        )
    return KVFormat(FP8 if wanted == "fp8" else dtype)


def multiplies_in_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `--quantize fp8` can quantise activations too (W8A8), and not only the weights."""
    if cards.capability(device) < cards.ADA or dtype == torch.float32:
        log.info("fp8 is for the weights only: FP8 matmuls need an Ada or newer GPU, and a 16-bit --dtype")
        return False
    if cards.capability(device) == cards.ADA and torch.__version__ < "2.12":
        # It ignores the current stream (pytorch/pytorch#177651), so CUDA graphs would leave it out.
        log.warning("fp8 is for the weights only: on an Ada GPU, torch's FP8 matmul needs torch 2.12 or newer")
        return False
    from octavo.worker.kernels import triton

    rand = RandomInputs(device, dtype)
    x, weights = rand.floats(19, 256), rand.fp8_weights(48, 256, 1.0, None)
    if fault := _mismatch(*(partial(one.multiply_scaled, x, weights) for one in (triton.kernels(), reference.KERNELS))):
        log.warning("torch's FP8 matmul failed its check, so fp8 is for the weights only: %s", fault)
    return not fault


def checked_triton_kernels(
    device: torch.device,
    dtype: torch.dtype,
    layers: Sequence[AttentionParams],
    trials: Collection[Trial] = (),
    cache_dtype: torch.dtype | None = None,
    tiles: TunedTiles = UNTUNED,
) -> Kernels:
    """The Triton kernels, checked for each kind of layer, with the quickest prefill attention that passes."""
    from octavo.worker.kernels import triton
    from octavo.worker.kernels.triton import attention, cudnn, flash

    def check(plan: PlanAttention, params: AttentionParams, *more_rows: tuple[int, int]) -> str | None:
        shapes, rand = (*CHECKED_ROWS, *more_rows), RandomInputs(device, dtype)
        if params.latent:
            rows, keys, queries, cache, *up = rand.latent_attention(params, shapes, True, cache_dtype)
            wide = (queries.float(), cache.float(), params, UpProjection(up[0].float(), up[1].float()), None)
            return _mismatch(
                lambda: kernels.attend_latent(plan(rows, keys), queries, cache, params, UpProjection(*up), None),
                lambda: reference.KERNELS.attend_latent(reference.KERNELS.plan_attention(rows, keys), *wide),
            )
        rows, keys, queries, cache = rand.attention(params, shapes, beams=True, cache_dtype=cache_dtype)
        return _mismatch(
            lambda: plan(rows, keys)(queries, cache, params),
            lambda: reference.KERNELS.plan_attention(rows, keys)(queries.float(), cache.float(), params),
        )

    kernels = triton.kernels(overlap="overlap" in trials, own_matmuls="matmuls" in trials, tiles=tiles)
    paged = partial(attention.PagedAttention, overlap="overlap" in trials)
    for kind in {(one.heads, one.kv_heads, one.head_dim, one.window): one for one in reversed(layers)}.values():
        for with_images in {False, kind.bidirectional_images}:  # a step with images has a binary of its own
            if fault := check(paged, replace(kind, page_table=0, bidirectional_images=with_images)):
                raise CheckError(f"the Triton attention kernel failed its check: {fault}")
    # Short prompts fit inside a window.
    params = replace(layers[0], window=0, page_table=0, bidirectional_images=False)
    plan: PlanAttention = paged
    prefill = "Triton"
    for name, varlen in flash.implementations(params, dtype).items():
        candidate = partial(flash.FlashPrefill, varlen, paged=paged)
        if not (fault := check(candidate, params)):
            plan, prefill = candidate, name
            break
        log.warning("%s failed its check, and is not used: %s", name, fault)
    if "cudnn" in trials:
        plan, prefill = partial(cudnn.CudnnPrefill, plan, params), f"cuDNN and {prefill}"
        length = CUDNN_LENGTHS[0]
        if fault := check(plan, params, (length - 5, length - 2), (length, length)):
            raise CheckError(f"--gpu-trial cudnn failed its check: {fault}")
        cudnn.build_kernels(device, dtype, params)
    log.info("attention: Triton for decode, %s for prefill", prefill)
    return replace(kernels, plan_attention=plan)


def _mismatch(fast: Callable[[], torch.Tensor], run_reference: Callable[[], torch.Tensor]) -> str | None:
    """Describes how the fast kernel fails, or returns None if it agrees with its reference."""
    expected = run_reference()
    try:
        error = worst_row_error(fast(), expected)
    except Exception as failure:  # a compiler or a driver may raise anything
        return f"{type(failure).__name__}: {failure}"
    return None if error < _MOST_ERROR else f"it {describe_error(error)}"
