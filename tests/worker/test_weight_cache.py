"""The weight cache: a later start computes nothing and answers alike, and no fault of the cache stops a start."""

import errno
import json
import logging
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo.protocol import host
from octavo.protocol.errors import StartupError
from octavo.worker.kernels.cpu.library import runnable_builds
from octavo.worker.loader import loader
from octavo.worker.loader.cache import files, keys
from octavo.worker.loader.cache.files import EntryWriter, UnusableError, map_entry
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.layouts import PanelLayout
from octavo.worker.startup.sizing import MemoryProfiler
from support.engine import Engine
from support.gguf_models import save_original
from support.hybrids import save_hybrid
from support.llama_cpp import convert, llama_cpp_source
from support.models import random_ids, save_model
from support.observing import observe_on_ranks
from support.quantised import save_packed

KEY = b"k" * 16


def save_tied_with_a_head(folder):
    config = Path(save_model(folder), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    return folder


def save_gguf(folder):
    return convert(
        llama_cpp_source(),
        save_original(folder / "original", "llama", intermediate_size=128),
        folder / "model.gguf",
        "MOSTLY_Q8_0",
    )


MODELS = {
    "int8, tied": (lambda folder: save_model(folder, tie_word_embeddings=True), {"quantize": "int8"}),
    "int4, with a head of its own though tied": (save_tied_with_a_head, {"quantize": "int4"}),
    "fp8": (save_model, {"quantize": "fp8"}),
    "experts and latent attention": (lambda folder: save_model(folder, "deepseek_v3"), {"quantize": "int8"}),
    "gains that are changed in place": (lambda folder: save_model(folder, "gemma3_text"), {"quantize": "int8"}),
    "an encoder": (lambda folder: save_model(folder, "t5"), {"quantize": "int8"}),
    "a hybrid": (save_hybrid, {"quantize": "int8"}),
    "the transformers back end": (save_model, {"quantize": "int8", "model_impl": "transformers"}),
    "GGUF": (save_gguf, {}),
    "GPTQ with act-order": (lambda folder: save_packed(folder, "gptq4-act-order")[0], {}),
}


@pytest.fixture
def cache(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "octavo")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "octavo").mkdir()
    return tmp_path / "octavo" / "weights"


def answer(model, **settings):
    engine = Engine.of(model, **{"quantize": "int8", "max_length": 64} | settings)
    return scores(engine), engine.weight_bytes


def scores(engine):
    return [(step.top_ids, step.top_logprobs) for step in engine.generate(random_ids(9), 3, logprobs=5).scores]


@pytest.fixture(scope="module")
def expected(tiny):
    return answer(tiny, weight_cache_gb=0)


def write_entry(folder, number, size_bytes=1000, limit_bytes=10**6):
    writer = EntryWriter(path := folder / f"{number:032x}.weights", KEY, limit_bytes)
    writer.append(memoryview(bytes([number]) * size_bytes))
    writer.commit(b"index")
    writer.close()
    os.utime(path, (number, number))
    return path


@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.slow] * (one == "GGUF")) for one in MODELS])
def test_a_later_start_uses_no_weights_of_the_checkpoint_and_answers_alike(name, cache, tmp_path, monkeypatch, caplog):
    save, settings = MODELS[name]
    model, settings = save(tmp_path / "model"), {"quantize": None} | settings
    first = answer(model, **settings)
    caplog.clear()
    stored = Checkpoint.stored
    monkeypatch.setattr(Checkpoint, "stored", lambda self, name: torch.zeros_like(stored(self, name)))
    for method in ("place", "floats", "float32", "codes", "experts", "by_head"):
        monkeypatch.setattr(PanelLayout, method, None)
    monkeypatch.setattr("octavo.worker.loader.stored.QuantizedReader.read", lambda *_: None)
    monkeypatch.setattr("octavo.worker.loader.gguf.tensors.decode", None)
    choose, fail = loader.choose_rounding, Mock(side_effect=AssertionError)
    monkeypatch.setattr(loader, "choose_rounding", lambda *layer: choose(*layer) and fail)
    assert answer(model, **settings) == first
    assert "mapped" in caplog.text
    assert "WARNING" not in caplog.text
    assert str(tmp_path / "model") not in Path("/proc/self/maps").read_text()


def test_floats_random_weights_and_a_bound_of_zero_keep_nothing(tiny, cache):
    for settings in ({"quantize": None}, {"random_weights": True}, {"weight_cache_gb": 0}):
        answer(tiny, **settings)
    assert not cache.exists()


def test_the_folder_is_a_setting_and_is_private(tiny, cache, tmp_path):
    answer(tiny, weight_cache_folder=str(folder := tmp_path / "other" / "folder"))
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    assert not cache.exists()


def test_a_checkpoint_edited_in_place_with_its_times_restored_is_read_again(tiny, expected, cache, tmp_path, caplog):
    model = shutil.copytree(tiny, tmp_path / "model")
    assert answer(model) == expected
    before, tensors = (path := model / "model.safetensors").stat(), load_file(path)
    tensors["model.layers.1.mlp.up_proj.weight"] = tensors["model.layers.1.mlp.up_proj.weight"] * 2
    save_file(tensors, tmp_path / "edited", {"format": "pt"})
    with path.open("r+b") as file:
        file.write((tmp_path / "edited").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    assert answer(model) == answer(model, weight_cache_gb=0) != expected
    assert "has changed since" in caplog.text
    assert len(list(cache.iterdir())) == 1


def test_each_choice_that_shapes_the_bytes_has_its_own_file(tiny, cache, tmp_path):
    choices = [{}, {"quantize": "fp8"}, {"quantize": "int4"}, {"dtype": "bfloat16"}, {"dtype": "float32"}]
    choices += [{"hf_overrides": {"num_hidden_layers": 1}}, {"speculate": save_model(tmp_path / "draft")}]
    choices += [{"cpu_kernels": build} for build in runnable_builds()[1:]]
    for count, settings in enumerate(choices, 1):
        answer(tiny, **settings)
        assert len(list(cache.iterdir())) == count, settings
    answer(tiny, max_length=32, max_sequences=2)
    assert len(list(cache.iterdir())) == len(choices)


@pytest.mark.slow
def test_ranks_that_start_at_once_each_map_their_own_file(cache, tmp_path):
    model = save_packed(tmp_path, "awq")[0]
    first = observe_on_ranks([model], 2)
    for path in cache.iterdir():
        (tmp_path / path.name).hardlink_to(path)
    assert observe_on_ranks([model], 2) == first
    assert [path.stat().st_nlink for path in cache.iterdir()] == [2, 2], "a rank has made its file again"


@pytest.mark.parametrize("name", ["quantization/rounding.py", "kernels/cpu/_portable.so"])
def test_other_code_or_other_kernels_outdate_a_file(name, tiny, expected, cache, tmp_path, monkeypatch, caplog):
    (path := tmp_path / "worker" / name).parent.mkdir(parents=True)
    monkeypatch.setattr(keys, "worker", SimpleNamespace(__path__=[tmp_path / "worker"]))
    monkeypatch.setattr(keys, "software", keys.software.__wrapped__)
    for content in (b"old", b"new"):
        path.write_bytes(content)
        assert answer(tiny) == expected
    assert "has changed since" in caplog.text


def test_a_file_of_other_layers_is_left_where_it_differs(tiny, cache, monkeypatch, caplog):
    answer(tiny)
    [path] = cache.iterdir()
    monkeypatch.setattr(keys, "file_name", lambda *_: path.name)
    other = {"hf_overrides": {"num_hidden_layers": 1}}
    assert answer(tiny, **other) == answer(tiny, weight_cache_gb=0, **other)
    assert "holds other layers" in caplog.text
    assert not list(cache.iterdir())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def replace_with_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


def replace_with_a_link(path):
    path.symlink_to(path.rename(path.parent.with_name("elsewhere")))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: path.chmod(0o666),
        replace_with_a_link,
        replace_with_a_pipe,
    ],
)
def test_a_damaged_file_is_made_again(damage, tiny, expected, cache, caplog):
    answer(tiny)
    [path] = cache.iterdir()
    damage(path)
    assert answer(tiny) == expected
    assert "are not used" in caplog.text
    assert "mapped" not in caplog.text
    assert answer(tiny) == expected
    assert "mapped" in caplog.text


def test_any_cut_or_changed_byte_is_found(tmp_path):
    path, pick = write_entry(tmp_path, 1, 300), random.Random(0)
    whole = path.read_bytes()
    assert map_entry(path, KEY)[1] == b"index"
    for place in range(len(whole)):
        for content in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ pick.randint(1, 255)]) + whole[place + 1 :],
        ):
            path.write_bytes(content)
            with pytest.raises(UnusableError):
                map_entry(path, KEY)


@pytest.mark.parametrize("fault", ["no folder", "a failed write", "a low disk", "a small bound"])
def test_a_cache_that_cannot_be_written_costs_a_warning(fault, tiny, expected, cache, monkeypatch, caplog):
    limits, settings = resource.getrlimit(resource.RLIMIT_FSIZE), {}
    if fault == "no folder":
        cache.write_text("")
    elif fault == "a low disk":
        monkeypatch.setattr(files, "_SPARED_BYTES", 1 << 60)
    elif fault == "a small bound":
        cache.mkdir()
        other, settings = write_entry(cache, 1), {"weight_cache_gb": 1e-4}
    try:
        if fault == "a failed write":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        assert answer(tiny, **settings) == expected
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caplog.text.count("are not saved") == 1
    assert list(cache.glob("*")) == ([other] if fault == "a small bound" else [])


def test_a_cache_on_a_read_only_disk_is_still_used(tiny, expected, cache, monkeypatch, caplog):
    answer(tiny)
    monkeypatch.setattr(os, "utime", Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    assert answer(tiny) == expected
    assert "mapped" in caplog.text


def test_a_refused_checkpoint_is_refused_again(tiny, cache, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    extra = {"model.layers.0.mlp.up_proj.scale": torch.ones(1)}
    save_file(load_file(Path(tiny, "model.safetensors")) | extra, model / "model.safetensors")
    for _ in range(2):
        with pytest.raises(StartupError, match="no place for"):
            answer(model)
        assert not list(cache.iterdir())


def test_a_writer_is_left_alone_while_it_lives_and_cleared_up_after_a_kill(tmp_path):
    program = (
        "import pathlib, runpy, sys; Writer = runpy.run_path(sys.argv[1])['EntryWriter']; "
        "writer = Writer(pathlib.Path(sys.argv[2]), bytes(16), 10**9); writer.append(memoryview(bytes(3 << 20))); "
        "print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, files.__file__, tmp_path / f"{1:032x}.weights"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        [partial] = tmp_path.iterdir()
        first = write_entry(tmp_path, 1)
        assert set(tmp_path.iterdir()) == {partial, first}
        process.kill()
    second = write_entry(tmp_path, 2)
    assert set(tmp_path.iterdir()) == {first, second}


def test_two_servers_that_start_at_once_leave_one_whole_file(tiny, expected, cache, monkeypatch, caplog):
    commit, others = EntryWriter.commit, []

    def commit_after_another_start(writer, index):
        monkeypatch.setattr(EntryWriter, "commit", commit)
        others.append(answer(tiny))
        commit(writer, index)

    monkeypatch.setattr(EntryWriter, "commit", commit_after_another_start)
    assert [answer(tiny), *others, answer(tiny)] == [expected] * 3
    assert (caplog.text.count("saved"), caplog.text.count("mapped"), len(list(cache.iterdir()))) == (2, 1, 1)


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    (notes := tmp_path / "notes.weights").write_bytes(bytes(5000))
    first, _, third = (write_entry(tmp_path, number) for number in (1, 2, 3))
    map_entry(first, KEY)
    fourth = write_entry(tmp_path, 4, limit_bytes=3500)
    assert set(tmp_path.iterdir()) == {notes, first, third, fourth}


def test_another_users_file_is_neither_used_nor_evicted(tmp_path, monkeypatch):
    path = write_entry(tmp_path, 1)
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    with pytest.raises(UnusableError, match="another user"):
        map_entry(path, KEY)
    files.evict(tmp_path, 0)
    assert path.exists()


def test_a_model_runs_on_after_its_file_is_evicted(tiny, expected, cache):
    answer(tiny)
    engine = Engine.of(tiny, quantize="int8", max_length=64)
    host.drop_mapped_pages(list(cache.iterdir()))
    files.evict(cache, 0)
    assert not list(cache.iterdir())
    assert scores(engine) == expected[0]


def test_a_file_that_gets_no_huge_pages_is_copied_to_them(tiny, expected, cache, monkeypatch, caplog):
    answer(tiny)
    monkeypatch.setattr(host, "huge_mapped_bytes", lambda: 0)
    monkeypatch.setattr("octavo.worker.loader.cache.loader._PIECE_BYTES", 1 << 16)
    engine = Engine.of(tiny, quantize="int8", max_length=64)
    assert scores(engine) == expected[0]
    assert "copied to memory" in caplog.text
    assert str(cache) not in Path("/proc/self/maps").read_text()


def test_mapped_weights_do_not_count_as_free_memory(tiny, cache, monkeypatch):
    spare_bytes, seen = MemoryProfiler.spare_bytes, []
    monkeypatch.setattr(host, "free_bytes", lambda: 10**10)
    monkeypatch.setattr(MemoryProfiler, "spare_bytes", lambda self: seen.append(spare_bytes(self)) or seen[-1])
    answer(tiny)
    answer(tiny)
    assert seen[0] - seen[-1] == next(cache.iterdir()).stat().st_size


def test_what_was_read_of_a_checkpoint_leaves_the_resident_memory(tmp_path):
    def resident_bytes():
        return sum(one.rss for one in psutil.Process().memory_maps() if one.path == str(path))

    save_file({"ones": torch.ones(1 << 18)}, path := tmp_path / "model.safetensors")
    ones = Checkpoint("model", [path]).stored("ones")
    assert ones.sum() == 1 << 18
    assert resident_bytes() >= ones.nbytes
    host.drop_mapped_pages([path])
    assert resident_bytes() == 0
    assert ones.sum() == 1 << 18
    ones.add_(1)
    host.drop_mapped_pages([path])
    assert ones.sum() == 2 << 18
