"""Builds Kimi's tokenizer from `tiktoken.model`. Its repositories leave the rest to code, which Octavo never runs."""

import base64
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from octavo.protocol.storage.model_files import ModelFiles

_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'(?:[stmd]|[rv]e|ll))?"
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&\P{{Han}}]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
# How text is cut before merging. It is as in GPT-4o's tokenizer, except that a run of Chinese characters stands alone.
PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}",
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)


def has_kimi_tokenizer(files: ModelFiles) -> bool:
    """The file does not say how text is cut, so only the class that `tokenizer_config.json` names can tell."""
    classes = str(files.read_json("tokenizer_config.json", required=False).get("auto_map"))
    return "tokenization_kimi." in classes and bool(files.fetch("tiktoken.model"))


def load_kimi_tokenizer(files: ModelFiles, alphabet: dict[str, int]) -> Any:
    """`alphabet` gives the byte that each character of byte-level BPE stands for."""
    from transformers import PreTrainedTokenizerFast

    config, chars = files.read_json("tokenizer_config.json"), {byte: char for char, byte in alphabet.items()}
    lines = map(bytes.split, (files.folder / "tiktoken.model").read_bytes().splitlines())
    ranks = {base64.b64decode(token).decode("latin-1").translate(chars): int(rank) for token, rank in lines}
    # tiktoken merges whichever two neighbours make the token of the lowest rank.
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    added = {int(token_id): token for token_id, token in config["added_tokens_decoder"].items()}
    vocab = ranks | {token["content"]: token_id for token_id, token in added.items()}
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(PATTERN), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.add_tokens([AddedToken(one["content"], special=one["special"], normalized=False) for one in added.values()])
    template = files.fetch("chat_template.jinja")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text("utf-8") if template else config.get("chat_template"),
        **{name: config.get(name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")},
    )
