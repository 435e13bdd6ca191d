"""Quantised layers for `--random-weights`, and for checking and timing kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo.worker.kernels.interface import FP4_GROUPS, FP8, Packed
from octavo.worker.quantization.codes import Codes, pack
from octavo.worker.quantization.formats import StoredFormat
from octavo.worker.quantization.ggml import BLOCK_TYPES, BlockType, decode

_STEP = 0.01
# As an e8m0 and as an e4m3 number.
_NEARLY_STEP, _ONE = 120, 0x38

# Takes a shape, and gives uniformly random uint8.
RandomBytes = Callable[..., Tensor]


def random_codes(weights: Tensor, kind: StoredFormat, group: int, inputs: int, columns: range) -> Codes:
    """Codes that are about as large as `weights`, which are those columns of a layer that has that many inputs."""
    block = _block_type(kind)
    group = block.group if block else FP4_GROUPS.get(kind, group)
    steps, groups = weights.float() / _STEP, torch.arange(columns.start, columns.stop) // group
    scales = steps.new_full((len(weights), -(-inputs // group)), _STEP, dtype=torch.float16)
    if block:
        return _in_blocks(steps, block, inputs, groups)
    if kind == "fp8":
        return Codes(steps.to(FP8).view(torch.uint8), scales, None, groups, 8)
    if kind in FP4_GROUPS:
        values = (steps.abs() * 2).round().clamp(max=7).to(torch.uint8) + 8 * (steps < 0).to(torch.uint8)
        row_scales = steps.new_full((len(weights),), _STEP) if kind == "nvfp4" else None
        scales = torch.full_like(scales, _ONE if kind == "nvfp4" else _NEARLY_STEP, dtype=torch.uint8)
        return Codes(values, scales, None, groups, 4, row_scales)
    bits = 4 if kind == "int4" else 8
    zeros = torch.full_like(scales, 1 << (bits - 1), dtype=torch.uint8)
    return Codes(_integers(steps, bits), scales, zeros, groups, bits)


def random_packed(kind: StoredFormat, outputs: int, inputs: int, group: int, random_bytes: RandomBytes) -> Packed:
    """A matrix in which every code, scale and zero point is random, so that a kernel cannot misplace one unseen."""
    if block := _block_type(kind):
        first = group % block.group  # a smaller group is made by a rank's share that cuts one
        blocks = random_blocks(block, outputs, first + inputs, random_bytes)
        return pack([decode(blocks, kind.upper(), range(first, first + inputs), blocks.device)])[0]
    bits, shape = 8 if kind in ("int8", "fp8") else 4, (inputs // group, outputs)
    values = random_bytes(outputs, inputs * bits // 8)
    if kind in FP4_GROUPS:
        row_scales = _near(1 / 4096, random_bytes(outputs)) if kind == "nvfp4" else None
        return Packed(values.view(torch.int32), 118 + random_bytes(*shape) % 4, None, bits, group, row_scales)
    zeros = None if kind == "fp8" else random_bytes(*shape) >> 8 - bits
    if kind == "fp8":  # two codes are NaN
        values = values.masked_fill(values % 128 == 127, 1)
    return Packed(values.view(torch.int32), _near(1 / (16 << bits), random_bytes(*shape)).half(), zeros, bits, group)


def random_blocks(block: BlockType, rows: int, inputs: int, random_bytes: RandomBytes) -> Tensor:
    """[rows, bytes] in one of ggml's types. Every bit is random, but the blocks' scales keep the weights small."""
    blocks = random_bytes(rows, -(-inputs // block.inputs), block.size_bytes)
    size = 1 / (16 << (8 if block.levels else block.bits)) / (32 if "multiples" in block.fields else 1)
    for name, field in block.split(blocks).items():
        if name == "scale" and field.shape[2] == 1:  # a power of two
            field.copy_(118 + field % 4)
        elif name in ("scale", "min"):
            signs = 1 - 2.0 * (field[..., 1:] % 2)
            field.copy_((signs * _near(size * (8 if name == "min" else 1), field[..., :1])).half().view(torch.uint8))
    return blocks.flatten(1)


def _block_type(kind: StoredFormat) -> BlockType | None:
    """ggml's type of that name. Its MXFP4 is read into the same form as any other's, and so is left out."""
    return None if kind in FP4_GROUPS else BLOCK_TYPES.get(kind.upper())


def _near(size: float, random: Tensor) -> Tensor:
    return size * (1 + random / 128)


def _integers(steps: Tensor, bits: int) -> Tensor:
    return (steps.round() + (1 << (bits - 1))).clamp(0, (1 << bits) - 1).to(torch.uint8)


def _in_blocks(steps: Tensor, block: BlockType, inputs: int, groups: Tensor) -> Codes:
    shape, values = (len(steps), -(-inputs // block.inputs)), _integers(steps, block.bits)
    scales = steps.new_full(shape, _STEP / (16 if block.levels else 1), dtype=torch.float16)
    mins = scales * (1 << (block.bits - 1)) if "min" in block.fields else None
    if "multiples" not in block.fields:
        return Codes(values, scales, block.zero, groups, block.bits, mins=mins, levels=block.levels)
    ones = steps.new_ones((shape[0], shape[1] * block.inputs // block.group), dtype=torch.int8)
    multiples = None if mins is None else ones
    return Codes(values, ones, block.zero, groups, block.bits, None, multiples, scales, mins, block.levels)
