"""4-bit weights in the layout that tensor cores take without shuffling."""

import torch
from torch import Tensor

from octavo.worker.kernels.interface import NIBBLE_GROUPS, NIBBLE_RUN, NIBBLES, Packed, Weights
from octavo.worker.kernels.reference.packed import byte_codes


def suits(packed: Packed, dtype: torch.dtype) -> bool:
    fits = packed.group in NIBBLE_GROUPS and packed.inputs % NIBBLE_RUN == 0
    return fits and (packed.format, dtype.itemsize) == ("int4", 2)


def repack(packed: Packed, bias: Tensor | None, dtype: torch.dtype) -> Weights:
    assert packed.zeros is not None
    quarters = byte_codes(packed, slice(None)).unflatten(1, (-1, 4, min(NIBBLE_RUN // 4, packed.group)))
    words = (quarters[:, :, ::2] | quarters[:, :, 1::2] << 4).transpose(2, 3).flatten(1)
    offsets = torch.full_like(packed.scales, 1 / torch.finfo(dtype).eps, dtype=dtype) + packed.zeros
    return Weights(words.view(NIBBLES), None, bias, torch.stack([packed.scales.to(dtype), offsets], dim=2))


def unpack(weights: Weights) -> Tensor:
    """Dequantises the weights to the model's dtype."""
    assert weights.groups is not None
    words, dtype = weights.values.unflatten(1, (-1, min(NIBBLE_RUN // 4, weights.group))), weights.groups.dtype
    codes = torch.cat([words >> shift & 15 for shift in (0, 4, 8, 12)], dim=2).view(len(words), -1, weights.group)
    scales, offsets = weights.groups.permute(2, 1, 0)[..., None]
    return codes.to(dtype).add_(1 / torch.finfo(dtype).eps).sub_(offsets).mul_(scales).flatten(1)
