"""Ranks that a local Ray cluster places."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import psutil
import pytest

from octavo.protocol.transport.keys import write_keys
from support.hosts import Guest, Streams, free_port, inside, last_words, namespace_obstacle, two_hosts, workers
from support.hub import Hub
from support.models import random_ids, reference_tokens
from support.servers import Server, alive, command, wait_until

ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Keeps Ray on loopback. It would otherwise look for its own address on the route to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Keeps torch's rendezvous from asking a name server for its peers' names.
    "RES_OPTIONS": "attempts:0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextlib.contextmanager
def ray_node(prefix, ip, cpus, *head):
    script, pipes = Path(__file__).parents[1] / "support/ray_node.py", {"stdin": PIPE, "stdout": PIPE}
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        arguments = [*prefix, sys.executable, "-P", script, ip, str(cpus), folder, *head]
        with subprocess.Popen(arguments, env=os.environ | ENV, text=True, **pipes) as node:
            address = node.stdout.readline().strip()
            assert address
            yield address
            processes = psutil.Process(node.pid).children(recursive=True)
        for process in alive(processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class Cluster(NamedTuple):
    address: str
    prefix: tuple
    rank_ips: set

    def serve(self, model, *flags):
        return Server(model, "--ray", self.address, *flags, env=ENV, prefix=self.prefix)


@pytest.fixture(scope="module")
def cluster():
    """It has two CPUs. Where network namespaces can be made, they are on two nodes."""
    if namespace_obstacle():
        with ray_node((), "127.0.0.1", 2) as address:
            yield Cluster(address, (), {"127.0.0.1"})
        return
    with (
        two_hosts() as (here, there),
        ray_node(inside(here), "10.0.0.1", 1) as address,
        ray_node(inside(there), "10.0.0.2", 1, address),
    ):
        yield Cluster(address, inside(here), {"10.0.0.1", "10.0.0.2"})


def status_of(server):
    with server.sdk() as client:
        return client.status()


def ranks_of(server):
    """Their processes, once both are serving."""

    def serving():
        ranks = workers(status := status_of(server))
        return status["replicas"] == 1 and [one["state"] for one in ranks] == ["ready"] * 2 and ranks

    ranks = wait_until(serving)
    assert [(one["rank"], one["host"]) for one in ranks] == [(rank, socket.gethostname()) for rank in (0, 1)]
    processes = [psutil.Process(one["pid"]) for one in ranks]
    assert all("octavo.worker" in one.cmdline() and one.parent().cmdline()[0].startswith("ray::") for one in processes)
    return processes


@pytest.mark.parametrize("shape", ["--tensor-parallel", "--pipeline-parallel"])
def test_two_ranks_equal_transformers_through_a_kill_and_a_stop_leaves_none(cluster, tiny, shape):
    prompt = random_ids(9)
    with cluster.serve(tiny, shape, 2) as server:
        first = ranks_of(server.ready())
        with server.sdk() as client:
            stream = client.stream(prompt, max_new_tokens=48)
            tokens = next(stream).token_ids
            first[1].kill()
            assert tokens + [token for piece in stream for token in piece.token_ids] == reference_tokens(
                tiny, prompt, 48
            )
        wait_until(lambda: "is back" in server.log)
        second = ranks_of(server)
        assert not alive(first)
        assert "worker-0-1 (replica 0, rank 1) was killed by signal 9" in server.log
        assert set(re.search(r"replica 0 is on (.*)", server.log)[1].split(", ")) == cluster.rank_ips
        assert "INFO worker-0-0: loading weights took" in server.log
    assert (server.process.returncode, alive(second)) == (0, [])
    assert "SIGTERM" not in server.log


def test_a_frozen_rank_restarts_a_guest_can_join_and_a_killed_supervisor_leaves_no_rank(cluster, tiny, tmp_path):
    address, (ours, theirs) = f"{min(cluster.rank_ips)}:{free_port()}", write_keys(tmp_path)
    fake = ("--fake-workers", "--fake-step-ms", 20, "--stall-timeout-s", 2)
    flags = ("--tensor-parallel", 2, "--cluster-listen", address, "--cluster-key", ours)
    with cluster.serve(tiny, *flags, *fake) as server:
        first = ranks_of(server.ready())
        with Streams(server):
            first[0].suspend()
            wait_until(lambda: "is back" in server.log)
        assert "worker-0-0 (replica 0, rank 0) made no contact within 2 s" in server.log
        second = ranks_of(server)
        with Guest(tiny, address, theirs, *fake, prefix=cluster.prefix) as guest:
            guest.ready()
            assert status_of(server)["replicas"] == 2
        server.process.kill()
        wait_until(lambda: not alive(first + second))


def test_a_rank_that_restarts_keeps_to_the_hubs_commit(tiny, tmp_path, monkeypatch):
    """It has a cluster of its own, on loopback, whose node can reach the stand-in hub."""
    with Hub(Path(tiny), tmp_path / "home") as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        with (
            ray_node((), "127.0.0.1", 1) as address,
            Server("org/on-main", "--ray", address, "--fake-workers", env=ENV) as server,
        ):
            [rank] = workers(status_of(server.ready()))
            hub.push(tmp_path)  # which holds no model
            hub.requests = 0
            psutil.Process(rank["pid"]).kill()
            wait_until(lambda: "is back" in server.log or hub.requests)
            assert hub.requests == 0


def test_a_cluster_with_no_room_says_so(cluster, tiny):
    with cluster.serve(tiny, "--device", "cuda", "--handshake-timeout-s", 8) as server:
        assert "It needs 1 of the cluster's 0 GPUs, and 0 are free" in last_words(server)


def test_an_absent_cluster_and_a_missing_extra_are_named(tiny):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        arguments = ["serve", tiny, "--port", "0", "--ray", address := f"127.0.0.1:{closed.getsockname()[1]}"]
        assert f"cannot join the Ray cluster at {address}" in command(*arguments, env=ENV).stderr
        without = "import sys; sys.modules['ray'] = None; from octavo.services.cli.app import main; main()"
        run = subprocess.run([sys.executable, "-c", without, *arguments], capture_output=True, text=True)
    assert (run.returncode, "the extra [ray]" in run.stderr) == (1, True)
