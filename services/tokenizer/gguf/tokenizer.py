"""Builds a `transformers` tokenizer that gives the token ids of llama.cpp for a GGUF file.

`transformers`' own converters choose by the architecture, and ignore the pre-tokenizer that the file names.
"""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from octavo.protocol.errors import StartupError
from octavo.protocol.storage.gguf.generation import END_TOKENS, token_id
from octavo.protocol.storage.gguf.model import GGUFModel
from octavo.services.tokenizer.gguf.pre_tokenizers import PRE_TOKENIZERS

_SPACE = "\u2581"
# The values of `tokenizer.ggml.token_type`.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Longer pieces take no part in SentencePiece's merges, whose cost is the square of the length. Its own limit is 512.
_LONGEST_PIECE = 512
_ADVICE = "Name the original model with --tokenizer"


def load_gguf_tokenizer(model: GGUFModel) -> Any:
    from transformers import PreTrainedTokenizerFast

    # llama.cpp gives each empty token this name.
    tokens = [token or f"[EMPTY_{place}]" for place, token in enumerate(model.get("tokenizer.ggml.tokens", list[str]))]
    types = model.get("tokenizer.ggml.token_type", list[int], [_NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise StartupError(f"{model.name} has {len(tokens)} tokens, and types for {len(types)}")
    ids = {name: token_id(model, role) for name, role in _ROLES.items()}
    named = {name: tokens[place] for name, place in ids.items() if place is not None and 0 <= place < len(tokens)}
    while types and types[-1] == _UNUSED and tokens[-1] not in named.values():  # the converter's padding is no text
        del tokens[-1], types[-1]
    vocab = {token: place for place, token in enumerate(tokens)}
    if len(vocab) < len(tokens):
        repeated = next(token for place, token in enumerate(tokens) if vocab[token] != place)
        raise StartupError(f"{model.name} has the token {repeated!r:.40} twice. {_ADVICE}")
    # It is filled in afterwards, since `transformers` would copy a whole one, which takes seconds.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), chat_template=_chat_templates(model))
    adds_bos = _fill_in(backend := tokenizer.backend_tokenizer, model, vocab, named.get("unk_token"))
    backend.add_tokens(_added_tokens(model, tokens, types))
    backend.post_processor = _frame(model, adds_bos, named, vocab)
    for name, token in named.items():
        setattr(tokenizer, name, token)
    return tokenizer


def _fill_in(backend: Tokenizer, model: GGUFModel, vocab: dict[str, int], unknown: str | None) -> bool:
    """Sets how it encodes and decodes plain text. Returns whether it adds BOS, unless the file says otherwise."""
    if (kind := model.get("tokenizer.ggml.model", str)) == "gpt2":
        return _fill_in_byte_level(backend, model, vocab)
    if kind not in ("llama", "gemma4"):
        raise StartupError(f"{model.name} has a tokenizer of the kind {kind!r:.40}, which is not supported. {_ADVICE}")
    merges = _merges_by_score(model, vocab) if kind == "llama" else _listed_merges(model, vocab)
    backend.model = models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True)
    prefixed = model.get("tokenizer.ggml.add_space_prefix", bool, kind == "llama")
    escape, restore = normalizers.Replace(" ", _SPACE), decoders.Replace(_SPACE, " ")
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), escape]) if prefixed else escape
    steps = [restore, decoders.ByteFallback(), decoders.Fuse(), *[decoders.Strip(" ", left=1)] * prefixed]
    backend.decoder = decoders.Sequence(steps)
    return True


def _fill_in_byte_level(backend: Tokenizer, model: GGUFModel, vocab: dict[str, int]) -> bool:
    if not (kind := PRE_TOKENIZERS.get(name := model.get("tokenizer.ggml.pre", str, "default"))):
        fault = "names no pre-tokenizer" if name == "default" else f"has the unknown pre-tokenizer {name!r:.40}"
        raise StartupError(f"{model.name} {fault}. {_ADVICE}. These are known: {', '.join(sorted(PRE_TOKENIZERS))}")
    backend.model = models.BPE(vocab, _listed_merges(model, vocab), ignore_merges=kind.ignore_merges)
    if model.get("tokenizer.ggml.normalizer.nfc", bool, False):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in kind.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return kind.adds_bos


def _listed_merges(model: GGUFModel, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """The converter renames some added tokens, which leaves merges that can never apply."""
    pairs = (merge.partition(" ") for merge in model.get("tokenizer.ggml.merges", list[str], []))
    return [(left, right) for left, _, right in pairs if left in vocab and right in vocab and left + right in vocab]


def _merges_by_score(model: GGUFModel, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token of the best score, and of several, the leftmost."""
    if len(scores := model.get("tokenizer.ggml.scores", list[float])) < len(vocab):
        raise StartupError(f"{model.name} has {len(vocab)} tokens, and scores for {len(scores)}")
    # A file that was made from tokenizer.json alone has one score for all. Its ids are then in the order of merging.
    is_scored = len(set(scores)) > 1
    tokens = sorted(vocab, key=lambda one: (-scores[vocab[one]], -len(one))) if is_scored else [*vocab]
    return [
        (token[:cut], token[cut:])
        for token in tokens
        if len(token) <= _LONGEST_PIECE
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def _added_tokens(model: GGUFModel, tokens: list[str], types: list[int]) -> list[AddedToken]:
    # Phi-3's markup swallows the whitespace after it. No key says so, and llama.cpp too goes by the model's name.
    strips = bool(re.search(r"phi-?3", model.get("general.name", str, "").lower()))
    return [
        AddedToken(
            token,
            special=kind != _USER_DEFINED or token in END_TOKENS,
            normalized=False,
            rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, types, strict=True)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or token in END_TOKENS
    ]


def _frame(model: GGUFModel, adds_bos: bool, named: dict[str, str], vocab: dict[str, int]) -> Any:
    """What puts BOS and EOS around a plain prompt."""
    # Early files of Gemma 4 wrongly say that it has no BOS.
    is_gemma4 = model.get("tokenizer.ggml.model", str) == "gemma4"
    adds_bos = model.get("tokenizer.ggml.add_bos_token", bool, adds_bos) or is_gemma4
    wanted = {"bos_token": adds_bos, "eos_token": model.get("tokenizer.ggml.add_eos_token", bool, False)}
    ends = [name for name, is_wanted in wanted.items() if is_wanted and name in named]
    special = [{"id": name, "ids": [vocab[named[name]]], "tokens": [named[name]]} for name in ends]
    single = [name for name in ("bos_token", "$A", "eos_token") if name in (*ends, "$A")]
    return processors.TemplateProcessing(single=single, special_tokens=special)


def _chat_templates(model: GGUFModel) -> str | dict[str, str] | None:
    default: str | None = model.get("tokenizer.chat_template", str, None)
    names = model.get("tokenizer.chat_templates", list[str], [])
    others = {name: model.get(f"tokenizer.chat_template.{name}", str) for name in names}
    return (others | {"default": default} if default else others) if others else default
