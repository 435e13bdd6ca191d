"""Each small kernel against its twin. The twins meet `transformers` in the model tests."""

import copy

import numpy as np
import pytest
import torch

from octavo.worker.kernels import twins
from octavo.worker.kernels.interface import Ancestry, AttentionRule, Experts, Norm, Rows, SlotTables
from support.back_ends import BACK_ENDS, FAST_TYPED, kernels_named
from support.fused import DEVICE


@pytest.fixture(params=FAST_TYPED, ids=str)
def typed(request):
    return request.param


@pytest.fixture
def kernels(typed):
    return kernels_named(typed[0])


@pytest.fixture
def randn(typed):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=DEVICE).to(typed[1])


def assert_close(actual, expected):
    tolerance = 1e-5 if expected.dtype == torch.float32 else 4 * torch.finfo(expected.dtype).eps
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("width", [24, 576, 4096])
@pytest.mark.parametrize("has_bias", [False, True])
def test_normalize(kernels, randn, width, has_bias):
    x, norm = randn(3, width) * 3 + 1, Norm(randn(width), randn(width) if has_bias else None, 1e-5)
    assert_close(kernels.normalize(x, norm), twins.KERNELS.normalize(x, norm))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activate(kernels, randn, activation, gated):
    x = randn(3, 2200) * 2
    assert_close(kernels.activate(x, activation, gated), twins.KERNELS.activate(x, activation, gated))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (20, 1, 24)])
@pytest.mark.parametrize(("rope", "normed"), [(0, False), (1, False), (1, True), (0.25, False)])
def test_rotate_and_store(kernels, randn, heads, kv_heads, dim, rope, normed):
    rule, qkv, cache = (
        AttentionRule(heads, kv_heads, dim, 1.0),
        randn(5, (heads + 2 * kv_heads) * dim),
        randn(9, 2, kv_heads, dim),
    )
    cos, sin = (angles := randn(5, int(dim * rope) // 2).float()).cos(), angles.sin()
    turns = torch.stack([cos, cos, -sin, sin], 1).view(5, 2, -1) if rope else None
    norms = (Norm(randn(dim), None, 1e-6), Norm(randn(dim), None, 1e-6)) if normed else None
    cells, twin_cache = torch.tensor([7, 0, 3, 4, 8], device=DEVICE), cache.clone()
    expected = twins.KERNELS.rotate_and_store(qkv.clone(), rule, turns, norms, twin_cache, cells)
    assert_close(kernels.rotate_and_store(qkv, rule, turns, norms, cache, cells), expected)
    assert_close(cache, twin_cache)


def test_a_float32_gain_serves_any_type(kernels, randn):
    x, norm = randn(3, 40), Norm(randn(40).float() / 1000 + 1, None, 1e-6)
    assert_close(kernels.normalize(x, norm), twins.KERNELS.normalize(x, norm))


@pytest.mark.parametrize(
    ("tokens", "count", "per_token", "renormalize"), [(1, 8, 2, True), (9, 5, 3, False), (90, 3, 2, True)]
)
def test_mix_experts(kernels, randn, tokens, count, per_token, renormalize):
    experts = Experts(randn(count * 2 * 40, 72) / 8, randn(count * 72, 40) / 8, "silu", per_token, renormalize)
    # Distinct whole numbers, since either of two experts that tie would be right.
    x, logits = randn(tokens, 72), torch.rand(tokens, count, device=DEVICE).argsort().to(experts.up.dtype)
    expected = twins.KERNELS.mix_experts(x, logits, experts)
    assert_close(kernels.mix_experts(x, logits, experts), expected)
    logits[0] = torch.nan
    spoiled = kernels.mix_experts(x, logits, experts)
    assert spoiled[0].isnan().all()
    assert_close(spoiled[1:], expected[1:])


@pytest.mark.parametrize("name", BACK_ENDS[1:])
def test_advance_and_record(name):
    kernels = kernels_named(name)

    def ints(values):
        return torch.as_tensor(values).to(DEVICE, torch.int32)

    tokens, pages = ints(torch.randint(1, 99, (4, 800))), ints(torch.randperm(200).view(4, 50))
    ours = SlotTables(tokens, ints([17, 0, 40, 0]), ints([0] * 4), pages, 16, Ancestry(ints([0] * 4), tokens * 0))
    theirs, counts = copy.deepcopy(ours), np.array([1, 700, 2, 1, 1], np.int32)
    rows = Rows(ints([2, 1, 0, 3, 3]), ints([0, *counts.cumsum()]), 1, counts, counts)
    actual, expected = kernels.advance(ours, rows), twins.KERNELS.advance(theirs, rows)
    torch.testing.assert_close(vars(actual), vars(expected))
    assert ours.lengths.tolist() == theirs.lengths.tolist() == [19, 700, 41, 0]
    torch.testing.assert_close(ours.ancestry.pages, theirs.ancestry.pages)

    chosen = ints([[123, 1], [124, 0], [-1, 1], [125, 0], [126, 0]])
    kernels.record(ours, rows.slots, chosen)
    twins.KERNELS.record(theirs, rows.slots, chosen)
    torch.testing.assert_close(ours.tokens, theirs.tokens)
    assert (ours.tokens[2, 41], ours.tokens[0, 19]) == (123, 0)
