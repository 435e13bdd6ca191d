"""Loading and unloading models while a deployment serves, by command and on demand."""

import concurrent.futures
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import octavo
from octavo.protocol import host
from support.servers import Server, alive, command, streamed_tokens, wait_until
from support.several_models import SeveralModels, made_up, save_bare

FAKE = {"fake_workers": True, "fake_step_ms": 2}


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        yield threads


@pytest.mark.quick
def test_a_deployment_that_began_with_one_model_gains_and_loses_models(tmp_path, pool):
    first, second = save_bare(tmp_path / "first"), save_bare(tmp_path / "second", 500)
    with SeveralModels(tmp_path, {}, model=first, served_model_name="first", **FAKE) as server:
        assert "models" not in server.ready().status()
        done = command("load", server.name, "second", "--max-length", 9000, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert [server.ask(name) for name in ("first", "second")] == [(200, made_up(1000)), (200, made_up(500))]
        assert server.openai.models.retrieve("second").max_model_len == 9000

        with server.sdk() as client:
            with pytest.raises(octavo.StartupError, match="'second' is already in the deployment"):
                client.load_model(first, served_model_name="second")
            with pytest.raises(octavo.StartupError, match="missing is not a"):
                client.load_model(tmp_path / "missing")
            with pytest.raises(octavo.StartupError, match="port is shared by all models"):
                client.load_model(second, served_model_name="third", port=1)
            with pytest.raises(octavo.UnknownModelError, match="The models are 'first', 'second'"):
                client.unload_model("third")

            # A frozen worker keeps the stream open, and so the drain going, for as long as the test needs.
            processes, [worker] = server.processes("first"), server.pids("worker", model="first")
            chunks = server.stream("first", 300)
            os.kill(worker, signal.SIGSTOP)
            unloading = pool.submit(client.unload_model, "first")
            server.wait_for(first="draining")
            assert server.ask("first") == (503, "'first' is being unloaded")
            assert server.ask("second")[0] == 200
            os.kill(worker, signal.SIGCONT)
            assert streamed_tokens(chunks) == made_up(1000, 300)
            unloading.result()
            assert not alive(processes)
            assert server.ask("first")[0] == 404
            assert server.ask(None) == (200, made_up(500))

            assert command("unload", server.name, "second").returncode == 0
            assert server.has_only_a_gateway()
            assert [server.ask(None)[0], server.call("/health")[0], server.call("/ui/state")[0]] == [503, 503, 200]
            client.load_model("first")
            assert client.generate([1, 2], max_new_tokens=6)[0].token_ids == made_up(1000)
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    """Any two of `a`, `b` and `c` fit in memory."""
    folder, size_bytes = tmp_path_factory.mktemp("lazy"), 0.9 * host.free_bytes()
    tables = {
        name: {"model": save_bare(folder / name, 1000, int((share * size_bytes - host.GIB / 2) / 1.1))}
        for name, share in {"a": 0.4, "b": 0.4, "c": 0.4, "huge": 2}.items()
    }
    tables["brief"] = {"model": save_bare(folder / "brief", 300), "idle_unload_s": 0.2}
    tables["embedder"] = tables["brief"] | {"task": "embed"}
    with SeveralModels(folder, tables, lazy=True, **FAKE) as server:
        server.folder = folder
        yield server.ready()
        assert "Traceback" not in server.log


def test_a_lazy_model_loads_once_for_its_first_requests_and_is_freed_when_idle(lazy, pool):
    assert lazy.has_only_a_gateway()
    assert {card.state for card in lazy.openai.models.list()} == {"unloaded"}
    assert [lazy.call(path)[0] for path in ("/health", "/ui/state")] == [200, 200]
    assert lazy.ask(str(lazy.folder / "a"))[0] == 404  # only the listed names load anything
    assert lazy.has_only_a_gateway()

    assert list(pool.map(lazy.ask, ["brief"] * 4)) == [(200, made_up(300))] * 4
    assert lazy.models()["brief"]["loads"] == 1
    lazy.wait_for(brief="unloaded")
    assert lazy.has_only_a_gateway()

    with octavo.connect(lazy.name, model="brief") as client:
        lazy.wait_for(brief="unloaded")
        # This outlasts idle_unload_s, and the supervisor's longest sleep.
        assert client.generate([1, 2], max_new_tokens=700)[0].token_ids == made_up(300, 700)
    assert lazy.models()["brief"]["loads"] == 3
    lazy.wait_for(brief="unloaded")


def test_a_request_that_names_no_model_loads_only_the_first_that_can_do_its_task(lazy):
    before = {name: one["loads"] for name, one in lazy.models().items()}
    code, reply = lazy.call("/embed", {"inputs": [[1, 2]]})
    assert code == 200, reply
    assert {name: one["loads"] for name, one in lazy.models().items()} == before | {"embedder": 1}
    lazy.wait_for(embedder="unloaded")


def test_the_least_recently_used_idle_model_makes_room_and_a_busy_one_does_not(lazy):
    assert [lazy.ask(name)[0] for name in "abac"] == [200] * 4
    assert [lazy.states()[name] for name in "abc"] == ["ready", "unloaded", "ready"]

    code, message = lazy.ask("huge")
    assert code == 503
    assert message.startswith("there is no room for 'huge': it needs about")
    assert [lazy.states()[name] for name in "abc"] == ["ready", "unloaded", "ready"]

    streams = [lazy.send("/v1/completions", {"model": name, "prompt": [1], "max_tokens": 90_000}) for name in "ac"]
    wait_until(lambda: lazy.status()["running"] == 2)
    code, message = lazy.ask("b")
    assert code == 503
    assert message.endswith("The rest is held by 'a' (busy), 'c' (busy)")

    # A gateway that dies lets go of what it held.
    os.kill(lazy.pids("gateway")[0], signal.SIGKILL)
    assert lazy.ask("b") == (200, made_up(1000))
    assert sorted(lazy.states()[name] for name in "ac") == ["ready", "unloaded"]
    for stream in streams:
        stream.close()


def test_a_load_that_hangs_or_fails_holds_up_no_other(bare, tmp_path, pool):
    hangs, mended = save_bare(tmp_path / "hangs"), save_bare(tmp_path / "mended")
    os.rename(Path(mended, "config.json"), tmp_path / "config.json")
    tables = {"steady": {"model": bare, "max_restarts": 0}, "mended": {"model": mended, "lazy": True}}
    tables["hangs"] = {"model": hangs, "lazy": True, "max_waiting": 2}
    tables["late"] = {"model": hangs, "lazy": True, "load_timeout_s": 0.01}
    with SeveralModels(tmp_path, tables, **FAKE) as server:
        request = {"model": "hangs", "prompt": [1], "max_tokens": 1}
        waiting = [server.ready().send("/v1/completions", request) for _ in range(2)]
        folder = str(Path(server.record.folder, "m2"))
        worker = wait_until(lambda: [one for one in server.children() if {folder, "octavo.worker"} <= {*one.cmdline()}])
        worker[0].suspend()
        assert server.ask("hangs") == (429, "2 requests are waiting for 'hangs' to load (--max-waiting)")
        assert server.ask("steady")[0] == 200
        assert server.ask("late") == (503, "'late' is not running: it did not load within 0.01 s (--load-timeout-s)")

        code, message = server.ask("mended")
        assert code == 503
        assert "has no config.json" in message
        shutil.copy(tmp_path / "config.json", mended)
        wait_until(lambda: server.ask("mended")[0] == 200)

        # One client leaves, and the other is served once the load goes on.
        waiting[0].close()
        worker[0].resume()
        assert waiting[1].getresponse().status == 200

        # A model that may not restart stays failed, until the operator loads it again.
        chunks = server.stream("hangs", 300)
        psutil.Process(server.pids("worker", model="steady")[0]).kill()
        server.wait_for(steady="failed")
        assert not server.processes("steady")
        assert server.ask("steady")[0] == 503
        assert streamed_tokens(chunks) == made_up(1000, 300)
        with server.sdk() as client:
            client.load_model("steady")
        assert server.ask("steady")[0] == 200

        # A stop drains every model.
        streams = [server.stream(name, 200) for name in ("steady", "hangs")]
        server.process.terminate()
        assert list(pool.map(streamed_tokens, streams)) == [made_up(1000, 200)] * 2
        assert server.process.wait() == 0


def test_the_arguments_name_the_models_and_start_up_fails_only_if_all_do(tmp_path, bare):
    with Server(bare, second := save_bare(tmp_path / "second"), "--fake-workers") as server:
        assert [card.id for card in server.ready().openai.models.list()] == [bare, second]
        assert [row["model"] for row in json.loads(command("ps", "--json").stdout) if row["name"] == server.name] == [
            f"{bare}, {second}"
        ]
    with pytest.raises(octavo.StartupError, match=r"/one is not a .*/two is not a"):
        octavo.serve(tmp_path / "one", tmp_path / "two", fake_workers=True)


def test_a_short_chaos_run_whose_faults_go_to_other_models(bare):
    script = Path(__file__).parents[3] / "benchmarks" / "chaos.py"
    flags = ("--fake-workers", "--neighbours", "--requests=200", "--faults=2", "--replicas=1", "--stall-timeout-s=10")
    run = subprocess.run([sys.executable, script, bare, *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(run.stdout)
    assert (report["requests"], report["wrong"], report["restarts"]) == (200, 0, 0)
    assert any(outcome.startswith("neighbour") for outcome in report["others"])
