"""The actors' processes. Each is a fresh interpreter, so nothing of the launching program carries over."""

import abc
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import msgspec

from octavo.protocol.actor import RunFolder, actor_name
from octavo.protocol.config.gpu_paths import Fallback, Part
from octavo.protocol.errors import RefusedError
from octavo.protocol.messages.control import ActorInfo, Role
from octavo.protocol.messages.models import MemoryUse

# These variables are for the supervisor alone.
_WITHHELD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "OCTAVO_API_KEY", "VLLM_API_KEY", "API_KEY")
_TERMINATE_GRACE_S = 1.0
# A process that is stuck in a driver outlives SIGKILL, and must not take the supervisor with it.
_KILL_GRACE_S = 5.0
_HINTS: dict[int, str] = {
    signal.SIGKILL: " (the kernel does this when memory runs out)",
    signal.SIGALRM: " (it made no progress in time; for a worker, see --step-timeout-s)",
}


class Failure(NamedTuple):
    # An exit without a message has the time 0, so that it sorts first, as the likely cause of any other failure.
    time_s: float
    cause: str
    # The part of the GPU's fast path that the process was trying.
    attempted_part: Part | None = None
    # Whether another host's scheduler refused it.
    was_refused: bool = False


class Child(abc.ABC):
    """An actor's process, on this host or another."""

    def __init__(self, role: Role, group: str, place: tuple[int, int] | None, number: int | None = None) -> None:
        """`place` is a worker's replica and rank, and `number` says which of several tokenizers or gateways it is."""
        self.name = actor_name(role, *place or (0, 0), number)
        self.greeting = f"{self.name}/{group}"
        self._label = f"{self.name} (replica {place[0]}, rank {place[1]})" if place else self.name
        # Its pid is 0 until there is a process.
        self.info = ActorInfo(role, 0, "starting", number=number)
        self.info.replica, self.info.rank = place or (None, None)
        self.memory: MemoryUse | None = None
        # When contact was lost, on the monotonic clock. It is None while the child is in contact or yet to start.
        self.silent_since_s: float | None = None

    @property
    @abc.abstractmethod
    def has_worked(self) -> bool: ...

    @property
    @abc.abstractmethod
    def has_ended(self) -> bool: ...

    @abc.abstractmethod
    def failure(self) -> Failure | None: ...

    @abc.abstractmethod
    def send_signal(self, number: int) -> None: ...

    @abc.abstractmethod
    def wait(self, timeout_s: float) -> None: ...

    def silence(self, timeout_s: float, flag: str) -> str:
        return f"{self._label} made no contact within {timeout_s:g} s ({flag})"


class LocalChild(Child):
    def __init__(
        self,
        role: Role,
        folder: RunFolder,
        shared_folder: RunFolder,
        group: str,
        place: tuple[int, int] | None = None,
        listener: socket.socket | None = None,
        flags: Sequence[str] = (),
        fallbacks: Sequence[Fallback] = (),
        number: int | None = None,
        descriptors: Mapping[str, int] | None = None,
    ) -> None:
        """The process inherits the `listener` and the `descriptors`, which are by the flags that name them."""
        super().__init__(role, group, place, number)
        inherited = {**(descriptors or {}), **({"--listen-fd": listener.fileno()} if listener else {})}
        self._cause_file, self._work_file = folder.cause_file(self.name), folder.work_file(self.name)
        self._attempt_file = folder.attempt_file(self.name)
        for path in (self._cause_file, self._work_file, self._attempt_file):
            path.unlink(missing_ok=True)
        module = f"octavo.{role}" if role in ("worker", "scheduler") else f"octavo.services.{role}"
        # -P keeps the working directory, where a folder may be named `octavo`, off the import path.
        command = [sys.executable, "-P", "-m", module, str(folder.path), f"--parent={os.getpid()}"]
        command += [f"--group={group}", *([f"--shared-folder={shared_folder.path}"] if shared_folder != folder else [])]
        command += [f"--replica={place[0]}", f"--rank={place[1]}"] if place else []
        command += [] if number is None else [f"--number={number}"]
        command += [f"{flag}={descriptor}" for flag, descriptor in inherited.items()]
        command += [f"--fallbacks={msgspec.json.encode(list(fallbacks)).decode()}"] if fallbacks else []
        self.process = subprocess.Popen(
            [*command, *flags],
            stdin=subprocess.DEVNULL,
            stdout=2,  # standard output belongs to the command's answer
            pass_fds=list(inherited.values()),
            env={name: value for name, value in os.environ.items() if name not in _WITHHELD_VARIABLES},
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which stops the rest
        )
        self.info.pid, self.info.host, self.silent_since_s = self.process.pid, socket.gethostname(), time.monotonic()

    @property
    def has_worked(self) -> bool:
        return self._work_file.exists()

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def failure(self) -> Failure | None:
        code, time_s, message = self.process.poll(), 0.0, ""
        with contextlib.suppress(FileNotFoundError):
            if message := self._cause_file.read_text(encoding="utf-8"):
                time_s = self._cause_file.stat().st_mtime
        if message:
            what = f"failed: {message}"
        elif code is None:
            return None
        elif code >= 0:
            what = f"exited with status {code}"
        else:
            what = f"was killed by signal {-code}, {signal.strsignal(-code)}{_HINTS.get(-code, '')}"
        named = self._attempt_file.read_text(encoding="utf-8") if self._attempt_file.exists() else None
        attempted_part = next((part for part in get_args(Part) if part == named), None)
        return Failure(time_s, f"{self._label} {what}", attempted_part, code == RefusedError.exit_status)

    def send_signal(self, number: int) -> None:
        self.process.send_signal(number)

    def wait(self, timeout_s: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)


def stop_children(children: Sequence[Child], gracefully: bool = True, extra_s: float = 0) -> None:
    for number, grace_s in [(signal.SIGTERM, _TERMINATE_GRACE_S + extra_s)] * gracefully + [
        (signal.SIGKILL, _KILL_GRACE_S)
    ]:
        for child in children:
            child.send_signal(number)
        deadline_s = time.monotonic() + grace_s
        for child in children:
            child.wait(max(deadline_s - time.monotonic(), 0))
