"""Picks a device's kernels, checks the optional ones against their twins, and says what it picked."""

import dataclasses
import functools
import importlib.util
import logging
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from octavo.protocol.errors import StartupError
from octavo.protocol.settings import Trial
from octavo.worker.kernels import cards, twins
from octavo.worker.kernels.interface import (
    CUDNN_LENGTHS,
    FP8,
    AttentionRule,
    Kernels,
    Keys,
    PlanAttention,
    Rows,
    Weights,
)
from octavo.worker.kernels.native.library import Library, open_library, runnable_builds

log = logging.getLogger(__name__)

_MOST_RELATIVE_ERROR = 0.02
# (queries, keys) of a decoding row, a fresh prompt and a later chunk.
_SHORT_ROWS = ((1, 150), (19, 19), (7, 45))


def choose_library(device: torch.device, wanted: str) -> Library | None:
    """The CPU's own kernels, if they are to be used."""
    if device.type != "cpu" and wanted != "auto":
        raise StartupError("--cpu-kernels would have no effect on a GPU. Pass --device cpu with it")
    if device.type != "cpu" or wanted == "torch":
        return None
    if wanted == "auto" and not runnable_builds():
        log.warning("Octavo was installed without a C++ compiler, so the CPU runs torch kernels, which are slower")
        return None
    return open_library(runnable_builds()[0] if wanted == "auto" else wanted)


def choose_cache_dtype(wanted: str, library: Library | None) -> torch.dtype | None:
    """None for the type of the activations."""
    if wanted == "fp8" and library:
        raise StartupError("--kv-cache-dtype fp8 does not work with the CPU's own kernels. Add --cpu-kernels torch")
    return FP8 if wanted == "fp8" else None


def watch_compilations(device: torch.device) -> Callable[[], None]:
    """Call it before any kernel runs, and call what it returns after warm-up."""
    if cards.capability(device) < cards.AMPERE:
        return lambda: None
    _require_triton()
    from octavo.worker.kernels.fused.compiling import Compilations

    return Compilations().finish


def multiplies_in_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `--quantize fp8` is to round each matmul's inputs too, and not only keep the weights small."""
    if cards.capability(device) < cards.ADA or dtype == torch.float32:
        log.info("fp8 is for the weights only: FP8 matmuls need an Ada or newer GPU, and a 16-bit --dtype")
        return False
    from octavo.worker.kernels import fused

    x, matrix = torch.randn(2, 48, 256, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    codes, scales = twins.fp8.round_rows(matrix)
    x, weights = x[:19], Weights(codes, scales.flatten(), None)
    if fault := _mismatch(
        lambda: fused.kernels().multiply_scaled(x, weights), twins.KERNELS.multiply_scaled(x, weights)
    ):
        log.warning("torch's FP8 matmul failed its check, so fp8 is for the weights only: %s", fault)
    return not fault


def choose_kernels(
    device: torch.device,
    dtype: torch.dtype,
    rule: AttentionRule,
    trials: Collection[Trial] = (),
    cache_dtype: torch.dtype | None = None,
) -> Kernels:
    if device.type == "cpu":
        return twins.KERNELS
    if cards.capability(device) < cards.AMPERE:
        name = torch.cuda.get_device_name(device)
        log.warning("%s is older than Ampere, so it runs plain torch kernels without CUDA graphs", name)
        return twins.KERNELS
    return checked_fused_kernels(device, dtype, rule, trials, cache_dtype)


def checked_fused_kernels(
    device: torch.device,
    dtype: torch.dtype,
    rule: AttentionRule,
    trials: Collection[Trial] = (),
    cache_dtype: torch.dtype | None = None,
) -> Kernels:
    _require_triton()
    from octavo.worker.kernels import fused
    from octavo.worker.kernels.fused import attention, cudnn, flash

    check = functools.partial(_fault, device=device, dtype=dtype, cache_dtype=cache_dtype)
    kernels = fused.kernels(overlap="overlap" in trials, own_matmuls="matmuls" in trials)
    paged = functools.partial(attention.PagedAttention, overlap="overlap" in trials)
    if fault := check(paged, rule=rule):
        raise StartupError(
            f"the Triton attention kernel does not work here (Triton needs a C compiler and Python.h): {fault}"
        )
    candidates: dict[str, flash.Varlen] = {}
    rule = dataclasses.replace(rule, window=0)  # other layers may have none, and short prompts fit inside it
    if flash.takes(rule, dtype, most_keys=0):
        if importlib.util.find_spec("flash_attn"):
            candidates["the flash-attn package"] = flash.from_package
        candidates["torch's FlashAttention"] = flash.from_torch
    plan: PlanAttention = paged
    prefill = "Triton"
    for name, varlen in candidates.items():
        candidate = functools.partial(flash.FlashPrefill, varlen, paged=paged)
        if not (fault := check(candidate, rule=rule)):
            plan, prefill = candidate, name
            break
        log.warning("%s failed its check, and is not used: %s", name, fault)
    if "cudnn" in trials:
        plan, prefill = functools.partial(cudnn.CudnnPrefill, plan, rule), f"cuDNN and {prefill}"
        length = CUDNN_LENGTHS[0]
        if fault := check(plan, rule=rule, shapes=(*_SHORT_ROWS, (length - 5, length - 2), (length, length))):
            raise StartupError(f"--gpu-trial cudnn failed its check: {fault}")
        cudnn.build_kernels(device, dtype, rule)
    log.info("attention: Triton for decode, %s for prefill", prefill)
    return dataclasses.replace(kernels, plan_attention=plan)


def _require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise StartupError("the GPU kernels need Triton, which comes with CUDA builds of torch: pip install triton")


def _fault(
    plan: PlanAttention,
    device: torch.device,
    dtype: torch.dtype,
    rule: AttentionRule,
    cache_dtype: torch.dtype | None = None,
    shapes: Sequence[tuple[int, int]] = _SHORT_ROWS,
) -> str | None:
    """Runs rows of those shapes, the first of them decoding, over shuffled pages and beside the twin."""
    (counts, lengths), random = np.array(shapes, np.int32).T.copy(), torch.Generator().manual_seed(0)
    starts = torch.tensor([0, *counts.cumsum()], dtype=torch.int32, device=device)
    rows = Rows(torch.arange(len(shapes), dtype=torch.int32, device=device), starts, 1, counts, lengths)
    pages = torch.randperm(len(shapes) * (int(lengths.max()) // 16 + 1), generator=random, dtype=torch.int32)
    keys = Keys(torch.from_numpy(lengths).to(device), pages.view(len(shapes), -1).to(device), 16)
    cache = torch.randn(len(pages) * 16, 2, rule.kv_heads, rule.head_dim, generator=random)
    cache = cache.to(device, cache_dtype or dtype)
    qkv = torch.randn(int(counts.sum()), rule.heads + 2 * rule.kv_heads, rule.head_dim, generator=random)
    queries = qkv.to(device, dtype)[:, : rule.heads]
    expected = twins.KERNELS.plan_attention(rows, keys)(queries.float(), cache.float(), rule)
    return _mismatch(lambda: plan(rows, keys)(queries, cache, rule), expected)


def _mismatch(compute: Callable[[], torch.Tensor], expected: torch.Tensor) -> str | None:
    try:
        error = float((compute().float() - expected.float()).norm() / expected.float().norm())
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}"
    return None if error < _MOST_RELATIVE_ERROR else f"it differs from its torch twin by {error:.1%}"
