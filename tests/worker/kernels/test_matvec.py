"""The one-launch linear layer against its twin."""

import pytest
import torch

from octavo.worker.kernels import cards
from octavo.worker.kernels.interface import FEW_TOKENS, Norm, Weights
from octavo.worker.kernels.twins import fp8, matvec
from support.fused import DEVICE, HALF_TYPES, OVERLAP, fused_kernels

# Inputs, outputs, and the stages. No size is a multiple of a tile's.
LAYERS = {
    "bare": (24, 5, set()),
    "normed and gated": (1100, 19, {"rms", "silu", "gated"}),
    "with a residual": (300, 35, {"bias", "residual"}),
    "after a LayerNorm": (72, 17, {"layer norm", "bias", "gelu"}),
    "fp8": (272, 9, {"rms", "bias", "gelu_tanh", "gated", "fp8"}),
}


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=str)
@pytest.mark.parametrize("tokens", [1, 3, FEW_TOKENS])
@pytest.mark.parametrize("name", LAYERS)
def test_each_stage_folds_in(name, tokens, dtype):
    def randn(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    torch.manual_seed(0)
    (inputs, outputs, stages), multiply = LAYERS[name], fused_kernels("matvec", *OVERLAP).multiply_few
    if "fp8" in stages and 0 < cards.capability(DEVICE) < cards.ADA:
        pytest.skip("needs a card with FP8")
    rows = outputs * (1 + (gated := "gated" in stages))
    values, scales = randn(rows, inputs) / inputs**0.5, None
    if "fp8" in stages:
        values, scales = fp8.round_rows(values)
    weights = Weights(values, None if scales is None else scales.flatten(), randn(rows) if "bias" in stages else None)
    # Before it is normed, the stream may be near the end of float16's reach.
    x, norm = randn(tokens, inputs), None
    if stages & {"rms", "layer norm"}:
        x, norm = x * 1e4, Norm(randn(inputs), randn(inputs) if "layer norm" in stages else None, 1e-6)
    activation = next(iter(stages & {"silu", "gelu", "gelu_tanh"}), None)
    # The row after the last must be left alone.
    ours = randn(tokens + 1, outputs)
    theirs, adds = ours.clone(), "residual" in stages
    actual = multiply(x, weights, norm, activation, gated, ours[:tokens] if adds else None)
    expected = matvec.multiply_few(x, weights, norm, activation, gated, theirs[:tokens] if adds else None)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close((actual, ours), (expected, theirs), atol=tolerance, rtol=tolerance)
