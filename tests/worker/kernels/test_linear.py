"""The one-launch linear layer against its reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from octavo.worker.doctor.layers import random_packed
from octavo.worker.kernels import cards
from octavo.worker.kernels.accuracy import RandomInputs
from octavo.worker.kernels.interface import FP8, NIBBLES, Norm, Weights
from octavo.worker.kernels.reference import fp8, linear, nibbles
from octavo.worker.kernels.reference.packed import unpack
from support.triton_kernels import DEVICE, HALF_TYPES, triton_kernels

# Inputs, outputs, and the stages. No count of outputs is a multiple of a tile's.
LAYERS = {
    "bare": (24, 5, set()),
    "normed and gated": (1100, 19, {"rms", "silu", "gated"}),
    "with a residual": (300, 35, {"bias", "residual"}),
    "after a LayerNorm": (72, 17, {"layer norm", "bias", "gelu"}),
    "split": (1024, 21, {"rms", "bias", "residual"}),
    "nibbles": (512, 37, {"rms", "silu", "gated", "nibbles"}),
    "nibbles in groups of 32": (512, 9, {"residual", "nibbles", 32}),
    "nibbles in groups of 64": (512, 9, {"nibbles", 64}),
    "fp8": (272, 9, {"rms", "bias", "gelu_tanh", "gated", "fp8"}),
}
# By the tokens that each is tried on.
TILES = {
    1: {"tokens": 1, "rows": 2, "inputs": 1024},
    3: {"tokens": 16, "rows": 16, "inputs": 256, "stages": 3, "folds_norm": True},
    19: {"tokens": 16, "rows": 32, "inputs": 256, "stages": 3, "splits": 4, "ahead_bytes": 512, "late": True},
    70: {"tokens": 64, "rows": 64, "inputs": 256, "stages": 3, "splits": 2, "bulk": True},
}


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("tokens", TILES)
@pytest.mark.parametrize("name", LAYERS)
def test_each_stage_folds_in(name, tokens, dtype):
    def randn(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    torch.manual_seed(0)
    (inputs, outputs, stages), multiply = LAYERS[name], triton_kernels().multiply_few
    if "fp8" in stages and 0 < cards.capability(DEVICE) < cards.ADA:
        pytest.skip("needs a card with FP8")
    rows = outputs * (1 + (gated := "gated" in stages))
    values, scales = randn(rows, inputs) / inputs**0.5, None
    if "fp8" in stages:
        values, scales = fp8.round_rows(values)
    weights = Weights(values, None if scales is None else scales.flatten(), randn(rows) if "bias" in stages else None)
    if "nibbles" in stages:
        packed = random_packed(RandomInputs(DEVICE, dtype), "int4", rows, inputs, min(stages & {32, 64}, default=128))
        weights = nibbles.repack(packed, None, dtype)
        for unpacked in (nibbles.unpack(weights), triton_kernels().unpack_nibbles(weights)):
            torch.testing.assert_close(
                unpacked, unpack(packed, slice(None)).to(dtype), atol=0, rtol=torch.finfo(dtype).eps * 2
            )
    # Before it is normed, the stream may be near the end of float16's range.
    x, norm = randn(tokens, inputs), None
    if stages & {"rms", "layer norm"}:
        x, norm = x * 1e4, Norm(randn(inputs), randn(inputs) if "layer norm" in stages else None, 1e-6)
    activation = next(iter(stages & {"silu", "gelu", "gelu_tanh"}), None)
    # The row after the last must be left alone.
    ours = randn(tokens + 1, outputs)
    theirs, adds = ours.clone(), "residual" in stages
    from octavo.worker.kernels.triton.tiles import Tile

    sizes = TILES[19 if "nibbles" in stages else tokens]
    tile = Tile(**sizes).fitted(tokens, rows, inputs, weights.values.dtype)
    actual = multiply(x, weights, norm, activation, gated, ours[:tokens] if adds else None, tile=tile)
    expected = linear.multiply_few(x, weights, norm, activation, gated, theirs[:tokens] if adds else None)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close((actual, ours), (expected, theirs), atol=tolerance, rtol=tolerance)


@given(st.integers(1, 300), st.integers(1, 300_000), st.integers(1, 200), st.sampled_from([1, 8, 256]), st.data())
def test_the_tile_of_any_layer_keeps_to_its_memory(tokens, rows, runs, run, data):
    triton_kernels()
    from octavo.worker.kernels.triton.tiles import MOST_SPLIT_TILES, choose_tile

    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, FP8, *[NIBBLES] * (run == 256)]))
    tile, row_bytes = (
        choose_tile(tokens, rows, runs * run, dtype),
        runs * run * (0.5 if dtype == NIBBLES else dtype.itemsize),
    )
    if tile is None:
        assert tokens > 1
        return
    assert tile.tokens > 1 or tokens == 1
    assert tile.splits <= tile.most_splits and tile.ahead_bytes * tile.splits <= row_bytes
    assert row_bytes % 16 == 0 or not (tile.bulk or tile.ahead_bytes)
    if tile.splits > 1:
        assert runs * run % (tile.splits * tile.inputs) == 0
        assert -(-tokens // tile.tokens) * -(-rows // tile.rows) <= MOST_SPLIT_TILES
