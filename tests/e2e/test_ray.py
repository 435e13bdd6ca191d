"""Ranks that a local Ray cluster places."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from octavo.protocol.keys import write_keys
from support.hosts import Guest, Streams, free_port, last_words, workers
from support.models import random_ids, reference_tokens
from support.servers import Server, alive, command, wait_until

ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Keeps Ray on loopback. It would otherwise look for its own address on the route to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@pytest.fixture(scope="module")
def cluster():
    """Its address. It has two CPUs."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        arguments = [sys.executable, "-P", Path(__file__).parents[1] / "support/ray_node.py", "127.0.0.1", "2", folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(arguments, env=os.environ | ENV, text=True, **pipes) as node:
            assert (address := node.stdout.readline().strip())
            yield address
            processes = psutil.Process(node.pid).children(recursive=True)
        for process in alive(processes):
            process.kill()


def ranks_of(server):
    """Their processes, once both are serving."""

    def serving():
        ranks = workers(status := server.status())
        return status["replicas"] == 1 and [one["state"] for one in ranks] == ["ready"] * 2 and ranks

    ranks = wait_until(serving)
    assert [(one["rank"], one["host"]) for one in ranks] == [(rank, socket.gethostname()) for rank in (0, 1)]
    processes = [psutil.Process(one["pid"]) for one in ranks]
    assert all("octavo.worker" in one.cmdline() and one.parent().cmdline()[0].startswith("ray::") for one in processes)
    return processes


def test_two_ranks_equal_transformers_through_a_kill_and_a_stop_leaves_none(cluster, tiny):
    prompt = random_ids(9)
    with Server(tiny, "--ray", cluster, "--tensor-parallel", 2, env=ENV) as server:
        first = ranks_of(server.ready())
        with server.sdk() as client:
            stream = client.stream(prompt, max_new_tokens=200)
            tokens = next(stream).token_ids
            first[1].kill()
            assert tokens + [token for piece in stream for token in piece.token_ids] == reference_tokens(
                tiny, prompt, 200
            )
        wait_until(lambda: "is back" in server.log)
        second = ranks_of(server)
        assert not alive(first)
        assert "worker-0-1 (replica 0, rank 1) was killed by signal 9" in server.log
        assert "INFO worker-0-0: loading weights took" in server.log
    assert (server.process.returncode, alive(second)) == (0, [])


def test_a_frozen_rank_restarts_a_guest_can_join_and_a_killed_supervisor_leaves_no_rank(cluster, tiny, tmp_path):
    address, (ours, theirs) = f"127.0.0.1:{free_port()}", write_keys(tmp_path)
    fake = ("--fake-workers", "--fake-step-ms", 20, "--stall-timeout-s", 2)
    flags = ("--ray", cluster, "--tensor-parallel", 2, "--cluster-listen", address, "--cluster-key", ours)
    with Server(tiny, *flags, *fake, env=ENV) as server:
        first = ranks_of(server.ready())
        with Streams(server):
            first[0].suspend()
            wait_until(lambda: "is back" in server.log)
        assert "worker-0-0 (replica 0, rank 0) made no contact within 2 s" in server.log
        second = ranks_of(server)
        with Guest(tiny, address, theirs, *fake) as guest:
            guest.ready()
            assert server.status()["replicas"] == 2
        server.process.kill()
        wait_until(lambda: not alive(first + second))


def test_a_cluster_with_no_room_says_so(cluster, tiny):
    with Server(tiny, "--ray", cluster, "--device", "cuda", "--handshake-timeout-s", 5, env=ENV) as server:
        assert "It needs 1 of the cluster's 0 GPUs, and 0 are free" in last_words(server)


def test_an_absent_cluster_and_a_missing_extra_are_named(tiny):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        arguments = ["serve", tiny, "--port", "0", "--ray", address := f"127.0.0.1:{closed.getsockname()[1]}"]
        assert f"cannot join the Ray cluster at {address}" in command(*arguments, env=ENV).stderr
        without = "import sys; sys.modules['ray'] = None; from octavo.services.cli.app import main; main()"
        run = subprocess.run([sys.executable, "-c", without, *arguments], capture_output=True, text=True)
    assert (run.returncode, "octavo[ray]" in run.stderr) == (1, True)
