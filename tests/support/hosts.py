"""Deployments that span hosts, and streams that stay open while those come and go."""

import contextlib
import os
import shutil
import socket
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

from support.servers import Server, wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def namespace_obstacle():
    if os.geteuid() or not shutil.which("ip"):
        return "needs root and iproute2's ip, to make network namespaces"
    made = subprocess.run(["ip", "netns", "add", name := _unique_name()], capture_output=True, text=True)
    subprocess.run(["ip", "netns", "delete", name], capture_output=True)
    return made.returncode and f"cannot make a network namespace: {made.stderr.strip()}"


@contextlib.contextmanager
def two_hosts():
    """Network namespaces at 10.0.0.1 and 10.0.0.2, with a cable between them and no other way out."""
    names = [_unique_name(), _unique_name()]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        ip(names[0], f"link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            for words in (f"address add 10.0.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(name, words)
        yield names


def _unique_name():
    return f"octavo-{uuid.uuid4().hex[:8]}"


def ip(namespace, words):
    subprocess.run(["ip", "-n", namespace, *words.split()], check=True)


def inside(namespace):
    return ("ip", "netns", "exec", namespace)


def workers(status):
    return [actor for actor in status["actors"] if actor["role"] == "worker"]


def last_words(server):
    """Of one that must fail."""
    assert server.process.wait(60) == 1
    assert "Traceback" not in server.log
    return server.log.splitlines()[-1]


class Guest(Server):
    """`octavo serve --join`."""

    def __init__(self, model, address, key, *flags, **options):
        super().__init__(model, "--join", address, "--cluster-key", key, *flags, **options)

    def ready(self):
        wait_until(lambda: self.process.poll() is not None or "is ready" in self.log)
        assert self.process.poll() is None, self.log
        return self


class Streams:
    """Keeps seeded streams open for the length of a block. Each must then equal the same request, undisturbed."""

    def __init__(self, server, count=4, new_tokens=40):
        self._client, self._new_tokens, self._over = server.sdk(), new_tokens, threading.Event()
        self._pieces, self._pool = [0] * count, ThreadPoolExecutor(count)
        self._runs = [self._pool.submit(self._repeat, seed) for seed in range(count)]

    def __enter__(self):
        self.advance()
        return self

    def __exit__(self, failure, *_):
        self._over.set()
        with self._client:
            for seed, run in enumerate([] if failure else self._runs):
                assert run.result(60) == {self._read(seed)}

    def advance(self):
        """Returns once every stream has moved by more than can have been on its way."""
        before = list(self._pieces)
        wait_until(
            lambda: self._failed() or all(now > then + 5 for now, then in zip(self._pieces, before, strict=True))
        )

    def _failed(self):
        return any(run.done() and run.result() for run in self._runs)

    def _repeat(self, seed):
        answers = set()
        while not self._over.is_set():
            answers.add(self._read(seed))
        return answers

    def _read(self, seed):
        tokens = []
        for piece in self._client.stream([7, seed], max_new_tokens=self._new_tokens, temperature=1.0, seed=seed):
            tokens += piece.token_ids
            self._pieces[seed] += 1
        assert len(tokens) == self._new_tokens
        return tuple(tokens)
