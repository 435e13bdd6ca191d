"""Checks the kernels that only a setting turns on: FP8, `--quantize int4`, and each `--gpu-trial`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo.worker.doctor.layers import GROUPED, Case, against_reference, attend, random_packed
from octavo.worker.kernels import cards
from octavo.worker.kernels.accuracy import FP8_ROUNDING, Comparison, RandomInputs
from octavo.worker.kernels.interface import CUDNN_LENGTHS, FP8, NIBBLES, Kernels, MultiplyFew, Norm, Weights
from octavo.worker.kernels.reference import linear, nibbles
from octavo.worker.kernels.trials import obstacle
from octavo.worker.quantization.codes import pack
from octavo.worker.quantization.rounding import round_to_int4, round_to_int8

_INPUTS, _OUTPUTS, _LARGE = 1024, 48, 4096


def _multiply_scaled(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    weights = rand.fp8_weights(_OUTPUTS, 272, 0.1, rand.floats(_OUTPUTS))
    return [kernels.multiply_scaled(rand.floats(tokens, 272), weights) for tokens in (1, 19)]


def _multiply_rounded(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    """The three widths that `--quantize int4` gives. Unlike a checkpoint's, their scales are bfloat16."""
    weight, device = rand.floats(_OUTPUTS, 256, scale=0.1), rand.device
    matrices = (round_to_int4(weight, device), round_to_int4(weight, device, bits=5), round_to_int8(weight, device))
    return [kernels.multiply_packed(rand.floats(19, 256), pack([codes])[0], None) for codes in matrices]


def _store_in_fp8(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    qkv = rand.floats(5, (GROUPED.heads + 2 * GROUPED.kv_heads) * GROUPED.head_dim)
    cache = rand.floats(9, 2, GROUPED.kv_heads, GROUPED.head_dim).to(FP8)
    kernels.rotate_and_store(qkv, GROUPED, None, None, cache, rand.shuffled(9)[None, :5].long())
    return [cache.float()]


def _chain(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    """Runs kernels that each read the last one's output, so that an overlapped launch that did not wait is wrong."""
    x, norm = rand.floats(2048, 1100), Norm(rand.floats(1100), None, 1e-5)
    return [kernels.normalize(kernels.activate(kernels.normalize(x, norm), "relu", False), norm)]


def _weights(rand: RandomInputs, stored_as: torch.dtype, group: int, dtype: torch.dtype) -> Weights:
    bias = rand.floats(_OUTPUTS)
    if stored_as == NIBBLES:
        return nibbles.repack(random_packed(rand, "int4", _OUTPUTS, _INPUTS, group), bias, dtype)
    if stored_as == FP8:
        return rand.fp8_weights(_OUTPUTS, _INPUTS, 0.05, bias)
    return Weights(rand.floats(_OUTPUTS, _INPUTS, scale=0.05), None, bias)


def _layers(
    multiply: MultiplyFew, stored_as: torch.dtype, group: int, dtype: torch.dtype, tokens: int, rand: RandomInputs
) -> list[Tensor]:
    weights, norm = _weights(rand, stored_as, group, dtype), Norm(rand.floats(_INPUTS), None, 1e-5)
    x, into = rand.floats(tokens, _INPUTS), rand.floats(tokens, _OUTPUTS)
    multiply(x, weights, None, None, False, into)
    gated = multiply(x, weights, norm, "silu", True, None)
    assert gated is not None
    return [into, gated]


def _matmul_comparisons(dtype: torch.dtype, overlap: bool) -> Iterator[Comparison]:
    """Our own GPU matmuls in each weight format, with the tiles that a large layer takes at several step sizes."""
    from octavo.worker.kernels.triton.linear import multiply_few
    from octavo.worker.kernels.triton.tiles import WEIGHT_FORMATS, choose_tile

    formats = [(dtype, 0), *[(FP8, 0), (NIBBLES, 128), (NIBBLES, 32)] * (dtype in WEIGHT_FORMATS)]
    for (stored_as, group), tokens in itertools.product(formats, (1, 15, 100)):
        if tile := choose_tile(tokens, _LARGE, _LARGE, stored_as):
            ours = partial(multiply_few, overlap=overlap, tile=tile.fitted(tokens, _OUTPUTS, _INPUTS, stored_as))
            both = (ours, linear.multiply_few)
            fast, expected = (partial(_layers, one, stored_as, group, dtype, tokens) for one in both)
            weights = WEIGHT_FORMATS.get(stored_as, "floats") + f" in groups of {group}" * bool(group)
            name = f"linear layer, {weights}, for a step of {tokens}"
            yield Comparison(name, fast, expected, 2 * FP8_ROUNDING * tile.rounds_inputs)


def comparisons(usual: Kernels, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, list[Comparison]]]:
    """Yields each option with the comparisons for its kernels. On a CPU, only those that the interpreter can run."""
    from octavo.worker.kernels import triton
    from octavo.worker.kernels.triton import cudnn

    write = against_reference("the KV write", _store_in_fp8, usual, FP8_ROUNDING)
    attention = against_reference("attention", partial(attend, GROUPED, in_fp8=True), usual)
    yield "--kv-cache-dtype fp8", [write, attention]
    yield "--quantize int4", [against_reference("matmul", _multiply_rounded, usual)]
    if (device.type == "cpu" or cards.capability(device) >= cards.ADA) and dtype != torch.float32:
        yield "--quantize fp8", [against_reference("matmul", _multiply_scaled, usual, FP8_ROUNDING)]
    if not obstacle("cudnn", device, dtype, GROUPED):
        kernels = replace(usual, plan_attention=partial(cudnn.CudnnPrefill, usual.plan_attention, GROUPED))
        shapes = [(1, 5), (CUDNN_LENGTHS[0] - 5, CUDNN_LENGTHS[0] - 2), (CUDNN_LENGTHS[0],) * 2]
        yield "--gpu-trial cudnn", [against_reference("long prefill", partial(attend, GROUPED, shapes=shapes), kernels)]
    if overlap := not obstacle("overlap", device, dtype, GROUPED):
        cases: dict[str, Case] = {"a chain of launches": _chain, "attention": partial(attend, GROUPED)}
        cases["the KV write"], kernels = _store_in_fp8, triton.kernels(overlap=True)
        overlapped = [against_reference(name, case, kernels, FP8_ROUNDING) for name, case in cases.items()]
        yield "--gpu-trial overlap", overlapped
    if overlap or device.type == "cpu":
        yield "--gpu-trial matmuls", list(_matmul_comparisons(dtype, overlap))
