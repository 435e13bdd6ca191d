"""Whatever becomes of the folder, it costs only a recomputation, and it stays private and within its limit."""

import errno
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from octavo.protocol.errors import StartupError
from octavo.worker.offload import files, folder
from octavo.worker.offload.files import SUBFOLDER, PageFiles, file_bytes
from support.engine import Engine
from support.models import random_ids, reference_tokens
from support.offload import finish_writes, page_files, restarted

PROMPT = random_ids(100)
CONTENT = memoryview(bytes(range(250)) * 16)


@pytest.fixture
def engine(tiny, tmp_path):
    """It has written the prompt's six pages, and then been restarted."""
    engine = Engine.of(tiny, kv_cache_tokens=512, kv_offload_folder=str(tmp_path / "new" / "kv"))
    engine.generate(PROMPT, 1)
    return restarted(engine)


def stored(engine):
    """The files, from the beginning of the prefix to its end."""
    return sorted(page_files(engine.runner.page_store.folder.files.path), key=lambda path: -path.stat().st_mtime_ns)


def cached_tokens(engine, tiny):
    outcome = engine.generate(PROMPT, 4)
    assert outcome.tokens == reference_tokens(tiny, PROMPT, 4)
    return outcome.cached_tokens


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


def test_files_are_private(engine, tmp_path):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "new").rglob("*")}
    assert (modes.pop("kv"), modes.pop(SUBFOLDER)) == (0o700, 0o700)
    assert list(modes.values()) == [0o600] * 7


@pytest.mark.parametrize("fault", ["writable", "another user's", "a file", "a link inside"])
def test_a_folder_that_others_could_fill_is_refused_by_name(tiny, tmp_path, monkeypatch, fault):
    (path := tmp_path / "kv").touch() if fault == "a file" else (path := tmp_path / "kv").mkdir()
    if fault == "writable":
        path.chmod(0o770)
    elif fault == "a link inside":
        (path / SUBFOLDER).symlink_to(tmp_path)
    elif fault == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    with pytest.raises(StartupError, match=f"--kv-offload-folder {path} cannot be used"):
        Engine.of(tiny, kv_offload_folder=str(path))


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "torn": lambda path, _: os.truncate(path, 1000),
    "empty": lambda path, _: os.truncate(path, 0),
    "too long": lambda path, _: path.write_bytes(path.read_bytes() + b"x"),
    "a bit of its content": lambda path, _: flip(path, 2000),
    "another version": lambda path, _: flip(path, 8),
    "another page's": lambda path, other: shutil.copy(other, path),
    "a pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
}


def test_a_bad_file_is_computed_and_written_again_and_logged_once(engine, tiny, caplog):
    for name, damage in DAMAGE.items():
        first, _, _, bad, *_ = stored(engine)
        damage(bad, first)
        assert cached_tokens(engine, tiny) == 48, name
        engine = restarted(engine)
        assert cached_tokens(engine, tiny) == 96, name
        engine = restarted(engine)
    [line] = warnings(caplog)
    assert "truncated or damaged" in line


def test_a_deleted_folder_is_made_again(engine, tiny, tmp_path, caplog):
    for _ in range(2):
        shutil.rmtree(tmp_path / "new")
        assert cached_tokens(engine, tiny) == 0
        engine = restarted(engine)
        assert cached_tokens(engine, tiny) == 96
        engine = restarted(engine)
    [line] = warnings(caplog)
    assert "was deleted" in line


def test_a_full_disk_is_logged_once_and_writing_resumes_with_room(engine, tiny, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", full)
        for seed in (1, 2):
            engine.generate(random_ids(100, seed), 1)
        finish_writes(engine)
    [line] = warnings(caplog)
    assert "No space left" in line
    assert len(list(stored(engine)[0].parent.iterdir())) == 7
    engine = restarted(engine)
    assert engine.generate(random_ids(100, 1), 1).cached_tokens == 0
    assert restarted(engine).generate(random_ids(100, 1), 1).cached_tokens == 96


@pytest.mark.parametrize("call", ["has", "read"])
def test_a_disk_that_hangs_holds_up_no_other_request_and_its_own_only_for_a_while(engine, tiny, monkeypatch, call):
    own, is_back, is_stuck = getattr(PageFiles, call), threading.Event(), threading.Event()
    monkeypatch.setattr(PageFiles, call, lambda *given: is_stuck.set() or (is_back.wait(60) and own(*given)))
    monkeypatch.setattr(folder, "STALL_S", 1e9)
    waiting = engine.submit(PROMPT, 20)
    while not is_stuck.is_set():
        engine.turn()
    short = engine.submit([1, 2, 3], 9)
    while not short.endings:
        engine.turn()
    assert (short.endings, waiting.tokens) == ([None], [])
    monkeypatch.setattr(folder, "STALL_S", 0)
    while not waiting.tokens:
        engine.turn()
    is_back.set()  # the load must no longer write to its pages, which have new owners
    engine.runner.page_store.folder.reader.submit(int).result()
    engine.finish()
    assert (waiting.tokens, waiting.cached_tokens) == (reference_tokens(tiny, PROMPT, 20), 0)


def test_the_least_recently_used_go_first_and_nothing_else_is_deleted(tmp_path):
    own, size_bytes = PageFiles(tmp_path, b"model", 4 * file_bytes(len(CONTENT))), file_bytes(len(CONTENT))
    with files.open_folder(tmp_path) as descriptor:
        foreign = [tmp_path / f"{'0' * 32}.kv", tmp_path / SUBFOLDER / "notes.kv"]
        for path in foreign:
            path.write_bytes(bytes(50_000))
            os.utime(path, (0, 0))
        for time_ns, key in enumerate([b"a", b"b", b"c", b"d", b"a", b"e", b"f"], 1):
            if not own.touch(descriptor, key, time_ns * 10**9):
                own.write(descriptor, key, CONTENT, time_ns * 10**9)
        assert [key for key in b"abcdef" if own.has(descriptor, bytes([key]))] == list(b"adef")
        (tmp_path / SUBFOLDER / "partial").write_bytes(b"left by a kill")
        PageFiles(tmp_path, b"another model", size_bytes).trim(descriptor)
        assert [key for key in b"abcdef" if own.has(descriptor, bytes([key]))] == list(b"f")
    assert all(path.exists() for path in foreign) and len(list((tmp_path / SUBFOLDER).iterdir())) == 3


def test_writers_that_share_a_folder_keep_to_one_limit_together(tmp_path):
    def write(model):
        own, most = PageFiles(tmp_path, model, 20 * file_bytes(len(CONTENT))), 0
        with files.open_folder(tmp_path) as descriptor:
            for number in range(100):
                own.write(descriptor, bytes([number]), CONTENT, number)
                most = max(most, len(os.listdir(descriptor)))
        return most

    with ThreadPoolExecutor(3) as threads:
        assert max(threads.map(write, [b"a", b"b", b"c"])) <= 22
    assert len(page_files(tmp_path)) == 20


def test_a_disk_that_is_nearly_full_is_left_its_last_bytes(tmp_path, monkeypatch):
    own = PageFiles(tmp_path, b"model", 10**9)
    with files.open_folder(tmp_path) as descriptor:
        own.write(descriptor, b"a", CONTENT, 1)
        sizes = list(os.statvfs(tmp_path))
        monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result([*sizes[:4], 0, *sizes[5:]]))
        with pytest.raises(OSError, match="GB free"):
            own.write(descriptor, b"b", CONTENT, 2)
    assert len(page_files(tmp_path)) == 1
