"""Quantised weights at one byte each: the intermediate form between a checkpoint's layout and the kernels'."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Packed
from octavo.worker.kernels.reference.packed import float_codes, float_scales, join_bytes

_GROUP_SIZES = (128, 64, 32, 16)
_SUPER_GROUP = 256
_MOST_PADDING = 1.15
# A CPU converts this many weights at a time, so that they stay in its cache through every pass.
_CPU_PIECE_WEIGHTS = 1 << 20


@dataclass(frozen=True)
class Codes:
    """Some rows of a quantised layer, unpacked. A weight is (value - zero) * scale - min, with those of its group.

    `Packed` explains the fields further.
    """

    values: Tensor  # [outputs, inputs] in uint8
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | int | None  # [outputs, groups] in uint8, or one number for all
    groups: Tensor  # [inputs] on the host: the group of each
    bits: int
    row_scales: Tensor | None = None
    mins: Tensor | None = None  # [outputs, groups]
    # [outputs, super-groups]. Each serves an equal run of the groups.
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None
    levels: bool = False

    def is_compatible(self, other: "Codes") -> bool:
        """Whether the two can be rows of one matrix."""
        kinds = [
            [(part.dtype, part.shape[1:]) if isinstance(part, Tensor) else part for part in vars(one).values()]
            for one in (self, other)
        ]
        return kinds[0] == kinds[1] and torch.equal(self.groups, other.groups)

    def weights(self) -> Tensor:
        if self.zeros is None:
            weights = float_codes(self.values, self.bits, self.levels)
        else:
            weights = self.values.float() - (self.zeros if isinstance(self.zeros, int) else self.zeros[:, self.groups])
        weights *= float_scales(self.scales, self.row_scales, self.super_scales)[:, self.groups]
        if self.mins is not None:
            weights -= float_scales(self.mins, None, self.super_mins)[:, self.groups]
        return weights


def piece_rows(values: Tensor) -> int:
    """How many rows of [outputs, inputs] to convert at a time."""
    return max(_CPU_PIECE_WEIGHTS // values.shape[1] if values.is_cpu else len(values), 1)


def pack(parts: Sequence[Codes], padded_rows: int = 0) -> tuple[Packed, Tensor | None]:
    """Stacks and packs compatible parts. Also returns the permutation of the inputs, if the matrix needs one.

    The kernels want groups that are contiguous and of one size. Act-order scatters a group, and a rank's share can cut
    one. So inputs are sorted by group, and a group is divided, or padded with weights of zero, to suit.
    """
    first, device = parts[0], parts[0].values.device
    size, groups, order, real = _regroup(first.groups)
    if (first.mins is not None or first.levels) and not real.all():  # no code stands for zero
        raise StartupError(
            f"a rank's share of {len(first.groups)} inputs cuts a block of quantised weights, which can be cut only "
            f"at a multiple of {_GROUP_SIZES[-1]}. Use fewer ranks"
        )

    def stack(tensors: Sequence[Tensor]) -> Tensor:
        padding = tensors[0].new_zeros(max(padded_rows - sum(map(len, tensors)), 0), *tensors[0].shape[1:])
        return torch.cat([*tensors, padding])

    def table(tables: Sequence[Tensor | int | None], columns: Tensor) -> Tensor | None:
        found = [one[:, columns] for one in tables if isinstance(one, Tensor)]
        return stack(found).T.contiguous() if found else None

    def ordered(part: Codes) -> Tensor:
        if order is None:
            return part.values
        blank = part.zeros[:, groups.repeat_interleave(size)] if isinstance(part.zeros, Tensor) else part.zeros or 0
        return torch.where(real.to(device), part.values[:, order], blank)

    pieces = (piece for values in map(ordered, parts) for piece in values.split(piece_rows(values)))
    codes, *high_bits = map(stack, zip(*(_words(piece, first.bits) for piece in pieces), strict=True))
    zeros, supers = table([part.zeros for part in parts], groups), _super_groups(first, groups, size)
    row_scales = [part.row_scales for part in parts if part.row_scales is not None]
    packed = Packed(
        codes,
        stack([part.scales[:, groups] for part in parts]).T.contiguous(),
        first.zeros if zeros is None else zeros,
        first.bits,
        size,
        row_scales=stack(row_scales) if row_scales else None,
        high_bits=high_bits[0] if high_bits else None,
        mins=table([part.mins for part in parts], groups),
        super_scales=table([part.super_scales for part in parts], supers),
        super_mins=table([part.super_mins for part in parts], supers),
        levels=first.levels,
    )
    return packed, None if order is None else order.to(device)


def _words(values: Tensor, bits: int) -> list[Tensor]:
    """`Packed.codes`, and `Packed.high_bits` if there are any."""
    values = values.clone(memory_format=torch.contiguous_format) if values.storage_offset() % 4 else values.contiguous()
    if bits in (4, 8):
        return [join_bytes(values, bits).view(torch.int32)]
    high = functional.pad(values >> 4, (0, -values.shape[1] % (32 // (bits - 4))))
    return [join_bytes(values & 15, 4).view(torch.int32), join_bytes(high, bits - 4).view(torch.int32)]


def _super_groups(codes: Codes, groups: Tensor, size: int) -> Tensor:
    """The old super-group of each new one. They are made smaller until none straddles two old ones."""
    if codes.super_scales is None:
        return groups
    owners = groups // (codes.scales.shape[1] // codes.super_scales.shape[1])
    return owners[:: math.gcd(_SUPER_GROUP // size, *owners.unique_consecutive(return_counts=True)[1].tolist())]


def _regroup(groups: Tensor) -> tuple[int, Tensor, Tensor | None, Tensor]:
    """Returns the new group size, each new group's old group, the order of the inputs, and the mask of real inputs."""
    counts = torch.bincount(groups)
    lengths = {size: int((-(-counts // size) * size).sum()) for size in _GROUP_SIZES}
    exact = [size for size, length in lengths.items() if length == len(groups)]
    size = [*exact, *(size for size, length in lengths.items() if length <= _MOST_PADDING * len(groups)), 16][0]
    spans = -(-counts // size) * size
    owners = torch.repeat_interleave(spans)
    real = torch.arange(len(owners)) - (spans.cumsum(0) - spans)[owners] < counts[owners]
    order = torch.zeros_like(owners).masked_scatter_(real, groups.argsort(stable=True))
    return size, owners[::size], None if torch.equal(owners, groups) else order, real
