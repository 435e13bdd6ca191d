"""Each back end's latent and sparse attention against the textbook form, written out for one token at a time."""

import functools

import pytest
import torch

from octavo.worker.kernels import reference
from octavo.worker.kernels.accuracy import RandomInputs
from octavo.worker.kernels.interface import (
    FP8,
    AttentionParams,
    HeadTransform,
    KeyBudget,
    LatentShape,
    Norm,
    UpProjection,
)
from octavo.worker.loader.layouts import PanelLayout
from support.back_ends import BACK_ENDS, BUILDS, kernels_named, threaded_library
from support.triton_kernels import DEVICE, reference_varlen

# Nothing is a power of two, and the heads fill more than one tile.
LATENT = AttentionParams(18, 18, 24, 0.3, latent=LatentShape(40, 8, 12))
INDEXER = AttentionParams(3, 1, 24, 1.0)
# (queries, keys) for each row. The first three decode, one of them several tokens at once.
MIXED = [(1, 1), (1, 300), (2, 44), (9, 9), (5, 38)]
TYPED = [*((name, torch.float32, None) for name in BACK_ENDS), ("triton", torch.float16, FP8)]
TYPED += [("reference", torch.float32, FP8)]


def each_tokens_keys(rows, keys):
    """For each token, the rows of the cache that hold its sequence up to itself."""
    held = []
    for slot, (count, length) in enumerate(zip(rows.counts.tolist(), rows.length_bounds.tolist(), strict=True)):
        forks, owners = keys.indirection.starts[slot], keys.indirection.slots[slot]
        own = [int(keys.pages[0, owners[at] if at >= forks else slot, at // 16]) * 16 + at % 16 for at in range(length)]
        held += [own[: last + 1] for last in range(length - count, length)]
    return held


def spoiled_elsewhere(cache, held, dtype):
    """The cache, with NaN in every row that no sequence owns."""
    unowned = sorted(set(range(len(cache))).difference(*held))
    return cache.index_fill(0, torch.tensor(unowned, device=DEVICE), torch.nan).to(dtype or cache.dtype)


def as_selected(lists, width):
    return torch.tensor([[*own, *[-1] * (width - len(own))] for own in lists], dtype=torch.int32, device=DEVICE)


def check_latent(name, dtype, cache_dtype, sparse=False, plan_attention=None, shapes=MIXED):
    rows, keys, queries, cache, *up = RandomInputs(DEVICE, dtype).latent_attention(LATENT, shapes, True, None)
    held, kernels, expected = each_tokens_keys(rows, keys), kernels_named(name), []
    cache, seen = spoiled_elsewhere(cache, held, cache_dtype), [range(0, len(own), 2 if sparse else 1) for own in held]
    for q, own, positions in zip(queries.double().unflatten(1, (18, -1)), held, seen, strict=True):
        latents, rotated = cache.double()[[own[at] for at in positions], 0, 0].split([40, 8], dim=1)
        k = torch.cat([latents @ up[0].double(), rotated.expand(18, -1, -1)], dim=2)
        expected.append(((q[:, None] @ k.mT * LATENT.scale).softmax(-1) @ (latents @ up[1].double().mT)).flatten())
    if name in BUILDS:
        up = map(PanelLayout(threaded_library(name), dtype, False).by_head, up)
    plan, selected = (plan_attention or kernels.plan_attention)(rows, keys), as_selected(seen, 151) if sparse else None
    ours = kernels.attend_latent(plan, queries, cache, LATENT, UpProjection(*up), selected)
    torch.testing.assert_close(ours.double(), torch.stack(expected), atol=2e-5 if dtype.itemsize == 4 else 1e-2, rtol=0)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("name", "dtype", "cache_dtype"), TYPED, ids=str)
def test_latent_attention_equals_attention_over_the_expanded_keys(name, dtype, cache_dtype, sparse):
    check_latent(name, dtype, cache_dtype, sparse)


@pytest.mark.parametrize("name", BACK_ENDS[1:])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_lone_row_is_split_along_its_keys(name, sparse):
    check_latent(name, torch.float32, None, sparse, shapes=[(1, 300)])


@pytest.mark.parametrize(("shapes", "calls"), [([(1, 40), (30, 30), (20, 22)], 5), ([(4, 60)], 0)])
def test_only_a_prefill_with_many_queries_for_each_key_is_expanded_a_few_heads_at_a_time(shapes, calls, monkeypatch):
    kernels_named("triton")
    from octavo.worker.kernels.triton import flash, latent

    monkeypatch.setattr(latent, "MOST_GATHERED_KEYS", 4 * 52)
    heads, plain = [], flash.from_torch if DEVICE.type == "cuda" else reference_varlen
    plan = functools.partial(flash.FlashPrefill, lambda q, *rest: heads.append(q.shape[1]) or plain(q, *rest))
    check_latent("triton", torch.float16, None, plan_attention=plan, shapes=shapes)
    assert heads == [4, 4, 4, 4, 2][:calls]


@pytest.mark.parametrize(("name", "dtype", "cache_dtype"), TYPED, ids=str)
def test_sparse_attention_over_keys_and_values_sees_only_the_selected(name, dtype, cache_dtype):
    params, kernels = AttentionParams(6, 2, 24, 0.3), kernels_named(name)
    rows, keys, queries, cache = RandomInputs(DEVICE, dtype).attention(params, MIXED, True, None)
    held, expected = [own[::2] for own in each_tokens_keys(rows, keys)], []
    cache = spoiled_elsewhere(cache, held, cache_dtype)
    for q, own in zip(queries.double(), held, strict=True):
        k, v = cache.double()[own].repeat_interleave(3, dim=2).permute(1, 2, 0, 3)
        expected.append(((q[:, None] @ k.mT * params.scale).softmax(-1) @ v)[:, 0])
    selected = as_selected([range(0, 2 * len(own), 2) for own in held], 151)
    ours = kernels.attend_selected(kernels.plan_attention(rows, keys), queries, cache, params, selected)
    torch.testing.assert_close(ours.double(), torch.stack(expected), atol=2e-5 if dtype.itemsize == 4 else 4e-3, rtol=0)


@pytest.mark.parametrize("budget", [KeyBudget(7), KeyBudget(6, 3)], ids=str)
@pytest.mark.parametrize(("name", "dtype", "cache_dtype"), TYPED, ids=str)
def test_the_best_groups_are_selected_and_a_tie_goes_to_the_earlier(name, dtype, cache_dtype, budget, monkeypatch):
    """Whole numbers make many ties. Small bounds make the work come in several pieces and blocks."""
    rand, kernels, group = RandomInputs(DEVICE, dtype), kernels_named(name), budget.group
    monkeypatch.setattr(reference.sparse, "_PIECE_VALUES", 200)
    if name == "triton":
        monkeypatch.setattr("octavo.worker.kernels.triton.indexer.MOST_SCORES", 1500)
        monkeypatch.setattr("octavo.worker.kernels.triton.indexer._RANKED_BLOCK", 128)
    rows, keys, queries, cache = rand.attention(INDEXER, MIXED, True, None)
    held, expected, queries = each_tokens_keys(rows, keys), [], queries.mul(0.6).round()
    cache = spoiled_elsewhere(cache[:, :1].mul(0.6).round().contiguous(), held, cache_dtype)
    weights = rand.floats(len(queries), 3).round() if group == 1 else None
    for token, own in enumerate(held):
        by_head = (queries[token].double() @ cache.double()[own[group - 1 :: group], 0, 0].T).relu()
        scores = (by_head.sum(0) if weights is None else weights[token].double() @ by_head).tolist()
        best = sorted(range(len(scores)), key=lambda one: -scores[one])[: budget.tokens // group]
        expected.append([at for at in range(len(own)) if at // group in best or at // group == len(scores)])
    ours = kernels.select_keys(kernels.plan_attention(rows, keys), queries.flatten(1), weights, cache, INDEXER, budget)
    assert ours.int().tolist() == as_selected(expected, budget.width).tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BACK_ENDS)
def test_scores_that_overflowed_still_select_only_keys_that_exist(name):
    rand, kernels = RandomInputs(DEVICE, torch.float32), kernels_named(name)
    rows, keys, queries, cache = rand.attention(INDEXER, [(1, 90)], False, None)
    cache, weights = cache[:, :1].contiguous(), rand.floats(1, 3)
    cache[::3], cache[1::5] = torch.nan, torch.inf
    plan = kernels.plan_attention(rows, keys)
    [selected] = kernels.select_keys(plan, queries.flatten(1), weights, cache, INDEXER, KeyBudget(9)).int().tolist()
    assert len(set(selected)) == 9 and set(selected) <= set(range(90))


@pytest.mark.parametrize(("name", "dtype", "cache_dtype"), TYPED, ids=str)
def test_a_groups_last_key_becomes_its_mean_rotated_at_its_start(name, dtype, cache_dtype):
    rand, kernels = RandomInputs(DEVICE, dtype), kernels_named(name)
    rows, keys, queries, cache = rand.attention(INDEXER, [(1, 1), (1, 300), (2, 46), (9, 9), (5, 23)], True, None)
    keys.indirection.slots[1, 299], keys.indirection.slots[2, 44:] = 1, 2  # a sequence writes only its own pages
    cache, gain, angles = cache[:, :1].contiguous().to(cache_dtype or dtype), rand.floats(24), rand.float32(300, 4)
    expected = cache.double()
    for own in (own for own in each_tokens_keys(rows, keys) if len(own) % 3 == 0):
        key = torch.rms_norm(cache.double()[own[-3:], 0, 0].mean(0), [24], gain.double(), 1e-6)
        turned = torch.complex(key[:4], key[4:8]) * (1j * angles[len(own) - 3].double()).exp()
        expected[own[-1]] = torch.cat([turned.real, turned.imag, key[8:]])
    table = torch.cat([angles.cos(), angles.cos(), -angles.sin(), angles.sin()], dim=1)
    transform = HeadTransform(24, Norm(gain, None, 1e-6), 0)
    kernels.pool_keys(kernels.plan_attention(rows, keys), queries, cache, INDEXER, transform, table, 3)
    torch.testing.assert_close(
        cache.double(), expected, atol=2e-3 if cache_dtype else 1e-5, rtol=0.07 if cache_dtype else 0
    )
