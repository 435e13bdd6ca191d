"""`ModelFiles` over the real `huggingface_hub`: a file that is absent differs from one that was not fetched."""

import shutil
import threading
import time

import numpy as np
import pytest
from huggingface_hub import close_session, constants

from octavo.protocol.errors import StartupError
from octavo.protocol.storage.model_files import ModelFiles
from support.gguf_files import LLAMA_METADATA, llama_tensors, write_gguf
from support.hub import COMMIT, Hub

TEMPLATE = "additional_chat_templates/tool_use.jinja"
PRESENT = ["config.json", "generation_config.json", "chat_template.jinja", TEMPLATE]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in PRESENT:
        (path := tmp_path / "repository" / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
    with Hub(tmp_path / "repository", tmp_path / "home") as hub:
        endpoint, hub.cache = hub.env["HF_ENDPOINT"], tmp_path / "cache"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between the library's retries
        yield hub


def fetched():
    files = ModelFiles("org/on-main")
    assert files.fetch("added_tokens.json") is None
    found = [name for name in PRESENT[:-1] if files.fetch(name)]
    files.fetch_named_templates()
    return found + [TEMPLATE] * files.has(TEMPLATE)


def forget_what_is_absent():
    """Other programs leave a cache that has only the files. It is a copy, since the library remembers by path."""
    cache, notes = constants.HF_HUB_CACHE, shutil.ignore_patterns("trees", ".no_exist")
    constants.HF_HUB_CACHE = shutil.copytree(cache, f"{cache}-copy", symlinks=True, ignore=notes)


@pytest.mark.parametrize("lists", [True, False], ids=["the hub", "a mirror"])
@pytest.mark.parametrize("begun", [False, True], ids=["an empty cache", "another program's partial cache"])
def test_whichever_connection_drops_every_file_arrives(hub, lists, begun):
    hub.lists = lists
    for drop in range(1, 30):
        constants.HF_HUB_CACHE = str(hub.cache / str(drop))
        if begun:
            hub.drop = None
            ModelFiles("org/on-main").fetch("chat_template.jinja")
            forget_what_is_absent()
        hub.requests, hub.drop = 0, drop
        assert fetched() == PRESENT
        if hub.requests < drop:
            break
    assert 6 < drop < 29


def test_logged_progress_starts_no_thread(hub):
    fetched()
    bars = [thread.tqdm_cls.__name__ for thread in threading.enumerate() if hasattr(thread, "tqdm_cls")]
    assert "LoggedProgress" not in bars


@pytest.mark.parametrize("status", [503, 429, 401, 403])
@pytest.mark.parametrize("own", [True, False], ids=["our cache", "another program's"])
def test_a_cached_model_is_whole_while_the_hub_fails(hub, status, own):
    fetched()
    if not own:
        forget_what_is_absent()
    hub.status, hub.requests = status, 0
    assert fetched() == PRESENT
    assert hub.requests == (1 if own else 3)


def test_a_cached_model_is_whole_behind_a_proxy_that_refuses(hub, monkeypatch):
    """The stand-in is the proxy too, and answers CONNECT with 501."""
    fetched()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace("http:", "https:")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    for name, value in (("https_proxy", hub.env["HF_ENDPOINT"]), ("no_proxy", "")):
        monkeypatch.setenv(name, value)
    close_session()
    try:
        assert fetched() == PRESENT
        with pytest.raises(StartupError, match=r"cannot load org/open: .*501"):
            ModelFiles("org/open")
    finally:
        close_session()


@pytest.mark.parametrize("lists", [True, False])
def test_an_outage_during_the_first_download_is_an_error(hub, lists):
    hub.lists, files = lists, ModelFiles("org/on-main")
    hub.status = 503
    with pytest.raises(StartupError, match=r"cannot download generation_config.json of org/on-main into /.*503"):
        files.fetch("generation_config.json")


@pytest.mark.parametrize("offline", [True, False])
def test_a_download_that_was_interrupted_is_not_taken_for_the_whole_model(hub, offline, monkeypatch):
    ModelFiles("org/on-main").fetch("chat_template.jinja")
    hub.status = 503
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(StartupError, match=r"cannot download generation_config\.json"):
        fetched()


SHARDS = [f"UD-Q4_K_XL/m-UD-Q4_K_XL-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.fixture
def gguf_hub(hub):
    """It has a config.json too, as many such repositories do."""
    tensors = llama_tensors() | {"rope_freqs.weight": np.arange(1, 9, dtype=np.float32)}
    (hub.folder / "UD-Q4_K_XL").mkdir()
    write_gguf(hub.folder / "UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", LLAMA_METADATA, tensors, split_max_tensors=8)
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-Q8_0.gguf"):
        write_gguf(hub.folder / name, LLAMA_METADATA, tensors)
    return hub


@pytest.mark.parametrize(
    ("model", "has_config", "serves_ranges", "expected"),
    [
        ("org/on-main", True, True, ["m-Q4_K_M.gguf"]),
        ("org/on-main", False, True, ["m-Q4_K_M.gguf"]),
        ("hf.co/org/on-main:latest", False, True, ["m-Q4_K_M.gguf"]),
        ("org/on-main:q8_0", True, False, ["m-Q8_0.gguf"]),
        ("org/on-main/m-Q8_0.gguf", False, True, ["m-Q8_0.gguf"]),
        ("org/on-main:UD-Q4_K_XL", False, True, SHARDS),
    ],
)
def test_only_the_chosen_gguf_is_downloaded_and_not_for_its_config(
    gguf_hub, model, has_config, serves_ranges, expected
):
    def weights():
        return [name for name in gguf_hub.downloads if name != "config.json"]

    gguf_hub.serves_ranges = serves_ranges
    if not has_config:
        (gguf_hub.folder / "config.json").unlink()
    config = (files := ModelFiles(model)).read_json("config.json")
    assert (config["rope_parameters"]["freq_factors"], files.commit, weights()) == ([*range(1, 9)], COMMIT, [])
    assert files.fetch("chat_template.jinja") is None
    assert (paths := files.gguf.download()) == [files.folder / name for name in expected]
    assert weights() == expected

    gguf_hub.requests = 0
    assert (ModelFiles(model, COMMIT).gguf.download(), gguf_hub.requests) == (paths, 0)  # as when an actor restarts
    constants.HF_HUB_OFFLINE = True
    close_session()
    assert ModelFiles(model).read_json("config.json") == config


def test_a_repository_gives_its_other_weights_unless_a_gguf_is_named(gguf_hub):
    (gguf_hub.folder / "model.safetensors").touch()
    assert ModelFiles("org/on-main").gguf is None
    assert ModelFiles("org/on-main:Q8_0").gguf.name == "m-Q8_0.gguf"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("org/on-main:Q5_K_M", "no GGUF model in Q5_K_M.*m-UD-Q4_K_XL, m-Q4_K_M, m-Q8_0$"),
        ("org/on-main:Q4_K_XL", "the shard .*00002-of-00002.gguf is missing"),
        ("org/typo:Q8_0", "neither a folder nor a hub model"),
        ("org/gated:Q8_0", "it is gated"),
    ],
)
def test_a_gguf_that_cannot_be_had_is_explained_before_any_download(gguf_hub, model, cause):
    (gguf_hub.folder / SHARDS[1]).unlink()
    with pytest.raises(StartupError, match=cause):
        ModelFiles(model).read_json("config.json")
    assert not gguf_hub.downloads
