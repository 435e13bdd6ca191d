"""Trials of the CPU's kernels that only a recorded plan calls: the matmul in each format, and the small steps."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.doctor.comparison import Draw, Trial
from octavo.worker.doctor.layers import CODES, random_packed
from octavo.worker.kernels.interface import Packed
from octavo.worker.kernels.native import instructions
from octavo.worker.kernels.native.instructions import Instruction, Span
from octavo.worker.kernels.native.library import Library, pack
from octavo.worker.kernels.native.panels import FLOAT_FORMATS, Packer, Panels
from octavo.worker.kernels.twins.packed import unpack
from octavo.worker.quantization import codes, rounding

_OUTPUTS, _INPUTS = 70, 384
# Every height of tile, and several blocks.
_TOKENS = (*range(1, 15), 300)
_IDS, _FIRST_ID = [5, 3, 11, 7], 3


def _run(library: Library, instruction: Instruction, tokens: int, **inputs: Tensor) -> None:
    library.call(instruction[0], instructions.step(tokens, **inputs), pack(*instruction[1]))  # type: ignore[arg-type]


def _matmul(library: Library, panels: Panels, weight: Tensor, rounding: float = 0.0) -> Trial:
    def run(fast: bool, draw: Draw) -> list[Tensor]:
        bias, products = draw.floats(_OUTPUTS), []
        for tokens in _TOKENS:
            x, y, accumulates = draw.floats(tokens, _INPUTS), draw.floats(tokens, _OUTPUTS), tokens % 2 == 0
            if fast:
                _run(library, instructions.matmul(Span.of(x), Span.of(y), panels, bias, accumulates), tokens)
            products.append(y if fast else functional.linear(x, weight, bias) + y * accumulates)
        return products

    name = panels.format.name.lower().replace("_", " ") + (" with zero points" if panels.offsets is not None else "")
    return Trial(f"matmul, {name}", partial(run, True), partial(run, False), rounding)


def _small_steps(library: Library | None, draw: Draw) -> list[Tensor]:
    """Embeddings of each type, a scaled gather, a soft cap, a scaling and a sum. With no library, in torch."""
    tables, ids = [draw.floats(9, 70).to(dtype) for dtype in FLOAT_FORMATS], draw.ints(_IDS)
    x, order, factors = draw.floats(len(ids), 70), draw.shuffled(70).long(), draw.floats(70)
    ys = [draw.floats(len(ids), 70) for _ in range(len(tables) + 5)]
    if library is None:
        looked_up = [table[ids - _FIRST_ID].float() for table in tables]
        return [*looked_up, x[:, order], x * factors, torch.tanh(x / 2) * 2, x * 2, ys[-1] + x]
    source, targets = Span.of(x), map(Span.of, ys)
    for instruction in (
        *(instructions.look_up(next(targets), table, _FIRST_ID) for table in tables),
        instructions.gather(source, next(targets), order, None),
        instructions.gather(source, next(targets), None, factors),
        instructions.apply(source, next(targets), "softcap", 2.0),
        instructions.apply(source, next(targets), "scale", 2.0),
        instructions.apply(source, next(targets), "add"),
    ):
        _run(library, instruction, len(ids), token_ids=ids)
    return ys


def trials(library: Library) -> Iterator[Trial]:
    def quantised(packed: Packed, narrow_inputs: bool = False) -> Trial:
        return _matmul(library, packer.codes(packed, narrow_inputs), unpack(packed, slice(None)), 0.02 * narrow_inputs)

    packer, draw = Packer(library), Draw(torch.device("cpu"), torch.float32)
    weight = draw.floats(_OUTPUTS, _INPUTS, scale=0.1)
    for dtype in FLOAT_FORMATS:
        yield _matmul(library, packer.floats(weight, _OUTPUTS, dtype), weight.to(dtype).float())
    if library.has_bfloat16_dots:
        yield _matmul(library, packer.floats(weight, _OUTPUTS, torch.bfloat16, True), weight.bfloat16().float(), 0.005)
    for kind in CODES:
        yield quantised(random_packed(draw, kind, _OUTPUTS, _INPUTS))
    yield quantised(rounded := codes.pack([rounding.round_to_int8(weight, draw.device)])[0])
    if library.has_int8_dots:
        yield quantised(rounded, narrow_inputs=True)
    yield Trial("embeddings, gathers and sums", partial(_small_steps, library), partial(_small_steps, None))
