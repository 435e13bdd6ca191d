"""Starts a supervisor from another program, and waits until its deployment is ready."""

import os
import select
import subprocess
import sys
import tempfile
import threading
from typing import IO

import msgspec

from octavo.protocol import deployments
from octavo.protocol.deployments import Deployment
from octavo.protocol.errors import StartupError
from octavo.protocol.settings import Settings


def launch(settings: Settings, detach: bool) -> Deployment:
    """A detached deployment logs to a file, since it must not hold its launcher's pipes or terminal open."""
    if not detach:
        return _run(settings, [f"--owner={os.getpid()}"], None, None)
    descriptor, path = tempfile.mkstemp(prefix="detached-", suffix=".log", dir=deployments.home())
    with open(descriptor, "ab") as log_file, open(path, errors="replace") as echo:
        if settings.log_level in ("debug", "info"):
            print(f"octavo: logging to {path}", file=sys.stderr)
        return _run(settings, [], log_file, echo)


def _run(settings: Settings, arguments: list[str], log_file: IO[bytes] | None, echo: IO[str] | None) -> Deployment:
    encoded = msgspec.json.encode(settings)
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "octavo.services.supervisor", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log_file,
        start_new_session=True,  # Ctrl-C in a notebook interrupts a cell, and must not stop the deployment
    )
    assert process.stdin
    assert process.stdout
    try:
        with process.stdin:
            process.stdin.write(encoded)
        answered = False
        while not answered:
            answered = bool(select.select([process.stdout], [], [], 0.2)[0])
            if echo:
                print(echo.read(), end="", file=sys.stderr, flush=True)
        line = process.stdout.readline()
        outcome = msgspec.json.decode(line, type=Deployment | str) if line else "it was stopped, or its supervisor died"
        if isinstance(outcome, str):
            raise StartupError(outcome)
    except BaseException:
        process.terminate()
        process.wait()
        raise
    finally:
        process.stdout.close()
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
    assert isinstance(outcome, Deployment)
    return outcome
