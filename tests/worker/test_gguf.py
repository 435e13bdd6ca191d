"""Files that llama.cpp's converter wrote must compute what `transformers` does with the original."""

import pytest

from support.engine import Engine
from support.gguf_models import FAMILIES, save_original
from support.llama_cpp import convert, llama_cpp_source
from support.parity import assert_matches_reference

EXACT = {"dtype": "float32", "step_tokens": 48, "max_length": 128, "max_sequences": 8}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_computes_what_its_original_does(family, tmp_path):
    model_type, overrides = FAMILIES[family]
    original = save_original(tmp_path / "original", model_type, **overrides)
    path = convert(llama_cpp_source(), original, tmp_path / "model.gguf", "MOSTLY_Q8_0")
    assert_matches_reference(Engine.of(path, **EXACT), original, lengths=(40, 5), new_tokens=3, width=2)
