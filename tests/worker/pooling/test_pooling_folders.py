"""`sentence-transformers` folders, in the layouts of its old and new releases."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer import modules

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.pooling.reader import read_pooling
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.cli.vllm import translate
from support.pooling import PAIRS, TEXTS, Pooling, assert_close, save_checkpoint, write_json

MODES = modules.Pooling.POOLING_MODES
PROMPTS = {"query": "a query that is longer than one step: ", "document": "passage: "}


def old_folder(folder, *names, transformer="", **files):
    """As releases before 5 saved it. `names` follow the transformer, and `files` are their configs, by name."""
    save_checkpoint(Path(folder, transformer))
    entries = [("Transformer", transformer), *((name, f"{at}_{name}") for at, name in enumerate(names, 1))]
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{name}"}
        for at, (name, path) in enumerate(entries)
    ]
    write_json(folder, "modules.json", listed)
    files = {"Transformer": {}, "Pooling": {"word_embedding_dimension": 32}} | files
    for name, path in entries:
        if name in files:
            file = "sentence_bert_config.json" if name == "Transformer" else "config.json"
            write_json(folder, Path(path, file), files[name])
    return str(folder)


@pytest.mark.parametrize(("family", "include_prompt"), [("bert", False), ("qwen3", True), ("qwen3", False)])
def test_every_mode_with_and_without_the_prompt(family, include_prompt, tmp_path):
    pooling = modules.Pooling(32, MODES[::-1], include_prompt=include_prompt)
    parts = [Transformer(save_checkpoint(tmp_path / "base", family)), pooling]
    theirs = SentenceTransformer(modules=parts, prompts=PROMPTS, default_prompt_name="document")
    theirs.save(str(tmp_path / "saved"))
    ours = Pooling(tmp_path / "saved", step_tokens=24, max_sequences=4)
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    assert_close(ours.embed(TEXTS, prompt_name="query"), theirs.encode(TEXTS, prompt_name="query"))
    assert_close(ours.embed(TEXTS, instruction=""), theirs.encode(TEXTS, prompt=""))
    assert (ours.last.cached_tokens, ours.info.pooling.width) == (0, 6 * 32)


def test_modules_after_pooling_and_what_a_request_may_change(tmp_path):
    torch.manual_seed(0)
    parts = [
        *(
            Transformer(save_checkpoint(tmp_path / "base")),
            modules.Pooling(32, "cls"),
            Dense(32, 32, use_residual=True),
        ),
        *(Normalize(), modules.Dropout(), Dense(32, 20, False, torch.nn.GELU(), use_residual=True)),
        *(modules.LayerNorm(20), Normalize()),
    ]
    theirs = SentenceTransformer(modules=parts, truncate_dim=12)
    theirs.save(str(tmp_path / "saved"))
    ours = Pooling(tmp_path / "saved")
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    assert_close(ours.embed(TEXTS, dimensions=5), theirs.encode(TEXTS, truncate_dim=5, normalize_embeddings=True))
    unnormalized = SentenceTransformer(modules=parts[:-1]).encode(TEXTS)
    assert_close(ours.embed(TEXTS, dimensions=20, normalize=False), unnormalized)
    assert (ours.info.pooling.width, ours.info.pooling.normalizes) == (12, True)


@pytest.mark.parametrize("transformer", ["", "0_Transformer"])
def test_an_old_folder_with_flags_lower_casing_and_a_maximum_length(transformer, tmp_path):
    flags = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    own = {"max_seq_length": 20, "do_lower_case": True}
    folder = old_folder(tmp_path, "Pooling", "Dense", transformer=transformer, Pooling=flags, Transformer=own)
    (tmp_path / "2_Dense").mkdir()
    Dense(64, 8).save(str(tmp_path / "2_Dense"), safe_serialization=False)
    ours, theirs = Pooling(folder), SentenceTransformer(folder)
    assert_close(ours.embed(TEXTS, truncate_prompt_tokens=-1), theirs.encode(TEXTS))
    assert np.array_equal(ours.embed(["FOX"]), ours.embed(["fox"])) and ours.info.max_length == 20
    theirs.max_seq_length = 128
    assert_close(Pooling(folder, max_length=128).embed(["long " * 25 + "!"]), theirs.encode(["long " * 25 + "!"]))


def test_cross_encoders_keep_their_activation_and_may_score_with_a_dense_module(tmp_path):
    base = save_checkpoint(tmp_path / "base", "bert", "ForSequenceClassification", num_labels=1)
    dense = Dense(32, 1, activation_function=None, module_output_name="scores")
    models = [
        CrossEncoder(
            base, activation_fn=torch.nn.Tanh(), max_length=30, prompts=PROMPTS, default_prompt_name="document"
        ),
        CrossEncoder(modules=[Transformer(base), modules.Pooling(32, "mean"), dense]),
    ]
    for number, theirs in enumerate(models):
        theirs.save(folder := str(tmp_path / str(number)))
        assert_close(Pooling(folder).score(PAIRS, truncate_prompt_tokens=-1), theirs.predict(PAIRS))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return old_folder(tmp_path_factory.mktemp("plain"), "Pooling")


def modules_json(*types, path="1_Pooling"):
    first = {"type": "sentence_transformers.models.Transformer"}
    return [first, *({"type": one, "path": path} for one in types)]


@pytest.mark.parametrize(
    ("file", "content", "options", "message"),
    [
        ("modules.json", modules_json("sentence_transformers.models.CNN"), {}, r"models\.CNN is not supported"),
        ("modules.json", modules_json("pylate.models.Dense.Dense"), {}, r"pylate\.models\.Dense\.Dense is not"),
        ("modules.json", modules_json("sentence_transformers.Pooling", path="../x"), {}, "outside the model's folder"),
        ("modules.json", modules_json(), {}, "followed by a Pooling module"),
        ("modules.json", {}, {}, "modules.json: expected `array`"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, {}, "pooling_mode: invalid enum value 'median'"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, {}, "transformer_task: invalid"),
        ("sentence_bert_config.json", {"config_args": {"is_decoder": True}}, {}, "'is_decoder' for `transformers`"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, {}, "'x', which is not in prompts"),
        ("config.json", {"position_embedding_type": "alibi"}, {}, "position_embedding_type: invalid"),
        ("config.json", {"model_type": "albert"}, {}, "'albert' model cannot embed, classify or score"),
        ("config.json", {}, {"task": "generate"}, "is an encoder, and generates no text"),
        ("config.json", {}, {"task": "score"}, "is for another task"),
        ("config.json", {}, {"speculate": "ngram"}, "--speculate would have no effect"),
        ("config.json", {}, {"kv_cache_tokens": 512}, "an encoder keeps no KV"),
        ("config.json", {}, {"max_length": 129}, "context is 128 tokens"),
        ("config.json", {}, {"hf_overrides": {"rope_theta": 1}}, "'rope_theta' would have no effect"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(plain, file, content, options, message, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "copy")
    write_json(folder, file, json.loads((folder / file).read_text()) | content if file == "config.json" else content)
    with pytest.raises(StartupError, match=message):
        Pooling(folder, **options)


def test_a_head_for_another_task_is_refused_unless_the_encoder_alone_is_asked_for(tmp_path):
    folder = save_checkpoint(tmp_path, "bert", "ForTokenClassification")
    with pytest.raises(StartupError, match="head of a BertForTokenClassification is not supported"):
        Pooling(folder)
    assert_close(Pooling(folder, task="embed").embed(TEXTS), SentenceTransformer(folder).encode(TEXTS))


def test_a_whole_float_is_a_length_and_a_bert_that_is_a_decoder_still_generates(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "copy")
    write_json(folder, "sentence_bert_config.json", {"max_seq_length": 20.0})
    assert read_pooling(Settings(model=str(folder)), files := ModelFiles(str(folder))).max_length == 20
    (folder / "modules.json").unlink()
    assert read_pooling(Settings(model=str(folder), hf_overrides={"is_decoder": True}), files) is None


def test_vllms_runner_and_convert_choose_the_task_in_either_order():
    assert translate(["m", "--runner", "pooling"]) == ["--task=pooling", "m"]
    assert translate(["m", "--convert", "embed", "--runner=pooling"])[-1] == "--task=embed"
