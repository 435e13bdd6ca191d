"""Each small kernel against its reference. The references meet `transformers` in the model tests."""

import copy

import numpy as np
import pytest
import torch

from octavo.worker.kernels import reference
from octavo.worker.kernels.interface import AttentionParams, CacheIndirection, GatedNorm, Norm, Rows, SlotTables
from support.back_ends import BACK_ENDS, FAST_TYPED, kernels_named
from support.triton_kernels import DEVICE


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
    assert_close(kernels.normalize(x, norm), reference.KERNELS.normalize(x, norm))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu", "relu2"])
@pytest.mark.parametrize("gated", [False, True])
def test_activate(kernels, randn, activation, gated):
    x = randn(3, 2200) * 2
    assert_close(kernels.activate(x, activation, gated), reference.KERNELS.activate(x, activation, gated))


@pytest.mark.parametrize(
    ("activation", "group", "before_gate"),
    [("sigmoid", 0, False), ("identity", 0, False), ("silu", 20, True), ("silu", 550, False), ("silu", 1100, False)],
)
def test_gate(kernels, randn, activation, group, before_gate):
    x, gates = randn(3, 2200).split(1100, dim=1)
    norm = GatedNorm(randn(1100).float(), group, 1e-5, before_gate) if group else None
    assert_close(kernels.gate(x, gates, activation, norm), reference.KERNELS.gate(x, gates, activation, norm))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (20, 1, 24)])
@pytest.mark.parametrize(("rope", "normed"), [(0, False), (1, False), (1, True), (0.25, False)])
def test_rotate_and_store(kernels, randn, heads, kv_heads, dim, rope, normed):
    params, qkv, cache = (
        AttentionParams(heads, kv_heads, dim, 1.0, page_table=1),
        randn(5, (heads + 2 * kv_heads) * dim),
        randn(9, 2, kv_heads, dim),
    )
    cos, sin = (angles := randn(5, int(dim * rope) // 2).float()).cos(), angles.sin()
    cos_sin = torch.cat([cos, cos, -sin, sin], 1) if rope else None
    norms = (Norm(randn(dim), None, 1e-6), Norm(randn(dim), None, 1e-6)) if normed else None
    slot_mapping, expected_cache = torch.tensor([[1, 2, 5, 6, 0], [7, 0, 3, 4, 8]], device=DEVICE), cache.clone()
    expected = reference.KERNELS.rotate_and_store(qkv.clone(), params, cos_sin, norms, expected_cache, slot_mapping)
    assert_close(kernels.rotate_and_store(qkv, params, cos_sin, norms, cache, slot_mapping), expected)
    assert_close(cache, expected_cache)


@pytest.mark.parametrize("kv_heads", [0, 2])
def test_rotate_and_store_may_scale_the_queries_norm_the_values_or_have_no_kv(kernels, randn, kv_heads):
    params, cache = AttentionParams(4, kv_heads, 24, 1.0, norms_values=True), randn(9, 2, 2, 24)
    cos, sin = (angles := randn(3, 6).float()).cos(), angles.sin()
    qkv, norm = randn(3, (4 + 2 * kv_heads) * 24), Norm(randn(24), None, 1e-6)
    given = (params, torch.cat([cos, cos, -sin, sin, 1 + cos[:, :1] / 2], 1), (norm, norm))
    slot_mapping, expected_cache = torch.tensor([[7, 0, 3]], device=DEVICE), cache.clone()
    expected = reference.KERNELS.rotate_and_store(qkv.clone(), *given, expected_cache, slot_mapping)
    assert_close(kernels.rotate_and_store(qkv, *given, cache, slot_mapping), expected)
    assert_close(cache, expected_cache)


@pytest.mark.parametrize(("size", "is_scaled"), [(600, False), (20, True)])
def test_add_normalized(kernels, randn, size, is_scaled):
    residual, x, norm = randn(3, 600), randn(3, 600) * 3, Norm(randn(size), None, 1e-5)
    scale = torch.tensor([0.7], device=DEVICE) if is_scaled else None
    expected = reference.KERNELS.add_normalized(residual.clone(), x, norm, scale)
    assert_close(kernels.add_normalized(residual, x, norm, scale), expected)


@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_rescale(kernels, randn, softcap):
    expected = reference.KERNELS.rescale((x := randn(3, 1100)).clone(), 20.0, softcap)
    assert_close(kernels.rescale(x, 20.0, softcap), expected)


def test_a_float32_gain_serves_any_type(kernels, randn):
    x, norm = randn(3, 40), Norm(randn(40).float() / 1000 + 1, None, 1e-6)
    assert_close(kernels.normalize(x, norm), reference.KERNELS.normalize(x, norm))


@pytest.mark.parametrize("name", BACK_ENDS[1:])
def test_advance_and_record(name):
    kernels = kernels_named(name)

    def ints(values):
        return torch.as_tensor(values).to(DEVICE, torch.int32)

    tokens, pages = ints(torch.randint(1, 99, (4, 800))), ints(torch.randperm(600).view(3, 4, 50))
    indirection = CacheIndirection(ints([0] * 4), tokens * 0)
    ours = SlotTables(tokens, ints([17, 0, 40, 0]), ints([0] * 4), pages, 16, indirection, ints([-9, 0, 30, 0]))
    theirs, counts = copy.deepcopy(ours), np.array([1, 700, 2, 1, 1], np.int32)
    rows = Rows(ints([2, 1, 0, 3, 3]), ints([0, *counts.cumsum()]), 1, counts, counts)
    actual, expected = kernels.advance(ours, rows), reference.KERNELS.advance(theirs, rows)
    torch.testing.assert_close(vars(actual), vars(expected))
    assert actual.positions[[0, 1, 701]].tolist() == [70, 0, 8]
    assert ours.lengths.tolist() == theirs.lengths.tolist() == [19, 700, 41, 0]
    torch.testing.assert_close(ours.indirection.slots, theirs.indirection.slots)

    chosen = ints([[123, 1], [124, 0], [-1, 1], [125, 0], [126, 0]])
    kernels.record(ours, rows.slots, chosen)
    reference.KERNELS.record(theirs, rows.slots, chosen)
    torch.testing.assert_close(ours.tokens, theirs.tokens)
    assert (ours.tokens[2, 41], ours.tokens[0, 19]) == (123, 0)
