"""Checks of the CPU's matmul, in each format of weights."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.doctor.layers import random_packed
from octavo.worker.kernels.accuracy import Comparison, RandomInputs
from octavo.worker.kernels.columns import Format
from octavo.worker.kernels.cpu.kernels import multiply_panels
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.library import Library
from octavo.worker.kernels.cpu.panels import FLOAT_FORMATS, Packer
from octavo.worker.kernels.interface import Packed, Panels
from octavo.worker.kernels.reference.packed import unpack
from octavo.worker.quantization import codes, rounding

_OUTPUTS, _INPUTS = 70, 384
# Every height of tile, and several blocks.
_TOKENS = (*range(1, 15), 300)


def _matmul(library: Library, panels: Panels, weight: Tensor, rounding: float = 0.0) -> Comparison:
    def run(fast: bool, rand: RandomInputs) -> list[Tensor]:
        bias, products = rand.floats(_OUTPUTS), []
        for tokens in _TOKENS:
            x, into = rand.floats(tokens, _INPUTS), rand.floats(tokens, _OUTPUTS) if tokens % 2 == 0 else None
            order = rand.shuffled(_INPUTS).long() if tokens % 3 == 0 else None
            if fast:
                products.append(multiply_panels(Launcher(library), x, panels, order, bias, into))
            else:
                product = functional.linear(x if order is None else x[:, order], weight, bias)
                products.append(product if into is None else into + product)
        return products

    name = Format(panels.format).name.lower().replace("_", " ") + " with zero points" * (panels.offsets is not None)
    name += f" with {Format(panels.scale_format).name.lower()} scales" * (panels.format == Format.FLOAT4)
    return Comparison(f"matmul, {name}", partial(run, True), partial(run, False), rounding)


def comparisons(library: Library) -> Iterator[Comparison]:
    def quantised(packed: Packed, narrow_inputs: bool = False) -> Comparison:
        return _matmul(library, packer.codes(packed, narrow_inputs), unpack(packed, slice(None)), 0.02 * narrow_inputs)

    packer, rand = Packer(library), RandomInputs(torch.device("cpu"), torch.float32)
    weight = rand.floats(_OUTPUTS, _INPUTS, scale=0.1)
    for dtype in FLOAT_FORMATS:
        yield _matmul(library, packer.floats(weight, _OUTPUTS, dtype), weight.to(dtype).float())
    if library.has_bfloat16_dots:
        yield _matmul(library, packer.floats(weight, _OUTPUTS, torch.bfloat16, True), weight.bfloat16().float(), 0.005)
    for kind in ("int4", "int8", "fp8", "mxfp4", "nvfp4"):
        yield quantised(random_packed(rand, kind, _OUTPUTS, _INPUTS))
    yield quantised(rounded := codes.pack([rounding.round_to_int8(weight, rand.device)])[0])
    if library.has_int8_dots:
        yield quantised(rounded, narrow_inputs=True)
