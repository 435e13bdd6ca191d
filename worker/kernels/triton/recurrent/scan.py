"""The gated delta rule and Mamba2's scan, as `ScanParams` defines them.

A program holds some columns of one head's state in registers. No other program reads or writes those, so a state can be
updated in place. Decoding goes token by token. A prompt goes in chunks, as matmuls: one kernel finds how each chunk's
tokens act on each other, for all chunks at once, and another carries the state through them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.interface import ScanParams, StateMemory, StatePlan
from octavo.worker.kernels.triton.grids import ceil_div, power_of_two
from octavo.worker.kernels.triton.overlap import await_inputs, overlapping
from octavo.worker.kernels.triton.pointwise import dense_rows
from octavo.worker.kernels.triton.recurrent import states
from octavo.worker.kernels.triton.recurrent.states import locate, paging

_COLUMNS = 32
# Tensor cores multiply float32 in three passes, with nearly all its precision. It changes nothing for 16-bit types.
_FULL = tl.constexpr("tf32x3")
# A chunk's keys take no more than this, so that the kernels fit the 99 KiB of shared memory that consumer cards have.
_MOST_CHUNK_BYTES = 16 << 10
# For each head and token of a prompt: the log of the decay since its chunk began, and what its key and query are
# multiplied by. In Mamba2 the key's factor is the step.
_LOG_DECAY, _KEY_SCALE, _QUERY_SCALE, _FACTORS = map(tl.constexpr, range(4))


@triton.jit
def _steps(gates, step_bias, least_step, most_step):
    gates = gates.to(tl.float32) + step_bias
    small = tl.exp(-tl.abs(gates))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))  # 1 + small would round it away
    softplus = tl.maximum(gates, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))
    return tl.minimum(tl.maximum(softplus, least_step), most_step)


@triton.jit
def _inverse_length(x, AXIS: tl.constexpr):
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), AXIS) + 1e-6)


@triton.jit(do_not_specialize=["gates", "gate_stride", "first_page", "table_stride"])
def _scan_tokens(
    x, gates, decay_rates, step_bias, skip, out, query_starts, moves, pool, tables,
    x_stride, gate_stride, first_page, table_stride, least_step, most_step,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DELTA_RULE: tl.constexpr, KEY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
    PAGE_ROWS: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, head, keys = tl.program_id(2), tl.program_id(1), tl.arange(0, KEY_BLOCK)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    has_key, has_column = keys < KEY_DIM, columns < VALUE_DIM
    start, move = tl.load(query_starts + row), moves + row * states.MOVE_COLUMNS
    count, source = tl.load(query_starts + row + 1) - start, tl.load(move + states.SOURCE)
    rate, bias = tl.load(decay_rates + head), tl.load(step_bias + head)
    tables, state_rows, live = tables + first_page, head * KEY_DIM + keys, has_key[:, None] & has_column[None, :]
    held = locate(
        pool, tables, table_stride, source, state_rows, has_key & (source >= 0), VALUE_DIM, PAGE_ROWS, PAGE_STRIDE
    )
    await_inputs(OVERLAP)
    state = tl.load(held[:, None] + columns[None, :], live & (source >= 0), 0.0)
    tl.debug_barrier()  # a value may be read by one thread, and rewritten by another
    for done in range(count):
        token = (start + done).to(tl.int64)
        own, own_gates = x + token * x_stride, gates + token * gate_stride + head
        queries = own + head // (HEADS // KEY_HEADS) * KEY_DIM + keys
        q = tl.load(queries, has_key, 0.0).to(tl.float32)
        k = tl.load(queries + KEY_HEADS * KEY_DIM, has_key, 0.0).to(tl.float32)
        v = tl.load(own + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, has_column, 0.0).to(tl.float32)
        step = _steps(tl.load(own_gates + (HEADS if DELTA_RULE else 0)), bias, least_step, most_step)
        state *= tl.exp(step * rate)
        if DELTA_RULE:
            q, k = q * (_inverse_length(q, 0) * KEY_DIM**-0.5), k * _inverse_length(k, 0)
            written = tl.sigmoid(tl.load(own_gates).to(tl.float32)) * (v - tl.sum(state * k[:, None], 0))
        else:
            written = step * v
        state += k[:, None] * written[None, :]
        y = tl.sum(state * q[:, None], 0)
        if skip is not None:
            y += tl.load(skip + head) * v
        tl.store(out + (token * HEADS + head) * VALUE_DIM + columns, y, has_column)
        for store in tl.static_range(states.LIVE_STATE, states.MOVE_COLUMNS, 2):  # each state, and then its count
            if tl.load(move + store + 1) == done + 1:
                target = tl.load(move + store)
                to = locate(pool, tables, table_stride, target, state_rows, has_key, VALUE_DIM, PAGE_ROWS, PAGE_STRIDE)
                tl.store(to[:, None] + columns[None, :], state, live)


@triton.jit
def _find_chunk(query_starts, first_row, end_row, CHUNK: tl.constexpr):
    """This program's first token, and the end of its row. Rows' chunks are numbered in order, with some gaps."""
    first_token, begun = tl.load(query_starts + first_row), tl.zeros([128], tl.int32)
    for block in range(first_row, end_row, 128):
        rows = block + tl.arange(0, 128)
        numbers = (tl.load(query_starts + rows, rows < end_row, 0) - first_token) // CHUNK + rows - first_row
        begun += tl.where((rows < end_row) & (numbers <= tl.program_id(0)), 1, 0)
    row = first_row + tl.sum(begun, 0) - 1
    start = tl.load(query_starts + row)
    chunk = tl.program_id(0) - ((start - first_token) // CHUNK + row - first_row)
    return start + chunk * CHUNK, tl.load(query_starts + row + 1)


@triton.jit
def _invert(lower, PRECISION: tl.constexpr):
    """Inverts the identity plus what `lower` has below its diagonal, in diagonal blocks that double in size."""
    places = tl.arange(0, lower.shape[0])
    apart = places[:, None] ^ places[None, :]
    lower = tl.where(places[:, None] > places[None, :], lower, 0.0)
    inverse, size = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)), 2
    while size < lower.shape[0]:
        corners = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["gates", "gate_stride", "first_row", "end_row"])
def _prepare_chunks(
    x, gates, decay_rates, step_bias, factors, mixing, solving, query_starts,
    x_stride, gate_stride, first_row, end_row, least_step, most_step,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DELTA_RULE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes a row of two triangular matrices for each token and head.

    `solving` turns the values, less what the state holds for their keys, into what the chunk's tokens write. `mixing`
    turns that into their share of each other's outputs.
    """
    first, end = _find_chunk(query_starts, first_row, end_row, CHUNK)
    if first >= end:
        return
    head, places, keys = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    tokens, live = (first + places).to(tl.int64), first + places < end
    queries = x + tokens[:, None] * x_stride + head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    readable, own_gates = live[:, None] & (keys < KEY_DIM), gates + tokens * gate_stride + head
    q, k = tl.load(queries, readable, 0.0), tl.load(queries + KEY_HEADS * KEY_DIM, readable, 0.0)
    step_gates = tl.load(own_gates + (HEADS if DELTA_RULE else 0), live, 0.0)
    steps = tl.where(live, _steps(step_gates, tl.load(step_bias + head), least_step, most_step), 0.0)
    totals, is_causal = tl.cumsum(steps * tl.load(decay_rates + head), 0), places[:, None] >= places[None, :]
    between = tl.exp(tl.where(is_causal, totals[:, None] - totals[None, :], -float("inf")))
    entries = tokens * HEADS + head
    cells = entries[:, None] * CHUNK + places[None, :]
    key_scales, query_scales = steps, tl.full([CHUNK], 1.0, tl.float32)
    if DELTA_RULE:
        key_scales, query_scales = _inverse_length(k, 1), _inverse_length(q, 1) * KEY_DIM**-0.5
    scores = tl.dot(q, tl.trans(k), input_precision=_FULL) * between
    tl.store(mixing + cells, scores * query_scales[:, None] * key_scales[None, :], live[:, None])
    tl.store(factors + entries * _FACTORS + _LOG_DECAY, totals, live)
    tl.store(factors + entries * _FACTORS + _KEY_SCALE, key_scales, live)
    tl.store(factors + entries * _FACTORS + _QUERY_SCALE, query_scales, live)
    if DELTA_RULE:  # last, since it needs the most registers
        strengths = tl.sigmoid(tl.load(own_gates, live, 0.0).to(tl.float32))
        overlaps = tl.dot(k, tl.trans(k), input_precision=_FULL) * between * key_scales[None, :]
        inverse = _invert(overlaps * (strengths * key_scales)[:, None], PRECISION)
        tl.store(solving + cells, inverse * strengths[None, :], live[:, None])


@triton.jit
def _state_after(count, state, k, written, totals, key_scales):
    """The state after the chunk's first `count` tokens."""
    places = tl.arange(0, k.shape[0])
    last = tl.sum(tl.where(places == count - 1, totals, 0.0), 0)
    weights = tl.exp(tl.where(places < count, last - totals, -float("inf"))) * key_scales
    return tl.dot(tl.trans(k), (written * weights[:, None]).to(k.dtype), state * tl.exp(last), input_precision=_FULL)


@triton.jit(do_not_specialize=["first_row", "first_page", "table_stride"])
def _scan_chunks(
    x, factors, mixing, solving, skip, out, query_starts, moves, pool, tables,
    x_stride, first_row, first_page, table_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DELTA_RULE: tl.constexpr, KEY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
    PAGE_ROWS: tl.constexpr, PAGE_STRIDE: tl.constexpr,
):  # fmt: skip
    row, head = first_row + tl.program_id(2), tl.program_id(1)
    keys, places = tl.arange(0, KEY_BLOCK), tl.arange(0, CHUNK)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_key, has_column = keys < KEY_DIM, columns < VALUE_DIM
    start, move = tl.load(query_starts + row), moves + row * states.MOVE_COLUMNS
    count, source = tl.load(query_starts + row + 1) - start, tl.load(move + states.SOURCE)
    tables, state_rows, in_state = tables + first_page, head * KEY_DIM + keys, has_key[:, None] & has_column
    held = locate(
        pool, tables, table_stride, source, state_rows, has_key & (source >= 0), VALUE_DIM, PAGE_ROWS, PAGE_STRIDE
    )
    state = tl.load(held[:, None] + columns, in_state & (source >= 0), 0.0)
    tl.debug_barrier()  # a value may be read by one thread, and rewritten by another
    for done in range(0, count, CHUNK):
        tokens, live = (start + done + places).to(tl.int64), done + places < count
        own, entries = x + tokens[:, None] * x_stride, tokens * HEADS + head
        queries = own + head // (HEADS // KEY_HEADS) * KEY_DIM + keys[None, :]
        readable = live[:, None] & has_key[None, :]
        q, k = tl.load(queries, readable, 0.0), tl.load(queries + KEY_HEADS * KEY_DIM, readable, 0.0)
        v = tl.load(own + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, live[:, None] & has_column, 0.0)
        totals = tl.load(factors + entries * _FACTORS + _LOG_DECAY, live, 0.0)
        key_scales = tl.load(factors + entries * _FACTORS + _KEY_SCALE, live, 0.0)
        query_scales = tl.load(factors + entries * _FACTORS + _QUERY_SCALE, live, 0.0)
        cells, decays, rounded = entries[:, None] * CHUNK + places[None, :], tl.exp(totals), state.to(k.dtype)
        written = v.to(tl.float32)
        if DELTA_RULE:
            written -= tl.dot(k, rounded, input_precision=_FULL) * (decays * key_scales)[:, None]
            written = tl.dot(tl.load(solving + cells, live[:, None], 0.0), written.to(k.dtype), input_precision=_FULL)
        y = tl.dot(q, rounded, input_precision=_FULL) * (decays * query_scales)[:, None]
        y = tl.dot(tl.load(mixing + cells, live[:, None], 0.0), written.to(k.dtype), y, input_precision=_FULL)
        if skip is not None:
            y += tl.load(skip + head) * v.to(tl.float32)
        tl.store(out + entries[:, None] * VALUE_DIM + columns, y, live[:, None] & has_column)
        for store in tl.static_range(states.LIVE_STATE, states.MOVE_COLUMNS, 2):  # each state, and then its count
            after = tl.load(move + store + 1) - done
            if (after > 0) & (after <= CHUNK):
                target = tl.load(move + store)
                to = locate(pool, tables, table_stride, target, state_rows, has_key, VALUE_DIM, PAGE_ROWS, PAGE_STRIDE)
                tl.store(to[:, None] + columns, _state_after(after, state, k, written, totals, key_scales), in_state)
        state = _state_after(tl.minimum(count - done, CHUNK), state, k, written, totals, key_scales)


def scan(
    x: Tensor, gates: Tensor, params: ScanParams, memory: StateMemory, plan: StatePlan, overlap: bool = False
) -> Tensor:
    x, gates, rows, heads = dense_rows(x), dense_rows(gates), plan.rows, params.heads
    out, key_block = x.new_empty(len(x), heads * params.value_dim), max(power_of_two(params.key_dim), 16)
    blocks, step_limits = ceil_div(params.value_dim, _COLUMNS), (float(params.least_step), float(params.most_step))
    layer = {"HEADS": heads, "KEY_HEADS": params.key_heads, "KEY_DIM": params.key_dim, "KEY_BLOCK": key_block}
    layer["DELTA_RULE"] = params.delta_rule
    state = {"VALUE_DIM": params.value_dim, "COLUMNS": _COLUMNS, **paging(memory, params.value_dim)}
    tables, paged = (rows.query_starts, plan.moves, memory.pages, plan.pages), (memory.first_page, plan.pages.stride(0))
    if rows.decode_rows:
        _scan_tokens[(blocks, heads, rows.decode_rows)](
            x, gates, params.decay_rates, params.step_bias, params.skip, out, *tables,
            x.stride(0), gates.stride(0), *paged, *step_limits, **layer, **state, **overlapping(overlap),
        )  # fmt: skip
    if prompts := len(rows.counts) - rows.decode_rows:
        chunk = min(max(_MOST_CHUNK_BYTES // (key_block * x.element_size()), 16), 64)
        factors = x.new_empty(len(x), heads, _FACTORS.value, dtype=torch.float32)
        mixing = x.new_empty(len(x), heads, chunk)
        solving = torch.empty_like(mixing) if params.delta_rule else None
        _prepare_chunks[(int(rows.counts[rows.decode_rows :].sum()) // chunk + prompts, heads)](
            x, gates, params.decay_rates, params.step_bias, factors, mixing, solving, rows.query_starts,
            x.stride(0), gates.stride(0), rows.decode_rows, len(rows.counts), *step_limits,
            **layer, CHUNK=chunk, PRECISION=_FULL.value if x.dtype == torch.float32 else "tf32",
        )  # fmt: skip
        _scan_chunks[(blocks, heads, prompts)](
            x, factors, mixing, solving, params.skip, out, *tables, x.stride(0), rows.decode_rows, *paged,
            **layer, **state, CHUNK=chunk, num_stages=2,
        )  # fmt: skip
    return out
