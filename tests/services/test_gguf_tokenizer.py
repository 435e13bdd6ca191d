"""Tokenizers that are built from GGUF files, against the ids that llama.cpp's own tests expect."""

import pytest

from octavo.protocol.config.settings import Settings
from octavo.services.tokenizer.vocabulary import load_vocabulary
from support.llama_cpp import llama_cpp_source

SEPARATOR = "\n__ggml_vocab_test__\n"


def vocabulary_of(path):
    return load_vocabulary(Settings(model="", tokenizer=str(path)), None)


@pytest.mark.parametrize(
    "name", ["llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "qwen35", "gpt-2", "starcoder", "deepseek-coder"]
)
def test_token_ids_are_those_of_llama_cpp_and_decode_to_the_text(name):
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines, vocabulary = path.with_suffix(".gguf.out").read_text().splitlines(), vocabulary_of(path)
    assert len(texts) > 30
    for text, line in zip(texts, lines, strict=True):
        assert (ids := vocabulary.encode(text, False)) == [*map(int, line.split())], text
        assert b"".join(vocabulary.token_bytes(one, not place) for place, one in enumerate(ids)).decode() == text
