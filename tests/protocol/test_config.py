import contextlib
import re
import tomllib
from pathlib import Path

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from typer.testing import CliRunner

import octavo
from octavo.protocol import limits
from octavo.protocol.config.aliases import VLLM_FLAGS
from octavo.protocol.config.file import Config
from octavo.protocol.config.settings import TOPICS, parse_settings
from octavo.protocol.errors import StartupError
from octavo.services.cli import vllm
from octavo.services.cli.app import app
from octavo.services.supervisor import supervisor

FORMAT_1 = Path(__file__).with_name("config-format-1.toml")
CLEAN = FORMAT_1.read_text(encoding="utf-8")
HEAD = 'format = 1\nmodel = "org/model"\n'
SECRET = "sk-4f9a1c7e"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """The settings that `octavo serve --config` hands to its supervisor."""

    class Recorder:
        def __init__(self, settings, *_, **__):
            self.run = lambda: seen.append(settings)

    def run(content, *arguments, **variables):
        (path := tmp_path / "octavo.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        command = ["serve", *arguments] + ([] if "OCTAVO_CONFIG" in variables else ["--config", str(path)])
        result = CliRunner().invoke(app, command, env=variables, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return seen.pop()

    seen = []
    monkeypatch.setattr(supervisor, "Supervisor", Recorder)
    monkeypatch.setattr("octavo.protocol.logs.configure_logging", lambda *_: None)
    return run


@pytest.mark.parametrize(
    "rest",
    [
        'api_key = "k"\nquantize = "int8"\ncpu_kernels = "portable"\nspeculate = "ngram"\nray = "auto"',
        'quantize = "fp8"\nkv_cache_dtype = "fp8"\ngpu_trial = ["matmuls", "overlap", "cudnn", "step-graphs", "all"]',
        'join = "127.0.0.1:7000"\ncluster_key = "/etc/octavo/worker.key"\nspeculate = "org/draft"',
    ],
)
def test_the_settings_of_format_1_that_its_file_leaves_out_open_too(tmp_path, rest):
    (path := tmp_path / "octavo.toml").write_text(HEAD + rest)
    written, read = tomllib.loads(rest), msgspec.to_builtins(parse_settings(Config(path).values))
    assert {name: read[name] for name in written} == written


def test_a_file_of_format_1_opens_whole():
    written = tomllib.loads(CLEAN)
    read = msgspec.to_builtins(parse_settings(Config(FORMAT_1).values)) | {"format": 1}
    assert len(written) == 55
    assert {name: read[name] for name in written} == written


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace(" = ", "\t=  ").replace("\nmax", " \t\n   max"),
        CLEAN.replace("max_", "max-"),
        CLEAN.replace("# Every later", "# Every\xa0\u201clater\u201d"),
    ],
    ids=range(12),
)
def test_a_file_as_people_save_it_gives_the_same_settings(serve, content):
    assert serve(content) == parse_settings(Config(FORMAT_1).values | {"log_requests": True})


@pytest.mark.parametrize(
    ("rest", "key", "cause"),
    [
        ("tensor_paralel = 2", "tensor_paralel", "Did you mean tensor_parallel?"),
        ("Port = 1", "Port", "Did you mean port?"),
        ('"port " = 1', "'port '", "'port ': is not a setting"),
        ("\n[server]\nport = 1", "server", "settings go in no table"),
        ('port = "80"', "port", "port: expected `int | null`, got `str`"),
        ("port = 70000", "port", "<= 65535"),
        ("port.number = 1", "port.number", "got `object`"),
        ("memory_fraction = nan", "memory_fraction", "memory_fraction: expected"),
        ("revision = 2024-01-01", "revision", "revision: expected `str"),
        ('dtype = "fp16"', "dtype", "float16"),
        ("max-length = 9\nmax_length = 8", "max_length", "given twice"),
        ('name = "chat\xa0"', "name", "ends with a space"),
        ('model_alias = ["a", " b"]', "model_alias", "ends with a space"),
        ("# port = 1\nchat_template = '''\nport = 2\n'''\nport = -1", "port", "port: expected"),
        ('[lora]\na = "b"\nc = 3', "lora.c", "lora.c: expected `str`"),
        ('name = "a"\n[lora]\nname = "b"', "name", "comes after [lora]"),
        ("[hf_overrides]\nsliding_window = 8\nport = 1", "port", "comes after [hf_overrides]"),
        ("[tgi]\nport = 1", "port", "comes after [tgi]"),
        ("[tgi]\n\nmax_best_off = 1", "tgi.max_best_off", "Did you mean max_best_of?"),
        ("max_length = 8\n[mii]\nmax_length = 0", "mii.max_length", "mii.max_length: expected"),
        ('\ndevice = "gpu"', "device", "device: must be auto"),
        ('tls_key = "key.pem"', "tls_key", "needs tls_cert"),
        ("max_sequences = 8\nstep-tokens = 4", "step_tokens", "at least max_sequences"),
        ("[hf_overrides.text_config]\nport = 1", "port", "comes after [hf_overrides]"),
    ],
)
def test_a_bad_setting_is_named_with_the_cause(serve, rest, key, cause):
    with pytest.raises(StartupError, match=re.escape(f"octavo.toml: {key}: ")) as caught:
        serve(HEAD + rest)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("rest", "key", "place", "cause"),
    [
        ("port = 1\nport = 2\n", "port: ", "line 4,", "given twice"),
        ("port = 1\nport = 2", "port: ", "line 4,", "given twice"),
        ("device = cuda", "device: ", "line 3,", "Text goes in quotes"),
        ("random_weights = True", "random_weights: ", "line 3,", "lower case"),
        ("```", "", "line 3,", "Markdown fence"),
        ("port", "port: ", "line 3,", "Expected '='"),
        ("name = 'chat\nport = 1", "name: ", "end of document", "not valid TOML"),
        ("port: 80", "port: ", "line 3,", "Expected '='"),
        ('name = "chat\nport = 1', "name: ", "line 3,", "not valid TOML"),
        ('chat_template = """a\nport = 1\n', "chat_template: ", "end of document", "Unterminated string"),
        ('model_alias = [\n"a",\n', "model_alias: ", "end of document", "not valid TOML"),
        ('tls_cert = "C:\\octavo"', "tls_cert: ", "line 3,", "Unescaped"),
        ("port\xa0= 1", "port: ", "line 3,", "no-break space"),
        ("port = 1\xa0\n", "port: ", "line 3,", "no-break space"),
        ("\u200bport = 1", "", "line 3,", "zero width space"),
        ("name = \u201cchat\u201d", "name: ", "line 3,", "left double quotation mark"),
    ],
)
def test_bad_syntax_is_named_with_its_place_and_cause(serve, rest, key, place, cause):
    with pytest.raises(StartupError, match=rf"octavo\.toml: {key}not valid TOML: .*\(at {place}") as caught:
        serve(HEAD + rest)
    assert cause in str(caught.value)


def test_an_inline_table_may_hold_a_settings_name(serve):
    assert serve(HEAD + 'hf_overrides = { dtype = "float16" }\n[tgi]').hf_overrides == {"dtype": "float16"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "toml: the file must begin with `format = 1`"),
        ('model = "a"', "toml: the file must begin with `format = 1`"),
        ("\nformat = 2\nnew_setting = 1", "toml: format: this release reads format 1"),
        ('format = "1"', "toml: format: must be a whole number"),
        ("format = true", "toml: format: must be a whole number"),
        ("format = 1", "MODEL is required"),
        ((HEAD + 'name = "café"').encode("cp1252"), "line 3: the file must be saved as UTF-8"),
        (HEAD + "#" * limits.CONFIG_BYTES, "larger than the limit"),
        (HEAD + "a = " + "[" * 5000, "nested too deeply"),
        (HEAD + "port = " + "9" * 5000, "too long a number"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_used_says_why(serve, content, message):
    with pytest.raises(StartupError, match=message):
        serve(content)


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    for path, cause in ((tmp_path, "Is a directory"), (tmp_path / "none", "No such file")):
        with pytest.raises(StartupError, match=cause):
            Config(path)


@pytest.mark.parametrize(
    "line",
    [
        *("api_key = KEY", 'api_key = "KEY', 'api_key = "KEY "', 'api_key = ["KEY"]', 'api_key = "KEY\\q"', "KEY"),
        *("api_key: KEY", 'apikey = "KEY"', "api_key = \u201cKEY\u201d", 'api_key = "KEY"\napi_key = "KEY"'),
        *('[lora]\napi_key = "KEY"', '[hf_overrides]\napi_key = "KEY"', 'api_key = "KEY"\napi_key_file = "key"'),
    ],
)
def test_no_message_holds_the_key(serve, line):
    with pytest.raises(StartupError, match=r"toml: (api_?key: |not valid TOML: .* line \d)") as caught:
        serve(HEAD + line.replace("KEY", SECRET))
    assert SECRET[3:] not in str(caught.value)


@given(st.integers(0, len(CLEAN)), st.integers(0, 3), st.text("\"'[]{}=.#\\\n ,-_a1\xa0~", max_size=3))
@example(0, 0, "#\n")
def test_any_slip_of_the_hand_is_read_or_gets_a_key_or_a_place(tmp_path, start, removed, typed):
    (path := tmp_path / "slip.toml").write_text(CLEAN[:start] + typed + CLEAN[start + removed :], encoding="utf-8")
    try:
        assert Config(path).values
    except StartupError as error:
        assert re.search(r"toml: (.+: |the file must begin)", str(error))
        with contextlib.suppress(tomllib.TOMLDecodeError):
            assert tomllib.loads(path.read_text()) != tomllib.loads(CLEAN), "a harmless slip was refused"


def test_flags_override_variables_which_override_the_file(serve, tmp_path):
    text = HEAD + "port = 1\nmax_waiting = 2\nmax_restarts = 3\nrandom_weights = true"
    flags = ("--port", "0", "--no-random-weights")
    got = serve(text, *flags, OCTAVO_PORT="5", OCTAVO_MAX_WAITING="6", OCTAVO_CONFIG=str(tmp_path / "octavo.toml"))
    assert (got.port, got.max_waiting, got.max_restarts, got.random_weights) == (0, 6, 3, False)
    assert (got.model, serve(text, "other").model, serve(text, OCTAVO_MODEL="third").model) == (
        ("org/model", "other", "third")
    )
    assert serve(HEAD).port == 8000


def test_the_file_is_not_blamed_for_a_flag(serve):
    with pytest.raises(StartupError, match=r"^bad setting: device"):
        serve(HEAD + 'device = "cpu"', "--device", "gpu")


def test_the_sdk_reads_the_file_and_its_keywords_override_it(tmp_path):
    (path := tmp_path / "octavo.toml").write_text(HEAD + 'device = "gpu"')
    with pytest.raises(StartupError, match="toml: device: must be auto"):
        octavo.serve(config=path)
    with pytest.raises(StartupError, match=r"^bad setting: device: .* not 'tpu'"):
        octavo.serve(config=path, device="tpu")


def test_relative_paths_start_at_the_file(tmp_path, monkeypatch):
    for folder in ("etc/weights", "etc/adapter", "org/tokenizer"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    Path("etc/octavo.toml").write_text(
        'format = 1\nmodel = "weights"\ntokenizer = "org/tokenizer"\napi_key_file = "missing"\ntls_cert = "~/tls.pem"\n'
        'chat_template = "{{ messages }}"\n[lora]\na = "adapter"\nb = "org/adapter"\nc = "./missing"'
    )
    near = tmp_path / "etc"
    assert Config("etc/octavo.toml").values == {
        "model": f"{near}/weights",
        "tokenizer": "org/tokenizer",
        "api_key_file": f"{near}/missing",
        "tls_cert": "/home/someone/tls.pem",
        "chat_template": "{{ messages }}",
        "lora": {"a": f"{near}/adapter", "b": "org/adapter", "c": f"{near}/missing"},
    }


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("max_model_len", "max_length"), ("max-num-seqs", "max_sequences"), ("num_shard", "tensor_parallel")],
)
def test_another_servers_name_for_a_setting_is_answered_with_ours(serve, theirs, ours):
    with pytest.raises(StartupError, match=rf"toml: {theirs}: is not a setting. Did you mean {ours}\?"):
        serve(f"{HEAD}{theirs} = 8")
    with pytest.raises(StartupError, match=rf"Did you mean {ours}\?"):
        octavo.serve("org/model", **{theirs: 8})


def test_vllms_variable_is_the_key_unless_another_is_given(serve):
    assert serve(HEAD, VLLM_API_KEY=SECRET).api_key == SECRET
    assert serve(HEAD, VLLM_API_KEY=SECRET, OCTAVO_API_KEY="own").api_key == "own"
    assert serve(HEAD, "--api-key", "own", VLLM_API_KEY="").api_key == "own"
    assert serve(f'{HEAD}api_key_file = "/key"', VLLM_API_KEY=SECRET).api_key is None


@pytest.mark.parametrize("variable", ["OCTAVO_API_KEY", "OCTAVO_API_KEY_FILE", "VLLM_API_KEY", "OCTAVO_TLS_CERT"])
def test_a_variable_that_has_lost_its_secret_stops_start_up(serve, variable):
    with pytest.raises(StartupError, match=f"{variable} is set and empty"):
        serve(HEAD, **{variable: ""})


def test_an_empty_key_stops_start_up_however_it_is_given(serve):
    for content, *flags in ([f'{HEAD}api_key = ""'], [HEAD, "--api-key", ""], [HEAD, "--api-key-file="]):
        with pytest.raises(StartupError, match="api_key"):
            serve(content, *flags)
    for flags, variables in (([], {"API_KEY": ""}), (["--api-key="], {})):
        with pytest.raises(StartupError, match=r"(?i)api_key"):
            CliRunner().invoke(app, ["tgi", "--model-id", "m", *flags], env=variables, catch_exceptions=False)
    assert serve(HEAD, API_KEY="").api_key is None  # only TGI's launcher has that variable


@pytest.mark.parametrize("columns", [50, 80, 200])
def test_help_lists_every_flag_whole_under_its_topic_with_vllms_spellings(columns):
    text = CliRunner().invoke(app, ["serve", "--help"], terminal_width=columns).output
    _, *parts = re.split(r"(?m)^(\S.*):$", text)
    sections = {topic: set(re.findall(r"-[-\w]+", body)) for topic, body in zip(parts[::2], parts[1::2], strict=True)}
    assert list(sections)[:2] == ["Arguments", "Common settings"]
    for name in TOPICS.keys() - {"model", "tgi", "mii", "models"}:
        assert f"--{name.replace('_', '-')}" in sections[TOPICS[name]]
    for flag, name in VLLM_FLAGS.items():
        assert flag.split()[0] in sections[TOPICS[name]]
        assert flag.split()[0] in {*vllm._RENAMED, *vllm._REWRITTEN, *vllm._CHOICES, "--enable-lora"}
