"""Routing and mixing on every fast back end, against their references."""

import pytest
import torch

from octavo.worker.kernels import reference
from octavo.worker.kernels.cpu.library import open_library
from octavo.worker.kernels.interface import ClampedSwiGLU, Experts, Routing
from octavo.worker.loader.layouts import Layout, PanelLayout
from support.back_ends import BUILDS, FAST_TYPED, kernels_named
from support.triton_kernels import DEVICE

pytestmark = pytest.mark.parametrize(("name", "dtype"), FAST_TYPED, ids=str)

ROUTINGS = {
    "softmax": {},
    "not renormalised": {"renormalize": False, "scale": 1.5},
    "sigmoid": {"sigmoid": True, "eps": 0.1, "correction_bias": True},
    "groups": {"sigmoid": True, "groups": 3, "top_groups": 2, "correction_bias": True, "scale": 2.5},
    "a scale for each expert": {"groups": 7, "top_groups": 2, "expert_scales": True},
}


def randn(*shape, dtype=torch.float32, spread=1.0):
    return (torch.randn(shape, device=DEVICE) * spread).to(dtype)


def assert_close(actual, expected):
    assert (actual.float() - expected).norm() < (4 * torch.finfo(actual.dtype).eps + 1e-6) * expected.norm()


@pytest.mark.parametrize("kind", ROUTINGS)
def test_route(kind, name, dtype):
    torch.manual_seed(0)
    vectors = {key: randn(21, spread=0.3) for key in ("correction_bias", "expert_scales") if key in ROUTINGS[kind]}
    routing = Routing(4, **ROUTINGS[kind] | vectors)
    # All different, since either of two experts that tie would be right.
    logits = (randn(5, 21).argsort() / 4 - 3).to(dtype)
    logits[0] = torch.nan
    routes, expected = kernels_named(name).route(logits, routing), reference.KERNELS.route(logits, routing)
    torch.testing.assert_close(routes[1:], expected[1:])
    assert len(set(routes[0, :4].tolist()) & set(range(21))) == 4 and routes[0, 4:].isnan().all()


@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "activation", "gated", "biased", "addends"),
    [
        (1, 8, 2, "silu", True, False, 0),
        (9, 5, 3, "relu2", False, False, 2),
        (16, 4, 2, ClampedSwiGLU(1.7, 0.8), True, True, 1),
        (90, 3, 2, "gelu_tanh", True, True, 3),
    ],
)
def test_mix_experts(tokens, count, top_k, activation, gated, biased, addends, name, dtype):
    torch.manual_seed(0)
    shapes = (((1 + gated) * 40, 72), (72, 40))
    matrices = [randn(count * rows, inputs, dtype=dtype, spread=0.125) for rows, inputs in shapes]
    biases = [randn(len(one), dtype=dtype) for one in matrices if biased]
    layout = PanelLayout(open_library(name), dtype, False) if name in BUILDS else Layout(DEVICE, dtype)
    experts = Experts(count, *(layout.experts(one.chunk(count), count) for one in matrices), activation, gated, *biases)
    wide = Experts(count, *(one.float() for one in matrices), activation, gated, *biases)
    x, routes = randn(tokens, 72, dtype=dtype), reference.KERNELS.route(randn(tokens, count), Routing(top_k))
    others = [randn(tokens, width, dtype=dtype) for width in (72, 72, 1)[:addends]]
    expected = reference.KERNELS.mix_experts(x.float(), routes, wide, *others)
    assert_close(kernels_named(name).mix_experts(x, routes, experts, *others), expected)
    if tokens > 1:
        routes[0, top_k:] = torch.nan
        spoiled = kernels_named(name).mix_experts(x, routes, experts, *others)
        assert spoiled[0].isnan().all()
        assert_close(spoiled[1:], expected[1:])
