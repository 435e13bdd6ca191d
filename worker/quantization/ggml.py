"""Reads ggml's blocks, in which GGUF files hold quantised weights, as `Codes`. Nothing is rounded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.worker.kernels.reference.packed import split_bytes
from octavo.worker.quantization.codes import Codes, piece_rows


@dataclass(frozen=True)
class BlockType:
    """How one of ggml's types stores a block of a row's inputs."""

    inputs: int
    group: int
    bits: int
    zero: int | None
    # The bytes of each field, in order. `multiples` are the groups' scales and mins, as multiples of the block's.
    fields: dict[str, int]
    # A run of this many bytes holds as many inputs in its lowest bits, the next as many in the bits above, and so on.
    code_run: int = 16
    high_run: int = 1
    levels: bool = False

    @property
    def size_bytes(self) -> int:
        return sum(self.fields.values())

    def split(self, blocks: Tensor) -> dict[str, Tensor]:
        """A view of each field of [rows, blocks, bytes]."""
        return dict(zip(self.fields, blocks.split(list(self.fields.values()), dim=2), strict=True))


# By the names in `gguf.GGMLQuantizationType`.
BLOCK_TYPES = {
    "Q8_0": BlockType(32, 32, 8, 128, {"scale": 2, "codes": 32}),
    "Q4_0": BlockType(32, 32, 4, 8, {"scale": 2, "codes": 16}),
    "Q4_1": BlockType(32, 32, 4, 0, {"scale": 2, "min": 2, "codes": 16}),
    "Q5_0": BlockType(32, 32, 5, 16, {"scale": 2, "high": 4, "codes": 16}),
    "Q5_1": BlockType(32, 32, 5, 0, {"scale": 2, "min": 2, "high": 4, "codes": 16}),
    "Q4_K": BlockType(256, 32, 4, 0, {"scale": 2, "min": 2, "multiples": 12, "codes": 128}, 32),
    "Q5_K": BlockType(256, 32, 5, 0, {"scale": 2, "min": 2, "multiples": 12, "high": 32, "codes": 128}, 32, 32),
    "Q6_K": BlockType(256, 16, 6, 32, {"codes": 128, "high": 64, "multiples": 16, "scale": 2}, 64, 32),
    "IQ4_NL": BlockType(32, 32, 4, None, {"scale": 2, "codes": 16}, levels=True),
    "IQ4_XS": BlockType(256, 32, 4, None, {"scale": 2, "multiples": 6, "codes": 128}, levels=True),
    "MXFP4": BlockType(32, 32, 4, None, {"scale": 1, "codes": 16}),
}


def decode(blocks: Tensor, type_name: str, columns: range, device: torch.device) -> Codes:
    """Those columns of some rows of a matrix, from [rows, bytes] in uint8. Only the blocks that hold them are read."""
    kind = BLOCK_TYPES[type_name]
    first, end = columns.start // kind.inputs, -(-columns.stop // kind.inputs)
    own = blocks[:, first * kind.size_bytes : end * kind.size_bytes].to(device).unflatten(1, (-1, kind.size_bytes))
    fields = kind.split(own)
    start, stop = columns.start - first * kind.inputs, columns.stop - first * kind.inputs
    values, groups = own.new_empty(len(own), len(columns)), torch.arange(start, stop) // kind.group
    for row in range(0, len(values), count := piece_rows(values)):
        values[row : row + count] = _values(kind, fields, slice(row, row + count))[:, start:stop]
    scales, mins = _numbers(fields["scale"]), _numbers(fields["min"]) if "min" in fields else None
    if "multiples" not in fields:  # Q4_1 and Q5_1 add their mins
        mins = None if mins is None else -mins
        return Codes(values, scales, kind.zero, groups, kind.bits, mins=mins, levels=kind.levels)
    group_scales, group_mins = _multiples(kind, fields["multiples"])
    return Codes(values, group_scales, kind.zero, groups, kind.bits, None, group_mins, scales, mins, kind.levels)


def _values(kind: BlockType, fields: dict[str, Tensor], rows: slice) -> Tensor:
    if kind.bits == 8:  # they are signed
        return (fields["codes"][rows] ^ 128).flatten(1)
    values = _split_runs(fields["codes"][rows], 4, kind.code_run)
    if "high" in fields:
        values |= _split_runs(fields["high"][rows], kind.bits - 4, kind.high_run) * 16
    return values


def _split_runs(data: Tensor, bits: int, run: int) -> Tensor:
    """[rows, inputs] from [rows, blocks, bytes], whose order `BlockType.code_run` describes."""
    if run == 1:
        return split_bytes(data, bits).flatten(1)
    words = _copy(data).view(torch.int64).unflatten(2, (-1, run // 8))  # eight bytes are shifted at once
    mask = 0x0101010101010101 * ((1 << bits) - 1)
    return torch.stack([words >> shift & mask for shift in range(0, 8, bits)], dim=3).view(torch.uint8).flatten(1)


def _numbers(field: Tensor) -> Tensor:
    """[rows, blocks] from a field that is a float16, or MXFP4's exponent of one byte."""
    return _copy(field).view(torch.float16 if field.shape[2] == 2 else torch.uint8).flatten(1)


def _multiples(kind: BlockType, field: Tensor) -> tuple[Tensor, Tensor | None]:
    """The groups' scales and mins, as [rows, groups] in int8. Only those of Q6_K are stored in whole bytes."""
    if kind.bits == 6:
        return _copy(field).view(torch.int8).flatten(1), None
    if kind.levels:  # the top 2 bits of all eight, and then their low 4
        six_bits = split_bytes(field[..., :2], 2) << 4 | split_bytes(field[..., 2:], 4)
        return six_bits.view(torch.int8).flatten(1) - 32, None
    # Four scales and four mins take 6 bits of a byte each. The spare bits are the top 2 of the other four of each.
    scales, mins, rest = field.split(4, dim=2)
    scales = torch.cat([scales & 63, scales >> 6 << 4 | rest & 15], dim=2)
    mins = torch.cat([mins & 63, mins >> 6 << 4 | rest >> 4], dim=2)
    return scales.view(torch.int8).flatten(1), mins.view(torch.int8).flatten(1)


def _copy(field: Tensor) -> Tensor:
    """A copy that is aligned for any type, and does not keep the file mapped."""
    return field.clone(memory_format=torch.contiguous_format)
