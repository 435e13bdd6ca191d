"""The CPU's matmul against torch's, for each format of weights and under each instruction set."""

from dataclasses import replace

import pytest
import torch

from octavo.worker.kernels.cpu.kernels import multiply_panels
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.panels import Format, Packer
from octavo.worker.quantization.codes import Codes, pack
from octavo.worker.quantization.rounding import round_to_int8
from support.back_ends import BUILDS, threaded_library
from support.codes import random_codes

CPU = torch.device("cpu")
# Every height of tile, and several blocks.
TOKENS = [*range(1, 15), 25, 700]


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
        assert (errors < most_error * (expected.norm(dim=1) + x.norm(dim=1) * weight.float().std())).all(), tokens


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
    codes = random_codes(kind, 64, torch.arange(384) // group, CPU)
    if codes.zeros is not None:  # symmetric, as in Kimi K2 Thinking
        codes = replace(codes, zeros=torch.full_like(codes.zeros, 8), scales=codes.scales.bfloat16())
    panels = Packer(library).codes(pack([codes])[0])
    assert 8 * panels.size_bytes <= bits * codes.values.numel()
    check(library, panels, codes.weights())


def test_int8_inputs_are_used_where_the_processor_has_dot_products(library):
    codes = round_to_int8(torch.randn(70, 320), CPU)
    panels = Packer(library).codes(pack([codes])[0], narrow_inputs=True)
    assert panels.format == (Format.INT8_BY_INT8 if library.has_int8_dots else Format.INT8)
    check(library, panels, codes.weights(), 0.01 if library.has_int8_dots else 2e-6)
    x = torch.zeros(3, 320)
    x[1, 99] = torch.nan
    assert multiply_panels(Launcher(library), x, panels).isnan().all(dim=1).tolist() == [False, True, False]


def test_an_outlier_does_not_round_away_its_neighbours(library):
    weight, x = torch.randn(40, 640), torch.randn(7, 640)
    weight[:, 70], x[3, 70] = 0, 300
    codes = round_to_int8(weight, CPU)
    panels = Packer(library).codes(pack([codes])[0], narrow_inputs=True)
    product, expected = multiply_panels(Launcher(library), x, panels), x @ codes.weights().T
    assert ((product - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()
    assert torch.allclose(multiply_panels(Launcher(library), x[2:3], panels), product[2:3], atol=1e-4)


def test_bfloat16_inputs_are_used_where_the_processor_has_dot_products(library):
    weight = torch.randn(70, 333).bfloat16()
    panels = Packer(library).floats(weight, 70, torch.bfloat16, narrow_inputs=True)
    check(library, panels, weight, 0.004 if library.has_bfloat16_dots else 2e-6)


def test_a_tokens_result_does_not_depend_on_its_company_beyond_rounding(library):
    panels, x = Packer(library).floats(torch.randn(5, 100), 9, torch.float32), torch.randn(30, 100)
    together = multiply_panels(Launcher(library), x, panels)
    torch.testing.assert_close(multiply_panels(Launcher(library), x[7:8], panels), together[7:8])
    assert not together[:, 5:].any()


@pytest.mark.parametrize("inputs", [64, 100])
def test_rounding_to_int8_is_within_half_a_step_of_each_group(inputs):
    weight = torch.randn(9, inputs) * torch.logspace(-3, 3, inputs)
    weight[0] = 0
    codes = round_to_int8(weight, CPU)
    steps = torch.cat([part.abs().amax(1, keepdim=True).expand_as(part) / 127 for part in weight.split(64, 1)], 1)
    assert ((codes.weights() - weight).abs() <= 0.501 * steps).all()
