"""Trials of the kernels that only a setting turns on: those of FP8."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from octavo.worker.doctor import layers
from octavo.worker.doctor.comparison import Draw, Trial
from octavo.worker.doctor.layers import GROUPED, Case
from octavo.worker.kernels import cards, twins
from octavo.worker.kernels.interface import FP8, Kernels, Weights
from octavo.worker.kernels.twins import fp8

# A value near a tie may round either way, and FP8's steps are an eighth of a value.
FP8_ROUNDING = 0.03
_INPUTS, _OUTPUTS = 272, 48


def _multiply_scaled(kernels: Kernels, draw: Draw) -> list[Tensor]:
    codes, scales = fp8.round_rows(draw.floats(_OUTPUTS, _INPUTS, scale=0.1).float())
    weights = Weights(codes, scales.flatten(), draw.floats(_OUTPUTS))
    return [kernels.multiply_scaled(draw.floats(tokens, _INPUTS), weights) for tokens in (1, 19)]


def _store_in_fp8(kernels: Kernels, draw: Draw) -> list[Tensor]:
    qkv = draw.floats(5, (GROUPED.heads + 2 * GROUPED.kv_heads) * GROUPED.head_dim)
    cache = draw.floats(9, 2, GROUPED.kv_heads, GROUPED.head_dim).to(FP8)
    kernels.rotate_and_store(qkv, GROUPED, None, None, cache, draw.shuffled(9)[:5].long())
    return [cache.float()]


def trials(usual: Kernels, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, list[Trial]]]:
    """By the option that turns them on. On a CPU, those that Triton's interpreter can run."""

    def trial(name: str, case: Case, rounding: float = 0.0) -> Trial:
        return Trial(name, partial(case, usual), partial(case, twins.KERNELS), rounding)

    attention = trial("attention", partial(layers.attend, GROUPED, in_fp8=True))
    yield "--kv-cache-dtype fp8", [trial("the KV write", _store_in_fp8, FP8_ROUNDING), attention]
    if (device.type == "cpu" or cards.capability(device) >= cards.ADA) and dtype != torch.float32:
        yield "--quantize fp8", [trial("matmul", _multiply_scaled, FP8_ROUNDING)]
