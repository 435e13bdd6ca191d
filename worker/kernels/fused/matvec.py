"""A whole linear layer in one launch, for steps of a few tokens, whose time all goes to reading weights.

An RMSNorm is folded in by applying its gain to the inputs and its scale to the sums. A gated layer's program takes
each gate's row with its partner. One token is multiplied element by element, and several on the tensor cores.
"""

import triton
import triton.language as tl
from torch import Tensor, float16

from octavo.worker.kernels.fused.fp8 import widen
from octavo.worker.kernels.fused.grids import ceil_div, power_of_two
from octavo.worker.kernels.fused.overlap import await_inputs, overlapping
from octavo.worker.kernels.fused.pointwise import activated, normalize
from octavo.worker.kernels.interface import FEW_TOKENS, Activation, Norm, Weights


@triton.jit
def _load_block(starts, live, first, INPUTS: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr = 0):
    inputs = first + tl.arange(0, BLOCK)[None, :]
    pointers = starts[:, None] + inputs
    if RUN > 0:
        pointers = tl.max_contiguous(pointers, [1, RUN])
    return tl.load(pointers, live[:, None] & (inputs < INPUTS), 0.0)


@triton.jit
def _add_block(sums, squares, weights, x, gain, first, INPUTS: tl.constexpr):
    values = x
    if gain is not None:
        inputs = first + tl.arange(0, x.shape[1])[None, :]
        values = x.to(tl.float32)
        squares += values * values
        values *= tl.load(gain + inputs, inputs < INPUTS, 0.0).to(tl.float32)
    if x.shape[0] == 1:
        sums += widen(weights, tl.float32) * values.to(tl.float32)
    else:  # the weights are the left operand, which tensor cores take straight from registers
        sums = tl.dot(widen(weights, x.dtype), tl.trans(values.to(x.dtype)), sums, input_precision="ieee")
    return sums, squares


@triton.jit(do_not_specialize=["tokens"])
def _multiply_few(
    x, matrix, scales, bias, gain, out, tokens, eps,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, KIND: tl.constexpr, PARTS: tl.constexpr, ADDS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr, INPUT_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`matrix` has PARTS times OUTPUTS rows: two parts if it is gated."""
    OUTPUT_BLOCK: tl.constexpr = ROW_BLOCK // PARTS
    # A thread takes 8 weights in a row, in FP8 too, so that it holds the inputs that go with them.
    RUN: tl.constexpr = 8 if TOKEN_BLOCK == 1 else 0
    first_output, places, ids = tl.program_id(0) * OUTPUT_BLOCK, tl.arange(0, ROW_BLOCK), tl.arange(0, TOKEN_BLOCK)
    rows = places % PARTS * OUTPUTS + first_output + places // PARTS
    live, present = first_output + places // PARTS < OUTPUTS, ids < tokens
    row_starts, token_starts = matrix + rows.to(tl.int64) * INPUTS, x + ids * INPUTS
    weights = _load_block(row_starts, live, 0, INPUTS, INPUT_BLOCK, RUN)  # on their way while the last kernel finishes
    await_inputs(OVERLAP)

    sums = tl.zeros([ROW_BLOCK, INPUT_BLOCK if TOKEN_BLOCK == 1 else TOKEN_BLOCK], tl.float32)
    squares = tl.zeros([TOKEN_BLOCK, INPUT_BLOCK], tl.float32)
    values = _load_block(token_starts, present, 0, INPUTS, INPUT_BLOCK)
    sums, squares = _add_block(sums, squares, weights, values, gain, 0, INPUTS)
    for first in range(INPUT_BLOCK, INPUTS, INPUT_BLOCK):
        weights = _load_block(row_starts, live, first, INPUTS, INPUT_BLOCK, RUN)
        values = _load_block(token_starts, present, first, INPUTS, INPUT_BLOCK)
        sums, squares = _add_block(sums, squares, weights, values, gain, first, INPUTS)

    product = tl.sum(sums, 1)[None, :] if TOKEN_BLOCK == 1 else tl.trans(sums)
    if gain is not None:
        product *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)[:, None]
    if scales is not None:
        product *= tl.load(scales + rows, live, 0.0)[None, :]
    if bias is not None:
        product += tl.load(bias + rows, live, 0.0).to(tl.float32)[None, :]
    if PARTS == 2:
        gates, partners = tl.split(tl.reshape(product, [TOKEN_BLOCK, OUTPUT_BLOCK, 2]))
        result = activated(gates, KIND) * partners
    else:
        result = activated(product, KIND)
    outputs = first_output + tl.arange(0, OUTPUT_BLOCK)[None, :]
    targets, writable = out + ids[:, None] * OUTPUTS + outputs, present[:, None] & (outputs < OUTPUTS)
    if ADDS:
        result += tl.load(targets, writable, 0.0).to(tl.float32)
        tl.debug_barrier()  # the outputs are rewritten in place, perhaps by other threads than read them
    tl.store(targets, result, writable)


def _tile(x: Tensor, weights: Tensor) -> tuple[int, int, int]:
    """Tokens, rows and inputs."""
    if len(x) == 1:  # in 16 bits, 2 rows by 1,024 inputs. FP8 takes more rows, to keep as many bytes on their way
        return 1, max(4 // weights.element_size(), 2), min(power_of_two(x.shape[1]), 1024)
    # A small layer takes small tiles, so that there is one for each multiprocessor.
    return FEW_TOKENS, 32 if len(weights) >= 8192 else 16, 512 // x.element_size()


def multiply_few(
    x: Tensor,
    weights: Weights,
    norm: Norm | None,
    activation: Activation | None,
    gated: bool,
    into: Tensor | None,
    overlap: bool = False,
) -> Tensor:
    # A LayerNorm needs its mean first. On the tensor cores, gain without scale could overflow float16.
    if norm and (norm.bias is not None or (len(x) > 1 and x.dtype == float16)):
        x, norm = normalize(x, norm, overlap), None
    parts = 2 if activation and gated else 1
    outputs, (token_block, row_block, input_block) = len(weights.values) // parts, _tile(x, weights.values)
    out = x.new_empty(len(x), outputs) if into is None else into
    _multiply_few[(ceil_div(len(weights.values), row_block),)](
        x.contiguous(), weights.values, weights.scales, weights.bias, norm and norm.weight, out,
        len(x), norm.eps if norm else 0.0,
        INPUTS=x.shape[1], OUTPUTS=outputs, KIND=activation, PARTS=parts, ADDS=into is not None,
        TOKEN_BLOCK=token_block, ROW_BLOCK=row_block, INPUT_BLOCK=input_block,
        num_warps=4, num_stages=4, **overlapping(overlap),
    )  # fmt: skip
    return out
