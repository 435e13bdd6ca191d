"""4-bit weights, turned into 16-bit floats by placing each code in the mantissa of a power of two."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels import interface
from octavo.worker.kernels.interface import Weights
from octavo.worker.kernels.triton.grids import ceil_div

RUN = tl.constexpr(interface.NIBBLE_RUN)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def _pair_code(shift, power):
    return f"shr.u32 $0, $1, {shift}; lop3.b32 $0, $0, 0x000f000f, {power * 0x10001}, 0xea;"


@triton.jit
def quarter(words, group, PLACE: tl.constexpr, dtype: tl.constexpr):
    """The weights at one place in each word, given each row's scale and offset as the halves of `group`."""
    POWER: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    if _INTERPRETED:
        codes = (((words >> (4 * PLACE)) & 15) | POWER).to(tl.int16)
    else:  # the same, for two words in two instructions. The compiler takes seven
        codes = tl.inline_asm_elementwise(
            _pair_code(4 * PLACE, POWER), "=r,r", [words], dtype=tl.int16, is_pure=True, pack=2
        )
    scale, offset = group.to(tl.int16).to(dtype, bitcast=True), (group >> 16).to(tl.int16).to(dtype, bitcast=True)
    return (codes.to(dtype, bitcast=True) - offset[:, None]) * scale[:, None]


@triton.jit
def _unpack(values, groups, out, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    QUARTER: tl.constexpr = min(RUN // 4, GROUP)
    run, rows = tl.program_id(0), (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    live, offsets = rows < OUTPUTS, tl.arange(0, QUARTER)[None, :]
    words = tl.load(values + rows[:, None] * (INPUTS // 4) + run * QUARTER + offsets, live[:, None], 0)
    for place in tl.static_range(4):
        first = (4 * run + place) * QUARTER
        weights = quarter(
            words, tl.load(groups + first // GROUP * OUTPUTS + rows, live, 0), place, out.dtype.element_ty
        )
        tl.store(out + rows[:, None] * INPUTS + first + offsets, weights, live[:, None])


def unpack(weights: Weights) -> Tensor:
    assert weights.groups is not None
    outputs, inputs = len(weights.values), 4 * weights.values.shape[1]
    out = weights.groups.new_empty(outputs, inputs)
    _unpack[(inputs // min(RUN.value, 4 * weights.group), ceil_div(outputs, 32))](
        weights.values, weights.groups.view(torch.int32), out, OUTPUTS=outputs, INPUTS=inputs, GROUP=weights.group,
        BLOCK=32,
    )  # fmt: skip
    return out
