"""The CPU's matmul against torch's, for each format of weights and under each instruction set."""

from dataclasses import replace

import gguf
import pytest
import torch

from octavo.worker.kernels.cpu.kernels import cpu_kernels, multiply_panels
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.panels import FLOAT_FORMATS, Packer
from octavo.worker.quantization.codes import Codes, pack
from octavo.worker.quantization.ggml import BLOCK_TYPES, decode
from octavo.worker.quantization.rounding import round_to_int4, round_to_int8
from support.arm import SLOW_EMULATED
from support.back_ends import BUILDS, threaded_library
from support.codes import random_codes

CPU = torch.device("cpu")
# Every height of tile, and several blocks.
TOKENS = [*range(1, 15), 25, 700]
# For the edges of integer arithmetic, which each instruction set does in its own way.
on_arm_too = pytest.mark.parametrize("library", [*BUILDS, *SLOW_EMULATED], indirect=True)


@pytest.fixture(params=BUILDS)
def library(request):
    torch.manual_seed(0)
    return threaded_library(request.param)


def check(library, panels, weight, most_error=2e-6):
    bias = torch.randn(len(weight))
    for tokens in TOKENS:
        x = torch.randn(tokens, weight.shape[1] + 3)[:, 1:-2]
        expected = x.double() @ weight.double().T + bias
        errors = (multiply_panels(Launcher(library), x, panels, bias=bias) - expected).norm(dim=1)
        assert (errors < most_error * (expected.norm(dim=1) + weight.float().norm())).all(), tokens


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(1, 7), (33, 17), (70, 333), (2100, 16)], ids=str)
def test_floats_are_widened_exactly(library, dtype, shape):
    weight = torch.randn(shape[::-1]).to(dtype).T
    weight[0, 0] = 1e-6  # subnormal in float16
    panels = Packer(library).floats(weight, len(weight), dtype)
    assert panels.words[0].nbytes < (shape[1] + 16) * library.panel_outputs * dtype.itemsize
    check(library, panels, weight)


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, True), (8, True), (8, False)], ids=["4 bits", "8 bits", "fp8"])
@pytest.mark.parametrize("group", [16, 128])
def test_codes_are_widened_exactly(library, bits, has_zeros, group):
    values, zeros = (torch.randint(1 << bits, (70, size), dtype=torch.uint8) for size in (384, 384 // group))
    scales = ((1 + torch.rand(zeros.shape)) / (8 << bits)).half()
    if not has_zeros:  # all but the two codes of NaN
        values, zeros = torch.where(values % 128 == 127, 1, values), None
    codes = Codes(values, scales, zeros, torch.arange(384) // group, bits)
    check(library, Packer(library).codes(pack([codes])[0]), codes.weights())


@pytest.mark.parametrize(("kind", "group", "bits"), [("mxfp4", 32, 4.25), ("nvfp4", 16, 4.6), ("4 bits", 32, 4.5)])
def test_scales_stay_as_narrow_as_they_were_stored(library, kind, group, bits):
    codes = random_codes(kind, 64, torch.arange(512) // group, CPU)
    if codes.zeros is not None:  # symmetric, as in Kimi K2 Thinking
        codes = replace(codes, zeros=torch.full_like(codes.zeros, 8), scales=codes.scales.bfloat16())
    panels = Packer(library).codes(pack([codes])[0])
    assert 8 * panels.words.nbytes <= bits * codes.values.numel()
    check(library, panels, codes.weights())


def matrices(outputs, inputs):
    """One of every integer format, with each size of group that has kernels of its own."""
    weight = torch.randn(outputs, inputs)
    yield from (round_to_int8(weight, CPU), round_to_int4(weight, CPU))
    for kind, group in (("4 bits", 16), ("4 bits", 128), ("8 bits", 16), ("8 bits", 128), ("nvfp4", 16)):
        yield random_codes(kind, outputs, torch.arange(inputs) // group, CPU)
    for name, kind in BLOCK_TYPES.items():
        blocks = torch.randint(256, (outputs, -(-inputs // kind.inputs), kind.size_bytes), dtype=torch.uint8)
        for field, own in zip(kind.fields, blocks.split(list(kind.fields.values()), dim=2), strict=True):
            if field in ("scale", "min"):  # finite, and near 1
                own[..., -1] = 0x3B if own.shape[2] == 2 else 127
        yield decode(blocks.flatten(1), name, range(inputs), CPU)


@pytest.mark.parametrize("inputs", [96, 640])
def test_every_integer_format_is_multiplied_exactly_and_by_int8_inputs(library, inputs):
    for codes in matrices(70, inputs):
        packed, order = pack([codes])
        assert order is None
        check(library, Packer(library).codes(packed), codes.weights())
        panels = Packer(library).codes(packed, narrow_inputs=True)
        assert panels.int8_inputs == library.has_int8_dots
        check(library, panels, codes.weights(), 0.025 if library.has_int8_dots else 2e-6)


@on_arm_too
def test_extreme_codes_and_inputs_overflow_no_sum(library):
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    for codes in matrices(2, 256):
        top = 7 if codes.zeros is None and not codes.levels else (1 << codes.bits) - 1
        codes = replace(codes, values=torch.tensor([[top], [15 * (top == 7)]], dtype=torch.uint8).repeat(1, 256))
        product = multiply_panels(Launcher(library), x, Packer(library).codes(pack([codes])[0], narrow_inputs=True))
        assert ((product - x @ codes.weights().T).abs() <= 0.01 * codes.weights().abs().sum(dim=1)).all()


def test_a_tokens_result_is_the_same_to_the_bit_in_any_batch(library):
    packer, x = Packer(library), torch.randn(300, 640) * torch.randn(300, 640).exp()
    floats = [packer.floats(torch.randn(200, 640), 200, dtype, True) for dtype in FLOAT_FORMATS]
    codes = [packer.codes(pack([one])[0], narrow) for one in matrices(200, 640) for narrow in (False, True)]
    for panels in floats + codes:
        together = multiply_panels(Launcher(library), x, panels)
        for tokens in TOKENS[:-1]:
            assert torch.equal(multiply_panels(Launcher(library), x[7:][:tokens], panels), together[7:][:tokens])


@on_arm_too
def test_a_nan_spoils_only_its_own_token(library):
    panels = Packer(library).codes(pack([round_to_int8(torch.randn(70, 320), CPU)])[0], narrow_inputs=True)
    x = torch.zeros(3, 320)
    x[1, 99] = torch.nan
    assert multiply_panels(Launcher(library), x, panels).isnan().sum(dim=1).tolist() == [0, 70, 0]


def test_rows_are_looked_up_in_panels_of_every_format(library):
    packer, ids, weight = Packer(library), torch.tensor([5, 74, 4, 40, 200], dtype=torch.int32), torch.randn(70, 288)
    tables = [(packer.floats(weight, 70, dtype, True), weight.to(dtype).float()) for dtype in FLOAT_FORMATS]
    tables += [(packer.codes(pack([one])[0], True), one.weights()) for one in matrices(70, 288)]
    for panels, rows in tables:
        found = cpu_kernels(Launcher(library)).embed_from_panels(panels, ids, 288, 5)
        torch.testing.assert_close(found[[0, 1, 3]], rows[[0, 69, 35]], rtol=0, atol=1e-6 * rows.abs().max())
        assert not found[[2, 4]].any()


@on_arm_too
def test_an_outlier_does_not_round_away_its_neighbours(library):
    weight, x = torch.randn(40, 640), torch.randn(7, 640)
    weight[:, 70], x[3, 70] = 0, 300
    codes = round_to_int8(weight, CPU)
    panels = Packer(library).codes(pack([codes])[0], narrow_inputs=True)
    product, expected = multiply_panels(Launcher(library), x, panels), x @ codes.weights().T
    assert ((product - expected).norm(dim=1) < 0.015 * expected.norm(dim=1)).all()


def test_bfloat16_inputs_are_used_where_the_processor_has_dot_products(library):
    weight = torch.randn(70, 333).bfloat16()
    panels = Packer(library).floats(weight, 70, torch.bfloat16, narrow_inputs=True)
    check(library, panels, weight, 0.004 if library.has_bfloat16_dots else 2e-6)


def test_padding_rows_give_zeros(library):
    panels = Packer(library).floats(torch.randn(5, 100), 49, torch.float32)
    assert (
        multiply_panels(Launcher(library), torch.randn(30, 100), panels).any(dim=0).tolist()
        == [True] * 5 + [False] * 44
    )


@pytest.mark.parametrize("inputs", [64, 100])
def test_rounding_to_int8_is_within_half_a_step_of_each_group(inputs):
    weight = torch.randn(9, inputs) * torch.logspace(-3, 3, inputs)
    weight[0] = 0
    codes = round_to_int8(weight, CPU)
    steps = torch.cat([part.abs().amax(1, keepdim=True).expand_as(part) / 127 for part in weight.split(64, 1)], 1)
    assert ((codes.weights() - weight).abs() <= 0.51 * steps).all()


def test_rounding_to_int4_keeps_large_weights_closer_than_q4_0():
    weight = torch.randn(64, 512) * torch.logspace(-12, 8, 64)[:, None]
    weight[0], weight[1, :32] = 0, 3
    errors = round_to_int4(weight, CPU).weights() - weight
    usual = slice(32, 48)  # Q4_0's float16 scales hold only these
    theirs = gguf.dequantize(gguf.quantize(weight[usual].numpy(), kind := gguf.GGMLQuantizationType.Q4_0), kind)
    their_errors = torch.from_numpy(theirs) - weight[usual]
    assert ((errors * weight)[usual].norm(dim=1) < (their_errors * weight[usual]).norm(dim=1)).all()
    assert (errors.norm(dim=1) <= 0.1 * weight.norm(dim=1) + 1e-25).all()
