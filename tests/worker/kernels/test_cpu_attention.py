"""The C++ kernels' attention over each type of KV cache, as their own kernel writes it."""

import dataclasses

import numpy as np
import pytest
import torch

from octavo.worker.doctor.kv_cache import store_by_head
from octavo.worker.kernels import reference
from octavo.worker.kernels.accuracy import RandomInputs, worst_row_error
from octavo.worker.kernels.interface import AttentionParams, Rows
from octavo.worker.kernels.reference.attention import kv_indices
from support.back_ends import BUILDS, kernels_named, threaded_library

pytestmark = pytest.mark.parametrize("build", BUILDS)

BIAS = torch.randn(6, 41, generator=torch.Generator().manual_seed(1))
KINDS = {
    "gqa": AttentionParams(6, 2, 64, 0.2),
    "odd head size": AttentionParams(3, 1, 22, 0.2),
    "wide heads": AttentionParams(1, 1, 320, 0.1),
    "window and sinks": AttentionParams(4, 2, 32, 0.25, window=150, sinks=BIAS[0, :4] + 2),
    "chunks": AttentionParams(2, 2, 16, 0.25, window=100, chunked=True),
    "softcap": AttentionParams(4, 2, 32, 1.0, softcap=2.5),
    "position bias": AttentionParams(6, 6, 32, 0.3, bias=BIAS),
    "encoder with a window": AttentionParams(2, 2, 32, 0.3, causal=False, window=20),
    "encoder": AttentionParams(6, 6, 32, 0.3, causal=False, bias=BIAS),
}
MOST_ERRORS = {torch.float32: 1e-5, torch.int16: 2e-3, torch.int8: 0.08}
# (queries, keys) for each row. The first three decode, and one prompt crosses from one block of keys to the next.
MIXED = [(1, 1), (1, 700), (3, 513), (37, 37), (40, 280)]
CPU = torch.device("cpu")


def make_case(params, shapes, beams=False):
    """The last result is a copy of the cache with NaN wherever no query looks."""
    rows, keys, queries, cache = RandomInputs(CPU, torch.float32).attention(params, shapes, beams, None)
    spoiled = torch.full_like(cache, torch.nan)
    for slot, (count, length) in enumerate(shapes):
        first = max(length - count + 1 - params.window, 0) if params.window else 0
        seen = kv_indices(keys, 0, torch.tensor(slot), torch.arange(first, length))
        spoiled[seen] = cache[seen]
    return rows, keys, queries, cache, spoiled


def attend(build, params, rows, keys, queries, floats, dtype):
    kernels = kernels_named(build)
    return kernels.plan_attention(rows, keys)(queries, store_by_head(kernels, floats, dtype), params)


@pytest.mark.parametrize("name", KINDS)
def test_each_type_is_as_near_the_reference_as_its_rounding_allows(build, name):
    params = KINDS[name]
    rows, keys, queries, cache, spoiled = make_case(params, MIXED, beams=True)
    expected = reference.KERNELS.plan_attention(rows, keys)(queries, cache, params)
    for dtype, most in MOST_ERRORS.items():
        assert worst_row_error(attend(build, params, rows, keys, queries, spoiled, dtype), expected) < most


@pytest.mark.parametrize("name", [name for name in KINDS if KINDS[name].causal])
def test_a_tokens_result_has_the_same_bits_in_any_row_and_on_any_threads(build, name):
    params, kernels, library = KINDS[name], kernels_named(build), threaded_library(build)
    rows, keys, queries, _, spoiled = make_case(params, [(70, 800), (9, 300)])
    for dtype in MOST_ERRORS:
        cache = store_by_head(kernels, spoiled, dtype)
        in_a_prompt = kernels.plan_attention(rows, keys)(queries, cache, params)
        # The prompt starts at position 730, and a block of keys ends at 768.
        for threads, first, count in [
            (1, 69, 1),
            (8, 37, 1),
            (2, 38, 1),
            (3, 37, 2),
            (8, 35, 5),
            (2, 30, 17),
            (1, 0, 70),
        ]:
            library.use_threads(threads)
            counts, length = np.array([count], np.int32), 730 + first + count
            row = Rows(rows.slots[:1], torch.tensor([0, count], dtype=torch.int32), 1, counts, counts * 0 + length)
            shorter = dataclasses.replace(keys, lengths=torch.tensor([length], dtype=torch.int32))
            alone = kernels.plan_attention(row, shorter)(queries[first : first + count], cache, params)
            assert torch.equal(alone, in_a_prompt[first : first + count])


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("dtype", [torch.int16, torch.int8], ids=str)
def test_integers_hold_sizes_far_outside_float16s_range(build, dtype, size):
    params = KINDS["gqa"]
    rows, keys, queries, cache, _ = make_case(params, MIXED)
    expected = reference.KERNELS.plan_attention(rows, keys)(queries, cache, params)
    ours = attend(build, params, rows, keys, queries / size, cache * size, dtype)
    assert worst_row_error(ours / size, expected) < MOST_ERRORS[dtype]


@pytest.mark.parametrize("fill", [1.0, -1.0, 0.0])
@pytest.mark.parametrize("dim", [2, 64, 256])
def test_the_largest_sums_of_integers_do_not_wrap_around(build, dim, fill):
    """Equal keys along the query make the largest scores, and equal weights on equal values the largest sums."""
    params = AttentionParams(1, 1, dim, 1 / dim, sinks=torch.tensor([5.0]))
    rows, keys, queries, cache, _ = make_case(params, [(1, 512), (30, 512)])
    queries.fill_(1), cache.fill_(fill)
    expected = reference.KERNELS.plan_attention(rows, keys)(queries, cache, params)
    torch.testing.assert_close(
        attend(build, params, rows, keys, queries, cache, torch.int16), expected, atol=1e-3, rtol=0
    )


def test_int16_is_more_exact_than_bfloat16_with_a_large_bias_in_a_few_channels_of_the_keys(build):
    params = KINDS["gqa"]
    rows, keys, queries, cache, _ = make_case(params, MIXED)
    cache[:, 0, :, :4] += 200
    plain = reference.KERNELS.plan_attention(rows, keys)
    expected = plain(queries, cache, params)
    ours, theirs = (
        attend(build, params, rows, keys, queries, cache, torch.int16),
        plain(queries, cache.bfloat16().float(), params),
    )
    assert worst_row_error(ours, expected) < worst_row_error(theirs, expected) / 4


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", MOST_ERRORS, ids=str)
def test_a_key_or_value_that_is_not_finite_spoils_its_own_row_and_no_other(build, dtype, bad):
    params = AttentionParams(1, 1, 32, 0.2)
    rows, keys, queries, cache, _ = make_case(params, [(1, 300), (1, 300), (1, 300)])
    for slot in range(2):
        cache[kv_indices(keys, 0, torch.tensor(slot), torch.tensor(7)), slot, 0, 5] = bad
    ours = attend(build, params, rows, keys, queries.abs(), cache, dtype)
    assert ours.flatten(1).isfinite().all(dim=1).tolist() == [False, False, True]
