"""Picks a device's kernels, checks the optional ones against their twins, and says what it picked."""

import dataclasses
import functools
import importlib.util
import logging
from collections.abc import Callable

import numpy as np
import torch

from octavo.protocol.errors import StartupError
from octavo.worker.kernels import twins
from octavo.worker.kernels.interface import Attend, AttentionRule, Kernels, Keys, Rows
from octavo.worker.kernels.native.library import Library, open_library, runnable_builds

log = logging.getLogger(__name__)

_OLDEST_FUSED_CAPABILITY = (8, 0)
_MOST_RELATIVE_ERROR = 0.02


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


def choose_kernels(device: torch.device, dtype: torch.dtype, rule: AttentionRule) -> Kernels:
    if device.type == "cpu":
        return twins.KERNELS
    if torch.cuda.get_device_capability(device) < _OLDEST_FUSED_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        log.warning("%s is older than Ampere, so it runs plain torch kernels without CUDA graphs", name)
        return twins.KERNELS
    return checked_fused_kernels(device, dtype, rule)


def checked_fused_kernels(device: torch.device, dtype: torch.dtype, rule: AttentionRule) -> Kernels:
    if importlib.util.find_spec("triton") is None:
        raise StartupError("the GPU kernels need Triton, which comes with CUDA builds of torch: pip install triton")
    from octavo.worker.kernels import fused
    from octavo.worker.kernels.fused import flash

    if fault := _fault(fused.KERNELS.plan_attention, device, dtype, rule):
        raise StartupError(
            f"the Triton attention kernel does not work here (Triton needs a C compiler and Python.h): {fault}"
        )
    candidates: dict[str, flash.Varlen] = {}
    rule = dataclasses.replace(rule, window=0)  # other layers may have none, and short prompts fit inside it
    if flash.takes(rule, dtype, most_keys=0):
        if importlib.util.find_spec("flash_attn"):
            candidates["the flash-attn package"] = flash.from_package
        candidates["torch's FlashAttention"] = flash.from_torch
    for name, varlen in candidates.items():
        plan = functools.partial(flash.FlashPrefill, varlen)
        if fault := _fault(plan, device, dtype, rule):
            log.warning("%s failed its check, and is not used: %s", name, fault)
        else:
            log.info("attention: Triton for decode, %s for prefill", name)
            return dataclasses.replace(fused.KERNELS, plan_attention=plan)
    log.info("attention: Triton for decode and for prefill")
    return fused.KERNELS


def _fault(
    plan: Callable[[Rows, Keys], Attend], device: torch.device, dtype: torch.dtype, rule: AttentionRule
) -> str | None:
    """Runs a decoding row, a fresh prompt and a later chunk over shuffled pages, beside the twin."""
    counts, lengths = np.array([1, 19, 7], np.int32), np.array([150, 19, 45], np.int32)
    random = torch.Generator().manual_seed(0)
    starts = torch.tensor([0, *counts.cumsum()], dtype=torch.int32, device=device)
    rows = Rows(torch.arange(3, dtype=torch.int32, device=device), starts, 1, counts, lengths)
    pages = torch.randperm(48, generator=random, dtype=torch.int32).view(3, 16)
    keys = Keys(torch.from_numpy(lengths).to(device), pages.to(device), 16)
    cache = torch.randn(48 * 16, 2, rule.kv_heads, rule.head_dim, generator=random).to(device, dtype)
    qkv = torch.randn(int(counts.sum()), rule.heads + 2 * rule.kv_heads, rule.head_dim, generator=random)
    queries = qkv.to(device, dtype)[:, : rule.heads]
    expected = twins.KERNELS.plan_attention(rows, keys)(queries.float(), cache.float(), rule)
    try:
        error = float((plan(rows, keys)(queries, cache, rule).float() - expected).norm() / expected.norm())
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}"
    return None if error < _MOST_RELATIVE_ERROR else f"it differs from its torch twin by {error:.1%}"
