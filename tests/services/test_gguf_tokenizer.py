"""Tokenizers that are built from GGUF files, against the ids that llama.cpp's own tests expect."""

import pytest
from gguf import TokenType

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.params.defaults import read_defaults
from octavo.services.tokenizer.vocabulary import load_vocabulary
from support.gguf_files import LLAMA_METADATA, llama_tensors, write_gguf
from support.llama_cpp import llama_cpp_source
from support.models import save_tokenizer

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


def test_sentencepiece_has_a_bos_and_a_space_after_each_special_token_except_in_phi():
    llama, phi = (
        vocabulary_of(llama_cpp_source() / f"models/ggml-vocab-{name}.gguf") for name in ("llama-spm", "phi-3")
    )
    assert llama.names(llama.encode("Hello</s>\nworld", True)) == ["<s>", "▁Hello", "</s>", "▁", "<0x0A>", "world"]
    assert phi.names(phi.encode("<|user|>\nHello<|end|>\n", False)) == ["<|user|>", "▁Hello", "<|end|>"]


def small_model(folder, controls=("<s>", "<|im_end|>", "<|endoftext|>"), **changes):
    tokens = ["a", "b", "ab", "<think>", *controls, "[PAD7]"]
    types = [*[TokenType.NORMAL] * 3, TokenType.USER_DEFINED, *[TokenType.CONTROL] * len(controls), TokenType.UNUSED]
    own = {"model": "gpt2", "pre": "llama-bpe", "tokens": tokens, "token_type": [*map(int, types)], "merges": ["a b"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (own | {"bos_token_id": 4, "eos_token_id": 5}).items()}
    return write_gguf(folder / "model.gguf", LLAMA_METADATA | metadata | changes, llama_tensors())


def test_special_tokens_and_templates_come_from_the_file(tmp_path):
    templates = {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"}
    templates |= {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "{{ tools }}"}
    (tmp_path / "chat_template.jinja").write_text("{{ 'of another model' }}")
    vocabulary = vocabulary_of(small_model(tmp_path, **templates))
    assert vocabulary.render_chat([{"role": "user", "content": "ab"}]) == "<s>ab<|im_end|>"
    assert vocabulary.template_for(has_tools=True) == "{{ tools }}"
    assert vocabulary.encode("ab<think>b<|im_end|>", True) == [4, 2, 3, 1, 5]
    assert (vocabulary.special_ids, vocabulary.eos_token_id, vocabulary.token_bytes(7)) == ({4, 5, 6}, 5, b"")
    ends = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
    assert vocabulary_of(small_model(tmp_path, **ends)).encode("a", True) == [0, 5]


def test_a_folder_that_is_named_for_its_tokenizer_gives_that_and_not_its_gguf_file(tmp_path):
    small_model(tmp_path, **{"tokenizer.ggml.pre": "newcomer"})
    save_tokenizer(tmp_path)
    assert len(vocabulary_of(tmp_path).encode("ab", True)) == 2


def test_stop_tokens_and_sampling_defaults_come_from_the_file(tmp_path):
    def defaults(*controls, **changes):
        path = small_model(tmp_path, *controls, **changes)
        return read_defaults(Settings(model=path), ModelFiles(path))

    found = defaults(**{"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95})
    assert found.eos_token_ids == [5, 6]
    assert (found.options.temperature, found.options.top_k, found.options.top_p) == (0.6, 20, 0.95)
    assert defaults(("<s>", "<|return|>", "<|end|>", "<|call|>")).eos_token_ids == [5, 7]


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "newcomer", "unknown pre-tokenizer 'newcomer'. Name the original model with --tokenizer"),
        ("pre", None, "names no pre-tokenizer"),
        ("model", "rwkv", "a tokenizer of the kind 'rwkv'"),
        ("model", "llama", "lacks the key tokenizer.ggml.scores"),
        ("token_type", [1], "8 tokens, and types for 1"),
        ("tokens", [1], "key tokenizer.ggml.tokens: Expected `str`"),
        ("tokens", [*"aabcdefg"], "the token 'a' twice"),
    ],
)
def test_a_tokenizer_that_is_unknown_or_damaged_is_refused(key, value, cause, tmp_path):
    with pytest.raises(StartupError, match=cause):
        vocabulary_of(small_model(tmp_path, **{f"tokenizer.ggml.{key}": value}))
