"""Quantised weights at one byte each: the intermediate form between a checkpoint's layout and the kernels'."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.worker.kernels.interface import Packed
from octavo.worker.kernels.reference.packed import float_codes, float_scales

_GROUP_SIZES = (128, 64, 32, 16)
_MOST_PADDING = 1.15


@dataclass(frozen=True)
class Codes:
    """Some rows of a quantised layer, unpacked. A weight is (value - zero) * scale, with those of its input's group."""

    values: Tensor  # [outputs, inputs] in uint8
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None  # [outputs, groups] in uint8. None where the values are floats
    groups: Tensor  # [inputs] on the host: the group of each
    bits: int
    # As in `Packed`, which also says what scales of one byte mean.
    row_scales: Tensor | None = None

    def is_compatible(self, other: "Codes") -> bool:
        """Whether the two can be rows of one matrix."""
        kinds = [
            (one.bits, one.zeros is None, one.row_scales is None, one.scales.shape[1], one.scales.dtype)
            for one in (self, other)
        ]
        return kinds[0] == kinds[1] and torch.equal(self.groups, other.groups)

    def weights(self) -> Tensor:
        values = (
            float_codes(self.values, self.bits)
            if self.zeros is None
            else self.values.float() - self.zeros[:, self.groups]
        )
        return values * float_scales(self.scales, self.row_scales)[:, self.groups]


def pack(parts: Sequence[Codes], padded_rows: int = 0) -> tuple[Packed, Tensor | None]:
    """Stacks and packs compatible parts. Also returns the permutation of the inputs, if the matrix needs one.

    The kernels want groups that are contiguous and of one size. Act-order scatters a group, and a rank's share can cut
    one. So inputs are sorted by group, and a group is divided, or padded with weights of zero, to suit.
    """
    first, device = parts[0], parts[0].values.device
    size, groups, order, real = _regroup(first.groups)

    def stack(tensors: list[Tensor]) -> Tensor:
        padding = tensors[0].new_zeros(max(padded_rows - sum(map(len, tensors)), 0), *tensors[0].shape[1:])
        return torch.cat([*tensors, padding])

    def words(part: Codes) -> Tensor:
        values = part.values
        if order is not None:
            blank = values.new_zeros(()) if part.zeros is None else part.zeros[:, groups.repeat_interleave(size)]
            values = torch.where(real.to(device), values[:, order], blank)
        return (values[:, ::2] | values[:, 1::2] << 4 if first.bits == 4 else values).contiguous().view(torch.int32)

    scales = stack([part.scales[:, groups] for part in parts]).T.contiguous()
    zeros = [part.zeros[:, groups] for part in parts if part.zeros is not None]
    all_zeros = stack(zeros).T.contiguous() if zeros else None
    row_scales = [part.row_scales for part in parts if part.row_scales is not None]
    all_row_scales = stack(row_scales) if row_scales else None
    packed = Packed(stack(list(map(words, parts))), scales, all_zeros, first.bits, size, all_row_scales)
    return packed, None if order is None else order.to(device)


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
