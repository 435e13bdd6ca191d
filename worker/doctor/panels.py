"""Checks of the CPU's matmul, in each format of weights."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.doctor.layers import random_packed
from octavo.worker.kernels.accuracy import Comparison, RandomInputs
from octavo.worker.kernels.cpu.kernels import cpu_kernels, multiply_panels
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.library import Library
from octavo.worker.kernels.cpu.panels import FLOAT_FORMATS, Packer
from octavo.worker.kernels.interface import Packed, PackedFormat, Panels
from octavo.worker.kernels.reference.packed import unpack
from octavo.worker.quantization import codes
from octavo.worker.quantization.rounding import ROUNDINGS

_OUTPUTS, _INPUTS = 70, 384
# Every height of tile, and several blocks.
_TOKENS = (*range(1, 15), 300)


def _matmul(library: Library, name: str, panels: Panels, weight: Tensor, rounding: float = 0.0) -> Comparison:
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

    return Comparison(f"matmul, {name}", partial(run, True), partial(run, False), rounding)


def _lookup_and_merged(library: Library, parts: list[Packed]) -> Comparison:
    """Looks rows up in the first matrix, and multiplies them by all the matrices side by side."""

    def run(fast: bool, rand: RandomInputs) -> list[Tensor]:
        ids, kernels = rand.ints([0, _OUTPUTS - 1, 33]), cpu_kernels(Launcher(library))
        if not fast:
            rows, weights = unpack(parts[0], ids), torch.cat([unpack(one, slice(None)) for one in parts])
            return [rows, functional.linear(rows, weights)]
        assert kernels.embed_from_panels and kernels.multiply_side_by_side
        panels = list(map(Packer(library).codes, parts))
        rows = kernels.embed_from_panels(panels[0], ids, _INPUTS, None)
        return [rows, kernels.multiply_side_by_side(rows, [(one, None, None) for one in panels])]

    return Comparison("embedding from a matrix, and matrices side by side", partial(run, True), partial(run, False))


def comparisons(library: Library) -> Iterator[Comparison]:
    packer, rand = Packer(library), RandomInputs(torch.device("cpu"), torch.float32)
    weight = rand.floats(_OUTPUTS, _INPUTS, scale=0.1)
    for dtype, kind in FLOAT_FORMATS.items():
        yield _matmul(library, kind.name.lower(), packer.floats(weight, _OUTPUTS, dtype), weight.to(dtype).float())
    if library.has_bfloat16_dots:
        panels = packer.floats(weight, _OUTPUTS, torch.bfloat16, True)
        yield _matmul(library, "bfloat16 by bfloat16", panels, weight.bfloat16().float(), 0.005)
    matrices = {str(kind): random_packed(rand, kind, _OUTPUTS, _INPUTS) for kind in get_args(PackedFormat)}
    matrices |= {
        f"--quantize {kind}": codes.pack([ROUNDINGS[kind](weight, rand.device)])[0] for kind in ("int8", "int4")
    }
    yield _lookup_and_merged(library, [matrices["q6_k"], matrices["q4_k"]])
    for name, packed in matrices.items():
        exact = unpack(packed, slice(None))
        yield _matmul(library, name, packer.codes(packed), exact)
        if (panels := packer.codes(packed, narrow_inputs=True)).int8_inputs:
            yield _matmul(library, f"{name} by int8", panels, exact, 0.03)
