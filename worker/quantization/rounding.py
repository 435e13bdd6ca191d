"""`--quantize int8`: each weight is rounded to the nearest of 255 levels, with a scale for each group of inputs."""

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.quantization.codes import Codes

_GROUP, _ZERO, _REACH = 64, 128, 127
# Small enough to stay in a CPU's cache through every pass.
_PIECE_WEIGHTS = 1 << 18


def round_to_int8(weight: Tensor, device: torch.device) -> Codes:
    outputs, inputs = weight.shape
    groups, size = -(-inputs // _GROUP), max(_PIECE_WEIGHTS * (1 if device.type == "cpu" else 64) // inputs, 1)
    values = torch.empty(outputs, inputs, dtype=torch.uint8, device=device)
    scales = torch.empty(outputs, groups, device=device)
    for rows in (slice(first, first + size) for first in range(0, outputs, size)):
        padded = functional.pad(weight[rows].to(device, torch.float32), (0, -inputs % _GROUP))
        grouped = padded.reshape(-1, groups, _GROUP)
        scales[rows] = grouped.abs().amax(dim=2).clamp_(min=1e-30) / _REACH
        values[rows] = (grouped / scales[rows, :, None]).round_().add_(_ZERO).flatten(1)[:, :inputs]
    return Codes(values, scales, torch.full_like(scales, _ZERO, dtype=torch.uint8), torch.arange(inputs) // _GROUP, 8)
