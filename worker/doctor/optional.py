"""Trials of the kernels that only a setting turns on: FP8, and each `--gpu-trial`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo.worker.doctor import layers
from octavo.worker.doctor.comparison import Draw, Trial
from octavo.worker.doctor.layers import GROUPED, Case
from octavo.worker.kernels import cards, twins
from octavo.worker.kernels.interface import CUDNN_LENGTHS, FEW_TOKENS, FP8, Kernels, Norm, Weights
from octavo.worker.kernels.trials import obstacle
from octavo.worker.kernels.twins import fp8, matvec

_TWINS = replace(twins.KERNELS, multiply_few=matvec.multiply_few)
# A value near a tie may round either way, and FP8's steps are an eighth of a value.
_FP8_ROUNDING = 0.03
_INPUTS, _OUTPUTS = 272, 48


def _weights(draw: Draw, in_fp8: bool) -> Weights:
    values, bias = draw.floats(_OUTPUTS, _INPUTS, scale=0.1), draw.floats(_OUTPUTS)
    if not in_fp8:
        return Weights(values, None, bias)
    codes, scales = fp8.round_rows(values.float())
    return Weights(codes, scales.flatten(), bias)


def _multiply_scaled(kernels: Kernels, draw: Draw) -> list[Tensor]:
    weights = _weights(draw, in_fp8=True)
    return [kernels.multiply_scaled(draw.floats(tokens, _INPUTS), weights) for tokens in (1, 19)]


def _multiply_few(in_fp8: bool, kernels: Kernels, draw: Draw) -> list[Tensor]:
    assert kernels.multiply_few
    weights, norm, products = _weights(draw, in_fp8), Norm(draw.floats(_INPUTS), None, 1e-5), []
    for tokens in (1, FEW_TOKENS - 1):
        x, into = draw.floats(tokens, _INPUTS), draw.floats(tokens, _OUTPUTS)
        kernels.multiply_few(x, weights, None, None, False, into)
        products += [into, kernels.multiply_few(x, weights, norm, "silu", True, None)]
    return products


def _store_in_fp8(kernels: Kernels, draw: Draw) -> list[Tensor]:
    qkv = draw.floats(5, (GROUPED.heads + 2 * GROUPED.kv_heads) * GROUPED.head_dim)
    cache = draw.floats(9, 2, GROUPED.kv_heads, GROUPED.head_dim).to(FP8)
    kernels.rotate_and_store(qkv, GROUPED, None, None, cache, draw.shuffled(9)[:5].long())
    return [cache.float()]


def _chain(kernels: Kernels, draw: Draw) -> list[Tensor]:
    """Each reads what the one before it wrote, so one that did not wait would be wrong."""
    x, norm = draw.floats(2048, 1100), Norm(draw.floats(1100), None, 1e-5)
    return [kernels.normalize(kernels.activate(kernels.normalize(x, norm), "relu", False), norm)]


def trials(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, list[Trial]]]:
    """By the option that turns them on. On a CPU, those that Triton's interpreter can run."""
    from octavo.worker.kernels import fused
    from octavo.worker.kernels.fused import cudnn

    def trial(name: str, case: Case, kernels: Kernels, rounding: float = 0.0) -> Trial:
        return Trial(name, partial(case, kernels), partial(case, _TWINS), rounding)

    attend, usual = partial(layers.attend, GROUPED), fused.KERNELS
    has_fp8 = device.type == "cpu" or cards.capability(device) >= cards.ADA
    store = trial("the KV write", _store_in_fp8, usual, _FP8_ROUNDING)
    yield "--kv-cache-dtype fp8", [store, trial("attention", partial(attend, in_fp8=True), usual)]
    if has_fp8 and dtype != torch.float32:
        yield "--quantize fp8", [trial("matmul", _multiply_scaled, usual, _FP8_ROUNDING)]
    few = partial(trial, kernels=fused.kernels(["matvec"]))
    in_fp8 = [few("linear layer, fp8", partial(_multiply_few, True))] if has_fp8 else []
    yield "--gpu-trial matvec", [few("linear layer", partial(_multiply_few, False)), *in_fp8]
    yield "--gpu-trial splits", [trial("attention", attend, fused.kernels(["splits"]))]
    padded = fused.kernels(["step-graphs"]).plan_padded_attention
    assert padded
    yield "--gpu-trial step-graphs", [trial("attention", attend, replace(usual, plan_attention=padded))]
    if not obstacle("cudnn", device, dtype, GROUPED):
        kernels = replace(usual, plan_attention=partial(cudnn.CudnnPrefill, usual.plan_attention, GROUPED))
        shapes = [(1, 5), (CUDNN_LENGTHS[0] - 5, CUDNN_LENGTHS[0] - 2), (CUDNN_LENGTHS[0],) * 2]
        yield "--gpu-trial cudnn", [trial("long prefill", partial(attend, shapes=shapes), kernels)]
    if not obstacle("overlap", device, dtype, GROUPED):
        cases: dict[str, Case] = {"a chain of launches": _chain, "attention": attend}
        cases |= {"the KV write": _store_in_fp8, "linear layer": partial(_multiply_few, False)}
        kernels = fused.kernels(["overlap", "matvec"])
        yield "--gpu-trial overlap", [trial(name, case, kernels, _FP8_ROUNDING) for name, case in cases.items()]
