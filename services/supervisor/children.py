"""The actors' processes. Each is a fresh interpreter, so nothing of the launching program carries over."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

from octavo.protocol.actor import RunFolder, actor_name
from octavo.protocol.control import ActorInfo, Role

_MODULES = {
    "worker": "octavo.worker",
    "scheduler": "octavo.scheduler",
    "tokenizer": "octavo.services.tokenizer",
    "gateway": "octavo.services.gateway",
}
_TERMINATE_GRACE_S = 1.0


class Child:
    def __init__(self, role: Role, folder: RunFolder, rank: int = 0, listener: socket.socket | None = None) -> None:
        self.name = actor_name(role, rank)
        self._cause_file = folder.cause_file(self.name)
        # -P keeps the working directory, where a folder may be named `octavo`, off the import path.
        command = [sys.executable, "-P", "-m", _MODULES[role], str(folder.path), f"--parent={os.getpid()}"]
        command += [f"--rank={rank}"] if role == "worker" else []
        command += [f"--listen-fd={listener.fileno()}"] if listener else []
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=2,  # standard output belongs to the command's answer
            pass_fds=[listener.fileno()] if listener else [],
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which stops the rest
        )
        self.info = ActorInfo(role, self.process.pid, "starting")
        if role == "worker":
            self.info.replica, self.info.rank = 0, rank
        self.has_made_contact = False

    def failure(self) -> tuple[float, str] | None:
        """When and why it failed. A death without a word sorts first, as the likely cause of any other."""
        code = self.process.poll()
        with contextlib.suppress(FileNotFoundError):
            if cause := self._cause_file.read_text(encoding="utf-8"):
                return self._cause_file.stat().st_mtime, f"{self.name} failed: {cause}"
        if code is None:
            return None
        if code >= 0:
            return 0.0, f"{self.name} exited with status {code}"
        hint = " (the kernel does this when memory runs out)" if code == -signal.SIGKILL else ""
        return 0.0, f"{self.name} was killed by signal {-code}, {signal.strsignal(-code)}{hint}"


def stop_children(children: list[Child]) -> None:
    for child in children:
        child.process.terminate()
    deadline_s = time.monotonic() + _TERMINATE_GRACE_S
    for child in children:
        try:
            child.process.wait(max(deadline_s - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.process.kill()
    for child in children:
        child.process.wait()
