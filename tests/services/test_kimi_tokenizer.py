"""A lone `tiktoken.model` gives the ids that tiktoken does."""

import base64
import json
import random

import pytest
import tiktoken

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.kimi import PATTERN
from octavo.services.tokenizer.vocabulary import load_vocabulary

PIECES = [*"aAbB é中文の1 \n\t'.", "'s", "'LL", "e\u0301", "\r\n", "😀"]


@pytest.fixture
def ranks(tmp_path):
    """Tokens that span every kind of boundary, so that a wrong cut changes the ids."""
    pick, tokens = random.Random(0), [bytes([byte]) for byte in range(256)]
    for text in ("".join(pick.choices(PIECES, k=3)).encode() for _ in range(600)):
        tokens += [text[:end] for end in range(2, len(text) + 1)]
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
    (tmp_path / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    added = {len(ranks) + 1: ("[EOS]", True), len(ranks) + 7: ("<think>", False)}
    config = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}, "eos_token": "[EOS]"}
    config["added_tokens_decoder"] = {at: {"content": text, "special": flag} for at, (text, flag) in added.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    (tmp_path / "config.json").write_text("{}")
    return ranks


def load(folder):
    return load_vocabulary(Settings(model=str(folder)), ModelFiles(str(folder)))


def test_ids_equal_tiktokens_and_added_tokens_keep_theirs(ranks, tmp_path):
    vocabulary, pick = load(tmp_path), random.Random(1)
    oracle = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    for text in ("".join(pick.choices(PIECES, k=30)) for _ in range(300)):
        assert (ids := vocabulary.encode(text, add_special_tokens=True)) == oracle.encode(text)
        assert b"".join(map(vocabulary.token_bytes, ids)) == text.encode()
    assert vocabulary.encode("[EOS]<think>", add_special_tokens=False) == [len(ranks) + 1, len(ranks) + 7]
    assert (vocabulary.eos_token_id, vocabulary.special_ids) == (len(ranks) + 1, {len(ranks) + 1})
    assert vocabulary.chat_template.endswith("<think>")


def test_a_damaged_file_is_refused(ranks, tmp_path):
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(StartupError, match="cannot load the tokenizer"):
        load(tmp_path)
