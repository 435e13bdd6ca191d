"""Real deployments that keep KV in a folder, across stops and kills."""

import os
import signal

import pytest

from octavo.protocol.transport.keys import write_keys
from support.hosts import Guest, free_port
from support.models import random_ids, reference_tokens
from support.offload import page_files
from support.servers import Server, command, wait_until

PROMPT = random_ids(200)
# Each file takes 0.2 s more, so that a stop finds most of them unwritten.
SLOW_DISK = """
import os, sys, time
if "octavo.worker" in sys.orig_argv:
    os.rename = lambda *given, own=os.rename, **more: time.sleep(0.2) or own(*given, **more)
"""


def cached_tokens(server, prompt=PROMPT, **body):
    reply = server.complete(prompt, max_tokens=6, ignore_eos=True, **body)
    assert reply["choices"][0]["token_ids"] == reference_tokens(server.model, prompt, 6)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def counter(server, name):
    lines = server.send("/metrics").getresponse().read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}_total"))


def test_pages_outlive_a_stop_and_serve_a_host_that_joins_another_deployment(tiny, tmp_path):
    folder, address = tmp_path / "kv", f"localhost:{free_port()}"
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    with Server(tiny, "--kv-offload-folder", folder, env={"PYTHONPATH": str(tmp_path)}) as first:
        assert cached_tokens(first.ready(), cache_salt="tenant") == 0
        first.process.terminate()
        assert first.process.wait() == 0
    assert len(page_files(folder)) == 12
    write_keys(keys := tmp_path / "keys")
    with (
        Server(tiny, "--replicas", 0, "--cluster-listen", address, "--cluster-key", keys / "scheduler.key") as head,
        Guest(tiny, address, keys / "worker.key", "--kv-offload-folder", folder),
    ):
        assert [cached_tokens(head.ready(), cache_salt=salt) for salt in ("other", "tenant", "tenant")] == [0, 192, 192]
        assert counter(head, "external_prefix_cache_hits") == 192
        assert counter(head, "external_prefix_cache_queries") == 200 + 200 + 8
        head.assert_healthy()


@pytest.mark.parametrize("flag", ["--tensor-parallel", "--pipeline-parallel"])
def test_ranks_resume_from_the_pages_that_all_of_them_kept_through_a_kill(tiny, tmp_path, flag):
    small = ("--kv-cache-tokens", 256, "--kv-offloading-size", 0.01, "--kv-offloading-backend", "native")
    with Server(tiny, flag, 2, *small, "--kv-offload-folder", tmp_path) as server:
        assert cached_tokens(server.ready()) == 0
        wait_until(lambda: len(page_files(tmp_path)) == 24)
        min(page_files(tmp_path), key=lambda path: path.stat().st_mtime_ns).write_bytes(b"torn")
        os.kill(killed := server.pids("worker", rank=1)[0], signal.SIGKILL)
        wait_until(lambda: killed not in server.pids("worker"))
        server.wait_until_whole()
        assert cached_tokens(server) == 176
        assert cached_tokens(server, random_ids(240, 1)) == 0
        wait_until(lambda: len(page_files(tmp_path)) == 24 + 30)
        for path in page_files(tmp_path):
            path.unlink()
        assert cached_tokens(server) == 192  # from host memory
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-offload-folder-gb", 1], "would have no effect without kv_offload_folder"),
        (["--kv-offload-gb", 1, "--fake-workers"], "they have no KV"),
        (["--kv-offloading-backend", "lmcache"], "lmcache is not supported"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(bare, flags, cause):
    run = command("serve", bare, *flags)
    assert run.returncode and cause in run.stderr
