"""ggml's blocks as `Codes` and as `Packed`, against the `gguf` library's own dequantiser."""

import itertools
from typing import get_args

import pytest
import torch

from octavo.protocol.errors import StartupError
from octavo.services.bench.variations import Variation
from octavo.worker.kernels.interface import FP4_GROUPS, PackedFormat
from octavo.worker.kernels.reference.packed import byte_codes, unpack
from octavo.worker.quantization import codes as codes_module
from octavo.worker.quantization.codes import pack
from octavo.worker.quantization.formats import read_quantization_config
from octavo.worker.quantization.ggml import BLOCK_TYPES, decode
from octavo.worker.quantization.random_codes import random_codes, random_packed
from support.ggml_blocks import random_blocks

CPU = torch.device("cpu")
each_type = pytest.mark.parametrize("type_name", BLOCK_TYPES)


@each_type
@pytest.mark.parametrize(
    ("columns", "super_group"),
    [(range(768), 256), (range(512, 768), 256), (range(384, 768), 128), (range(96, 288), 32), (range(240, 320), 16)],
)
def test_each_share_of_the_columns_is_read_exactly(type_name, columns, super_group, monkeypatch):
    monkeypatch.setattr(codes_module, "_CPU_PIECE_WEIGHTS", 2000)
    blocks, weights = random_blocks(type_name, 7, 768)
    codes, expected = decode(blocks, type_name, columns, CPU), weights[:, columns.start : columns.stop]
    packed, order = pack([codes])
    assert order is None
    assert torch.equal(codes.weights(), expected)
    assert torch.equal(unpack(packed, slice(None)), expected)
    assert torch.equal(byte_codes(packed, slice(2, 5)), codes.values[2:5])
    assert packed.super_group == (super_group if BLOCK_TYPES[type_name].inputs == 256 else 0)


@each_type
def test_merged_rows_are_exact_and_padded_with_zeros(type_name):
    blocks, weights = random_blocks(type_name, 9, 512)
    shares = [slice(0, 6, 2), slice(8, 9), slice(0, 0), slice(1, 6, 2)]
    packed, _ = pack([decode(blocks[rows], type_name, range(512), CPU) for rows in shares], padded_rows=10)
    expected = torch.cat([*(weights[rows] for rows in shares), torch.zeros(3, 512)])
    assert torch.equal(unpack(packed, slice(None)), expected)
    assert torch.equal(unpack(packed, ids := torch.tensor([5, 0, 9, 5])), expected[ids])


@each_type
def test_packed_weights_take_nearly_their_stored_size(type_name):
    blocks, _ = random_blocks(type_name, 4, 512)
    packed, _ = pack([decode(blocks, type_name, range(512), CPU)])
    assert blocks.nbytes <= packed.size_bytes <= 1.03 * blocks.nbytes
    assert packed.format == {"Q4_0": "int4", "Q8_0": "int8"}.get(type_name, type_name.lower())


def test_only_rows_of_one_type_are_merged():
    codes = {name: decode(random_blocks(name, 2, 256)[0], name, range(256), CPU) for name in BLOCK_TYPES}
    for one, other in itertools.product(codes, codes):
        assert codes[one].is_compatible(codes[other]) == (one == other)


@each_type
def test_a_share_that_cuts_the_smallest_group_is_padded_or_refused(type_name):
    blocks, weights = random_blocks(type_name, 3, 512)
    codes, x = decode(blocks, type_name, range(200, 400), CPU), torch.randn(2, 200)
    if codes.mins is not None or codes.levels:
        with pytest.raises(StartupError, match="share of 200 inputs cuts a block"):
            pack([codes])
    else:
        packed, order = pack([codes])
        torch.testing.assert_close(x[:, order] @ unpack(packed, slice(None)).T, x @ weights[:, 200:400].T)


@pytest.mark.parametrize("layout", [name.lower() for name in BLOCK_TYPES])
def test_a_random_layout_has_the_format_and_size_of_real_blocks(layout):
    overrides = Variation(random_layout=layout).settings({"random_weights": True})["hf_overrides"]
    weights, kind = torch.randn(4, 512) * 0.02, read_quantization_config(overrides).usual_format
    ours, _ = pack([random_codes(weights, kind, 512, 512, range(512))])
    real, _ = pack([decode(random_blocks(layout.upper(), 4, 512)[0], layout.upper(), range(512), CPU)])
    assert (ours.format, ours.group, ours.size_bytes) == (real.format, real.group, real.size_bytes)
    assert (unpack(ours, slice(None)) - weights).norm() < 0.5 * weights.norm()


@pytest.mark.parametrize("name", get_args(PackedFormat))
def test_the_tuner_makes_layers_of_the_shape_that_it_was_asked_for(name):
    for group in {FP4_GROUPS.get(name, 16), FP4_GROUPS.get(name, 16 if name == "q6_k" else 32)}:
        packed = random_packed(name, 3, 96, group, lambda *shape: torch.randint(256, shape, dtype=torch.uint8))
        assert (packed.format, packed.group, unpack(packed, slice(None)).shape) == (name, group, (3, 96))
