"""Random quantised weights in each format."""

import torch

from octavo.worker.quantization.codes import Codes
from support.triton_kernels import DEVICE

KINDS = {"4 bits": (4, False), "8 bits": (8, False), "fp8": (8, True), "mxfp4": (4, True), "nvfp4": (4, True)}


def random_codes(kind, outputs, groups, device=DEVICE):
    (bits, is_float), count = KINDS[kind], int(groups.max()) + 1
    values, zeros = (
        torch.randint(1 << bits, (outputs, size), dtype=torch.uint8, device=device) for size in (len(groups), count)
    )
    scales = ((1 + torch.rand(outputs, count, device=device)) / (8 << bits)).half()
    if kind == "mxfp4":
        return Codes(values, zeros % 8 + 116, None, groups, bits)
    if kind == "nvfp4":  # its scales run from zero, through those that are subnormal, to the largest
        return Codes(values, zeros * 8 + zeros % 9, None, groups, bits, scales[:, 0].float() / 8)
    if is_float:  # all but the two codes of NaN
        values, zeros = torch.where(values % 128 == 127, 1, values), None
    return Codes(values, scales, zeros, groups, bits)
