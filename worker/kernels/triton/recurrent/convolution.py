"""The short causal convolution.

One kernel convolves the flat batch as if it were one sequence. Another then writes each row's first tokens, which see
its state, and stores the new states. Only that one touches states, and decoding rows need no other.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.interface import ConvParams, StateMemory, StatePlan
from octavo.worker.kernels.triton.grids import ceil_div, power_of_two
from octavo.worker.kernels.triton.overlap import await_inputs, overlapping
from octavo.worker.kernels.triton.pointwise import activated, dense_rows
from octavo.worker.kernels.triton.recurrent import states
from octavo.worker.kernels.triton.recurrent.states import locate, paging

_TOKEN_BLOCK, _CHANNEL_BLOCK = 16, 256


@triton.jit(do_not_specialize=["first_token", "end_token"])
def _convolve_batch(
    x, weight, bias, out, x_stride, first_token, end_token,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, KIND: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = (first_token + tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (tokens < end_token) & (channels < CHANNELS)
    total = tl.zeros([TOKENS, BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = tokens - (TAPS - 1 - tap)
        inputs = tl.load(x + earlier * x_stride + channels, live & (earlier >= 0), 0.0).to(tl.float32)
        total += inputs * tl.load(weight + tap * CHANNELS + channels, channels < CHANNELS, 0.0)
    if bias is not None:
        total += tl.load(bias + channels, channels < CHANNELS, 0.0)
    tl.store(out + tokens * CHANNELS + channels, activated(total, KIND), live)


@triton.jit
def _inputs_at(
    places, channels, live, x, x_stride, pool, tables, table_stride, source,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, PAGE_ROWS: tl.constexpr, PAGE_STRIDE: tl.constexpr,
):  # fmt: skip
    """The inputs at these places among the state's and then the row's own."""
    is_past = places < TAPS - 1
    in_state, values = live & is_past & (source >= 0), places * CHANNELS + channels
    past = tl.load(
        locate(pool, tables, table_stride, source, values, in_state, 1, PAGE_ROWS, PAGE_STRIDE), in_state, 0.0
    )
    own = tl.load(x + (places - (TAPS - 1)).to(tl.int64) * x_stride + channels, live & ~is_past, 0.0)
    return past + own.to(tl.float32)


@triton.jit(do_not_specialize=["decode_rows", "first_page", "table_stride"])
def _convolve_rows(
    x, weight, bias, out, query_starts, moves, pool, tables, x_stride, decode_rows, first_page, table_stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, KIND: tl.constexpr, PAGE_ROWS: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    TAP_BLOCK: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, taps = tl.program_id(0), tl.arange(0, TAP_BLOCK)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    start, move = tl.load(query_starts + row), moves + row * states.MOVE_COLUMNS
    count, source = tl.load(query_starts + row + 1) - start, tl.load(move + states.SOURCE)
    kept, saved = tl.load(move + states.KEPT), tl.load(move + states.SAVED)
    in_window, in_state = (taps < TAPS) & (channels < CHANNELS), (taps < TAPS - 1) & (channels < CHANNELS)
    weights = tl.load(weight + taps * CHANNELS + channels, in_window, 0.0)
    x, out, tables = x + start.to(tl.int64) * x_stride, out + start.to(tl.int64) * CHANNELS, tables + first_page
    await_inputs(OVERLAP)
    for token in range(tl.where(row < decode_rows, count, tl.minimum(count, TAPS - 1))):
        window = _inputs_at(
            token + taps, channels, in_window, x, x_stride, pool, tables, table_stride, source,
            CHANNELS, TAPS, PAGE_ROWS, PAGE_STRIDE,
        )  # fmt: skip
        total = tl.sum(window * weights, 0)[None, :]
        if bias is not None:
            total += tl.load(bias + channels, channels < CHANNELS, 0.0)
        tl.store(out + token * CHANNELS + channels, activated(total, KIND), channels < CHANNELS)
    # The checkpoint goes first, since the live state may be the one that is read.
    for is_live in tl.static_range(2):
        after = kept if is_live else saved
        target = tl.load(move + (states.LIVE_STATE if is_live else states.SAVED_STATE))
        if after > 0:
            latest = _inputs_at(
                after + taps, channels, in_state, x, x_stride, pool, tables, table_stride, source,
                CHANNELS, TAPS, PAGE_ROWS, PAGE_STRIDE,
            )  # fmt: skip
            values = taps * CHANNELS + channels
            tl.debug_barrier()  # the state shifts in place, so every thread must have read it
            tl.store(
                locate(pool, tables, table_stride, target, values, in_state, 1, PAGE_ROWS, PAGE_STRIDE),
                latest,
                in_state,
            )


def convolve(x: Tensor, params: ConvParams, memory: StateMemory, plan: StatePlan, overlap: bool = False) -> Tensor:
    x, out, rows, (taps, channels) = dense_rows(x), x.new_empty(x.shape), plan.rows, params.weight.shape
    blocks, layer = ceil_div(channels, _CHANNEL_BLOCK), {"CHANNELS": channels, "TAPS": taps, "KIND": params.activation}
    if prompt_tokens := int(rows.counts[rows.decode_rows :].sum()):
        _convolve_batch[(ceil_div(prompt_tokens, _TOKEN_BLOCK), blocks)](
            x, params.weight, params.bias, out, x.stride(0), len(x) - prompt_tokens, len(x),
            **layer, TOKENS=_TOKEN_BLOCK, BLOCK=_CHANNEL_BLOCK,
        )  # fmt: skip
    _convolve_rows[(len(plan.moves), blocks)](
        x, params.weight, params.bias, out, rows.query_starts, plan.moves, memory.pages, plan.pages,
        x.stride(0), rows.decode_rows, memory.first_page, plan.pages.stride(0),
        **layer, **paging(memory, 1), TAP_BLOCK=power_of_two(taps), BLOCK=_CHANNEL_BLOCK, **overlapping(overlap),
    )  # fmt: skip
    return out
