"""How each byte-level tokenizer cuts text into words. A GGUF file holds only the name that llama.cpp has for it."""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


class PreTokenizer(NamedTuple):
    # Each cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    # A word that is a token is taken whole, whatever the merges would make of it.
    ignore_merges: bool = False
    # The default of `tokenizer.ggml.add_bos_token`.
    adds_bos: bool = False


def _words(number: str, marks: str = "") -> tuple[str]:
    """GPT-4's pattern. `marks` count as letters."""
    return (rf"{_CONTRACTION}|{_LEAD}[\p{{L}}{marks}]+|{number}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _cased_words(number: str, ending: str = "") -> tuple[str]:
    """GPT-4o's pattern, in which a capital starts a word."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
_NAMES = {
    PreTokenizer((_GPT2,)): ("gpt-2", "phi-2", "mpt", "olmo", "mellum", "trillion", "granite-docling"),
    PreTokenizer((_DIGIT, _GPT2)): ("smollm", "starcoder", "refact", "command-r", "codeshell", "minerva-7b"),
    PreTokenizer(_words(_DIGITS), True, True): ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "midm-2.0"),
    PreTokenizer(_words(_DIGITS)): ("dbrx", "smaug-bpe"),
    PreTokenizer(_words(_DIGIT)): ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"),
    PreTokenizer(_words(_DIGIT, r"\p{M}")): ("qwen35",),
    PreTokenizer(_cased_words(_DIGIT), True, True): ("tekken", "pixtral"),
    PreTokenizer(_cased_words(_DIGITS, f"{_CONTRACTION}?")): ("gpt-4o", "llama4"),
    PreTokenizer(_DEEPSEEK_CODER): ("deepseek-coder",),
}
# By `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {name: kind for kind, names in _NAMES.items() for name in names}
