"""The host's own troubles: a run folder that is deleted, and a disk that is full."""

import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

import octavo
from support.adapters import save_adapter
from support.servers import Server, command, wait_until


@pytest.fixture
def home(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("OCTAVO_RUN_DIR", f"{folder}/home")
        yield Path(folder, "home")


def full_disk(size_bytes):
    """A limit on the size of files fails a write as a full disk does, and needs no root."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, size_bytes))}


def test_after_the_run_folder_is_deleted_actors_restart_with_their_adapters_and_stop_finds_them(tiny, home, tmp_path):
    first, second = (save_adapter(tiny, tmp_path / str(seed), seed, target_modules=["q_proj"]) for seed in range(2))
    with Server(tiny, "--lora", f"first={first}", "--lora-folder", tmp_path) as server:
        server._log = server._log.rename(home.parent / "log")
        assert server.ready().call("/v1/load_lora_adapter", {"lora_name": "second", "lora_path": "1"})[0] == 200
        expected = [server.tokens([1, 2], 8, model=name) for name in (tiny, "first", "second")]
        [worker] = server.pids("worker")
        shutil.rmtree(second)
        shutil.rmtree(home.rename(home.with_name("deleted")))
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: server.record)
        assert server.name in command("ps").stdout
        for next_to_die in ("scheduler", None):
            server.wait_until_whole()
            assert [server.tokens([1, 2], 8, model=name) for name in (tiny, "first", "second")] == expected
            if next_to_die:
                os.kill(*server.pids(next_to_die), signal.SIGKILL)
                wait_until(lambda: "scheduler is back" in server.log)
        with server.sdk() as client:
            assert sorted(client.adapters()) == ["first", "second"]
        assert command("stop", server.name).returncode == 0
        assert (server.process.wait(), list(home.iterdir())) == (0, [])


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit, which only Linux has")
def test_an_adapter_that_meets_a_full_disk_is_unavailable_and_loads_later(tuned_server, tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path, 7, target_modules=["q_proj"])
    worker = psutil.Process(*tuned_server.pids("worker"))
    usual = worker.rlimit(psutil.RLIMIT_FSIZE)
    with tuned_server.sdk() as client:
        worker.rlimit(psutil.RLIMIT_FSIZE, (100, usual[1]))
        try:
            with pytest.raises(octavo.UnavailableError, match=f"cannot write .* to {tuned_server.record.folder}"):
                client.load_adapter("late", adapter)
        finally:
            worker.rlimit(psutil.RLIMIT_FSIZE, usual)
        client.load_adapter("late", adapter)
        with pytest.raises(octavo.RequestError, match=r"load_inplace.*replace=True"):
            client.load_adapter("tuned", adapter)
        client.unload_adapter("late")


@pytest.mark.parametrize(("verb", "size_bytes"), [("serve", 10), ("serve", 600), ("generate", 10)])
def test_a_full_disk_at_start_up_is_named_and_leaves_nothing(bare, home, verb, size_bytes):
    last = ("--port", 0) if verb == "serve" else ("hi",)
    run = command(verb, bare, *last, "--fake-workers", timeout=90, **full_disk(size_bytes))
    assert run.stderr.splitlines()[-1].startswith(f"error: cannot write to {home.resolve()}"), run.stderr
    assert list(home.iterdir()) == []
