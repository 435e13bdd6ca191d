"""The settings of each of several models."""

import re
from pathlib import Path

import pytest

from octavo.protocol import limits
from octavo.protocol.config.file import Config
from octavo.protocol.config.models import added_model, each_model, one_model, with_models
from octavo.protocol.config.settings import parse_settings
from octavo.protocol.errors import StartupError

SEVERAL = Path(__file__).with_name("config-several-models.toml")


def columns(models, *names):
    return [tuple(getattr(model, name) for name in ("public_model_name", *names)) for model in models]


def read(tmp_path, text):
    (path := tmp_path / "octavo.toml").write_text(f"format = 1\n{text}")
    return each_model(parse_settings(Config(path).values))


def test_a_table_overrides_the_top_level_and_only_the_lazy_models_are_freed():
    models = each_model(parse_settings(Config(SEVERAL).values))
    assert columns(models, "model", "quantize", "lora", "max_waiting", "idle_unload_s") == [
        ("chat", "org/chat", "int8", {"support": "org/support"}, 100, None),
        ("org/embedder-1.5", "org/embedder-1.5", None, {}, 7, None),
        ("coder", "org/coder", None, {}, 100, 600),
    ]


def test_flags_that_describe_one_model_are_for_the_first_and_the_others_for_all():
    flags = {"served_model_name": "chat", "revision": "v2", "quantize": "int8", "dtype": "float32", "idle_unload_s": 5}
    settings = parse_settings(with_models(flags, ["org/a", "org/b"]))
    models = [*each_model(settings), added_model(settings, "org/later", {"max_length": 9})]
    assert columns(models, "model", "revision", "quantize", "dtype", "idle_unload_s", "max_length") == [
        ("chat", "org/a", "v2", "int8", "float32", 5, None),
        ("org/b", "org/b", None, "int8", "float32", 5, None),
        ("org/later", "org/later", None, None, "float32", 5, 9),
    ]


def test_a_model_that_is_loaded_again_or_run_alone_takes_its_table():
    settings = parse_settings(values := Config(SEVERAL).values)
    assert [added_model(settings, one.public_model_name, {}) for one in each_model(settings)] == each_model(settings)
    assert [parse_settings(one_model(values, name)) for name in (None, "coder")] == each_model(settings)[::2]
    assert one_model(values, "org/other")["model"] == "org/other"


def test_a_tables_paths_start_at_the_file_and_its_name_stays_as_written(tmp_path):
    for name in ("a", "b", "gguf"):
        (tmp_path / name).mkdir()
    models = read(tmp_path, '[models.one]\nmodel = "a"\n[models.b]\n[models.c]\nmodel = "gguf:Q8_0"')
    assert columns(models, "model") == [
        ("one", f"{tmp_path}/a"),
        ("b", f"{tmp_path}/b"),
        ("c", f"{tmp_path}/gguf:Q8_0"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[models.a]\nport = 1", "models.a.port: is shared by all models. Move it above the first table"),
        ("[models.a]\nmax_lenght = 9", "models.a.max_lenght: is not a setting. Did you mean max_length?"),
        ("[models.a]\nlazy = 1", "models.a.lazy: expected `bool`"),
        ("[models.qwen-0.6B]\nlazy = true", "models.qwen-0: must be a table for each model, as in [models.chat] or"),
        ('models = ["a", "b"]', "models: must be a table for each model"),
        ('[[models]]\nmodel = "a"', "models: must be a table for each model"),
        ('[models]\na = "org/a"', "models.a: must be a table for each model"),
        ('[models."a "]', "ends with a space"),
        ('[models.a.lora]\nx = "y"\nquantize = "int8"', "quantize: comes after [lora]"),
        ('[models.a]\nserved_model_name = "b"', "whose heading is the model's name"),
        ('served_model_name = "b"\n[models.a]', "served_model_name: would have no effect"),
        ('[models.a]\n[models.b]\nmodel_alias = ["a"]', "'a' would name both 'a' and 'b'"),
        ("[models.a]\n[models.b]\nmax_sequences = 8\nstep_tokens = 4", "'b': step_tokens: must be at least"),
        ("\n".join(f"[models.m{at}]" for at in range(limits.MODELS + 1)), f"at most {limits.MODELS}"),
        ('ray = "auto"\n[models.a]', "models: cannot go with --ray"),
        ('name = "a"\nonly = "gateway"\n[models.a]', "models: cannot go with --only"),
        (
            'model = "a"\nlazy = true\ncluster_listen = "a:1"\ncluster_key = "k"',
            "lazy: cannot go with --cluster",
        ),
    ],
    ids=range(17),
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        read(tmp_path, text)


def test_speculation_that_is_turned_off_is_off_for_all_and_a_draft_model_is_the_firsts():
    for given, expected in (("off", ["off", "off"]), ("org/draft", ["org/draft", "auto"])):
        models = each_model(parse_settings(with_models({"speculate": given}, ["org/a", "org/b"])))
        assert [model.speculate for model in models] == expected


def test_a_model_cannot_be_given_twice():
    with pytest.raises(StartupError, match="org/a is given twice"):
        with_models({}, ["org/a", "org/a"])
