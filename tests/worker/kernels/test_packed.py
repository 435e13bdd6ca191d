"""Quantised matmuls against the weights written out, and the adapter kernels against their reference."""

import numpy as np
import pytest
import torch

from octavo.protocol.config.tuning import Choice, Shape
from octavo.worker.kernels import reference
from octavo.worker.kernels.interface import FP4_GROUPS, Experts, LoraMapping, LoraTables, LoraTargets, Routing
from octavo.worker.kernels.tuned import TunedTiles
from octavo.worker.loader.matrices import PackedMatrix
from octavo.worker.lora.slots import tile_tokens
from octavo.worker.quantization.codes import pack
from octavo.worker.quantization.ggml import BLOCK_TYPES, decode
from support.back_ends import FAST_TYPED, kernels_named
from support.codes import KINDS, random_codes
from support.ggml_blocks import random_blocks
from support.triton_kernels import DEVICE, HALF_TYPES, triton_kernels


@pytest.fixture(params=["reference", "triton"])
def kernels(request):
    torch.manual_seed(0)
    return reference.KERNELS if request.param == "reference" else triton_kernels()


def assert_close(actual, expected):
    error = (actual.float() - expected).norm() / expected.norm()
    assert error < 3 * torch.finfo(actual.dtype).eps + 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=str)
@pytest.mark.parametrize("tokens", [1, 70, 260], ids=["one token", "two tiles", "large tiles"])
@pytest.mark.parametrize("kind", KINDS)
def test_multiply(kernels, kind, tokens, dtype):
    codes = random_codes(kind, 70, torch.arange(384) // FP4_GROUPS.get(kind, 128))
    x, bias = torch.randn(tokens, 384, device=DEVICE).to(dtype), torch.randn(70, device=DEVICE).to(dtype)
    assert_close(PackedMatrix(*pack([codes]), bias).multiply(kernels, x), x.float() @ codes.weights().T + bias)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("groups", "size", "reordered"),
    [
        (torch.zeros(128, dtype=torch.long), 128, False),
        (torch.arange(192, 384) // 128, 64, False),
        (torch.arange(5, 100) // 32, 16, True),
        (torch.arange(256) % 2, 128, True),
    ],
    ids=["by channel", "a share that cuts a group", "a ragged share", "act-order"],
)
def test_any_grouping_of_inputs_is_packed_without_loss(kernels, kind, groups, size, reordered):
    codes, x = random_codes(kind, 9, groups), torch.randn(2, len(groups), device=DEVICE)
    packed, order = pack([codes], padded_rows=12)
    assert (packed.group, order is not None) == (size, reordered)
    expected = torch.nn.functional.pad(x @ codes.weights().T, (0, 3))
    assert_close(PackedMatrix(packed, order, None).multiply(kernels, x), expected)


@pytest.mark.parametrize("kind", ["4 bits", "fp8", "mxfp4", "nvfp4"])
def test_packed_experts(kernels, kind):
    up, down = random_codes(kind, 3 * 64, torch.arange(64) // 32), random_codes(kind, 3 * 64, torch.arange(32) // 32)
    x, routes = torch.randn(5, 64, device=DEVICE), kernels.route(torch.randn(5, 3, device=DEVICE), Routing(2))
    expected = reference.KERNELS.mix_experts(x, routes, Experts(3, up.weights(), down.weights(), "silu"))
    assert_close(kernels.mix_experts(x, routes, Experts(3, pack([up])[0], pack([down])[0], "silu")), expected)


def packed_blocks(type_name, rows, columns):
    """Those columns of random blocks, packed, and the weights that the `gguf` library reads in them."""
    blocks, weights = random_blocks(type_name, rows, 768)
    return pack([decode(blocks, type_name, columns, DEVICE)])[0], weights[:, columns.start : columns.stop].to(DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=str)
@pytest.mark.parametrize(
    "columns", [range(512), range(192, 320), range(240, 288)], ids=["whole", "cut super-blocks", "cut groups"]
)
@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_multiply_by_ggml_blocks(kernels, type_name, columns, dtype):
    packed, weights = packed_blocks(type_name, 21, columns)
    x, bias = torch.randn(3, len(columns), device=DEVICE).to(dtype), torch.randn(21, device=DEVICE).to(dtype) / 10
    assert_close(kernels.multiply_packed(x, packed, bias), x.float() @ weights.T + bias)


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_experts_in_ggml_blocks(kernels, type_name):
    (up, up_weights), (down, down_weights) = (
        packed_blocks(type_name, 2 * 128, columns) for columns in (range(128, 256), range(64, 128))
    )
    x, routes = torch.randn(3, 128, device=DEVICE), torch.tensor([[1, 0.5], [1, 1], [1, 2]], device=DEVICE)
    expected = reference.KERNELS.mix_experts(x, routes, Experts(2, up_weights, down_weights, "silu"))
    assert_close(kernels.mix_experts(x, routes, Experts(2, up, down, "silu")), expected)


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, *KINDS])
def test_an_embedding_is_exact_and_another_ranks_ids_give_zeros(kernels, kind):
    if kind in KINDS:
        codes = random_codes(kind, 20, torch.arange(256) // FP4_GROUPS.get(kind, 128))
        table, weights = pack([codes])[0], codes.weights()
    else:
        table, weights = packed_blocks(kind, 20, range(256))
    ids = torch.randperm(20, device=DEVICE).int()
    exactly = {"atol": 0, "rtol": 2e-7 if kind == "nvfp4" else 0}  # its two scales may be multiplied in either order
    torch.testing.assert_close(kernels.embed_packed(table, ids, torch.float32, None), weights[ids], **exactly)
    shard = kernels.embed_packed(table, ids.new_tensor([99, 100, 119, 120]), torch.float32, 100)
    torch.testing.assert_close(shard, torch.nn.functional.pad(weights[[0, 19]], (0, 0, 1, 1)), **exactly)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q5_K"])
def test_a_layer_that_tuning_leaves_to_torch_is_unpacked_for_it(type_name):
    triton_kernels()
    from octavo.worker.kernels.triton.packed import multiply

    (packed, weights), x = packed_blocks(type_name, 70, range(256)), torch.randn(2, 256, device=DEVICE)
    tiles = TunedTiles([Choice(Shape("packed", packed.format, 70, 256, (32,)), 16, ())])
    assert torch.equal(multiply(x, packed, None, tiles), torch.nn.functional.linear(x, weights))


@pytest.mark.parametrize(("name", "dtype"), FAST_TYPED, ids=str)
@pytest.mark.parametrize("layer", ["linear", "embedding"])
def test_adapters_of_mixed_ranks_beside_tokens_with_none(layer, name, dtype):
    torch.manual_seed(0)
    # For each slot's targets: the rank, and where A, B and the vectors start. The first target is another layer's.
    places = [
        [[9, 0, 0, 0], [5, 0, 4000, -1], [0, 0, 0, 0], [20, 5008, 17008, 24000]],
        [[0, 0, 0, 0], [16, 16, 9616, 12000], [1, 13008, 14000, -1], [0, 0, 0, 0]],
    ]
    weights = (torch.randn(2, 25008, device=DEVICE) / 10).to(dtype)
    tables = LoraTables(weights, torch.tensor(places, dtype=torch.int32, device=DEVICE), 20)
    slots = np.array([1, -1, *[0] * 19, 1, -1], np.int32)
    mapping = LoraMapping(slots, *(torch.from_numpy(part).to(DEVICE) for part in tile_tokens(slots)))
    x, targets = torch.randn(len(slots), 600, device=DEVICE).to(dtype), LoraTargets(1, (0, 40, 56, 356))
    if layer == "embedding":
        x, targets = torch.randint(600, (len(slots),), dtype=torch.int32, device=DEVICE), LoraTargets(3, (0, 300))
    before = torch.randn(len(slots), targets.bounds[-1], device=DEVICE).to(dtype)
    expected, actual = before.clone(), before.clone()
    reference.KERNELS.plan_adapters(tables, mapping)(x, expected, targets)
    kernels_named(name).plan_adapters(tables, mapping)(x, actual, targets)
    assert_close(actual, expected.float())
    assert torch.equal(actual[slots < 0], before[slots < 0])
    assert not torch.allclose(actual[2], before[2])
