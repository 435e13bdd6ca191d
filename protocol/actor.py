"""What every actor's process does around its own loop: find its run, log, report, and die with its supervisor."""

import argparse
import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

import msgspec

from octavo.protocol.config.gpu_paths import Fallback
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import OctavoError, RefusedError
from octavo.protocol.logs import configure_logging, label_lines
from octavo.protocol.messages.control import ActorInfo, ActorList, Report, Role
from octavo.protocol.messages.models import MemoryUse, ModelEntry, Share
from octavo.protocol.shared_memory import SharedMemory
from octavo.protocol.storage.model_files import keep_to_commits
from octavo.protocol.transport.keys import read_keys
from octavo.protocol.transport.sockets import ClientSocket, Poller, Welcome

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
# The watchdog's limit for one iteration of an actor's loop, unless it is running a step.
_TURN_TIMEOUT_S = 60.0
# More objects than one iteration allocates, so that the garbage collector does not scan short-lived ones.
_YOUNG_OBJECTS = 50_000


@dataclass(frozen=True)
class RunFolder:
    """A private folder with one run's settings and sockets. Each of several models has its own, inside that."""

    path: Path

    def address(self, actor: Literal["supervisor", "scheduler", "tokenizer", "gateways"]) -> str:
        return f"ipc://{self.path / actor}"

    def tokenizer_address(self, number: int) -> str:
        """Where one of a model's tokenizers listens. The name is short, since a socket's path has a limit."""
        return f"ipc://{self.path}/tok-{number}" if number else self.address("tokenizer")

    @property
    def settings_file(self) -> Path:
        return self.path / "settings.json"

    def read_settings(self) -> Settings:
        return msgspec.json.decode(self.settings_file.read_bytes(), type=Settings)

    @property
    def commits_file(self) -> Path:
        """The commit of each hub model, as the supervisor resolved it."""
        return self.path / "commits.json"

    def read_commits(self) -> dict[str, str]:
        path = self.commits_file
        return msgspec.json.decode(path.read_bytes(), type=dict[str, str]) if path.exists() else {}

    @property
    def models_file(self) -> Path:
        return self.path / "models.json"

    def read_models(self) -> list[ModelEntry] | None:
        """The deployment's models, or None if no supervisor lists them here."""
        try:
            return msgspec.json.decode(self.models_file.read_bytes(), type=list[ModelEntry])
        except FileNotFoundError:
            return None

    @property
    def share_file(self) -> Path:
        return self.path / "share.json"

    def read_share(self) -> Share:
        return msgspec.json.decode(self.share_file.read_bytes(), type=Share) if self.share_file.exists() else Share()

    @property
    def busy_file(self) -> Path:
        """Where the models on a CPU note that they are running steps."""
        return self.path / "busy"

    def cause_file(self, actor_name: str) -> Path:
        """Where a failing actor leaves its error. A message might not get out before the process ends."""
        return self.path / f"{actor_name}.cause"

    def work_file(self, actor_name: str) -> Path:
        """A file that exists once the actor has been given a request."""
        return self.path / f"{actor_name}.worked"

    def attempt_file(self, actor_name: str) -> Path:
        """Names the part of the GPU's fast path that a worker is checking, in case the check kills it."""
        return self.path / f"{actor_name}.attempt"

    def ranks_file(self, group: str) -> Path:
        return self.path / f"ranks-{group}"


def actor_name(role: Role, replica: int = 0, rank: int = 0, number: int | None = None) -> str:
    if role == "worker":
        return f"worker-{replica}-{rank}"
    return role if number is None else f"{role}-{number}"


class Actor:
    """One process's identity and settings, and its connection to the supervisor."""

    def __init__(self, role: Role, arguments: argparse.Namespace) -> None:
        self.replica: int = arguments.replica
        self.rank: int = arguments.rank
        self.group: str = arguments.group
        self.listen_fd: int | None = arguments.listen_fd
        self.grpc_fd: int | None = arguments.grpc_fd
        # Which of the tokenizers or gateways it is.
        self.number: int = arguments.number or 0
        self.shared_memory = SharedMemory(arguments.memory_fd, self.number if arguments.memory_fd else 0)
        self.name = actor_name(role, self.replica, self.rank, arguments.number)
        self.folder = RunFolder(arguments.folder)
        # This holds the other actors' sockets and the adapters. Parts that run as separate services share it.
        self.shared_folder = RunFolder(arguments.shared_folder or arguments.folder)
        self.deployment_folder = RunFolder(arguments.deployment_folder or arguments.folder)
        self.settings = self.folder.read_settings()
        if arguments.deployment_folder:
            label_lines(self.settings.public_model_name)
        keep_to_commits(self.folder.read_commits())
        self.rendezvous: str | None = arguments.rendezvous
        keys = read_keys(self.settings.cluster_key or "", "worker") if arguments.supervisor else None
        supervisor = f"tcp://{arguments.supervisor}" if keys else self.deployment_folder.address("supervisor")
        self.control = ClientSocket(supervisor, f"{self.name}/{self.group}", ActorList, keys)
        self.info = ActorInfo(role, os.getpid(), "starting", host=socket.gethostname(), number=arguments.number)
        if role == "worker":
            self.info.replica, self.info.rank = self.replica, self.rank
            self.info.fallbacks = arguments.fallbacks
        self.memory: MemoryUse | None = None
        self.actors: list[ActorInfo] = []
        self.draining = False
        self._worked = False

    def expect_progress(self, within_s: float = _TURN_TIMEOUT_S) -> None:
        """Resets the watchdog. Unless it is reset again in time, the kernel ends the process, wherever it is stuck."""
        signal.setitimer(signal.ITIMER_REAL, within_s)

    def poll_supervisor(self, poller: Poller | None = None) -> None:
        """Reads the supervisor's messages. Call it on every iteration; it resets the watchdog, except in a worker."""
        if self.info.role != "worker":
            self.expect_progress()
        if poller and not poller.needs_receive(self.control):
            return
        for message in self.control.receive():
            if isinstance(message, Welcome):
                self.control.send(Report(self.info, self.memory))
            elif isinstance(message, ActorList):
                self.actors, self.draining = message.actors, message.draining
                label_lines(next((one.model for one in self.actors if one.pid == self.info.pid), None))

    def report_ready(self, peak_device_bytes: int | None = None, weight_bytes: int | None = None) -> None:
        if self.info.state == "starting":
            gc.freeze()  # what start-up built lives for ever, and scanning it would pause the loop
            gc.set_threshold(_YOUNG_OBJECTS)
        elif (peak_device_bytes, weight_bytes) == (self.info.peak_device_bytes, self.info.weight_bytes):
            return
        self.info.state, self.info.peak_device_bytes, self.info.weight_bytes = "ready", peak_device_bytes, weight_bytes
        self.control.send(Report(self.info, self.memory))

    def report_drained(self) -> None:
        if self.info.state != "drained":
            self.info.state = "drained"
            self.control.send(Report(self.info))

    def note_work(self) -> None:
        """Records that a request has arrived. A later crash may be a request's fault, so it is no crash loop."""
        if not self._worked:
            self._worked = True
            with contextlib.suppress(OSError):
                self.folder.work_file(self.name).touch()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector for a large import, of which it takes a seventh and frees next to nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _die_with(parent_pid: int) -> None:
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":  # the kernel does this even while the process is stopped, or stuck in a driver
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


def _parse_arguments(role: Role) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=f"Runs an Octavo {role}.")
    parser.add_argument("folder", type=Path, help="a run folder that holds settings.json")
    parser.add_argument("--shared-folder", type=Path, help="the folder of the other actors' sockets, if it is another")
    parser.add_argument("--deployment-folder", type=Path, help="the supervisor's folder, if the model has its own")
    parser.add_argument("--replica", type=int, default=0)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--number", type=int, help="which tokenizer or gateway it is, from 0, if there are several")
    parser.add_argument("--group", default="", help="a token that only ranks which were started together share")
    parser.add_argument("--parent", type=int, help="exit when this process, the parent, does")
    parser.add_argument("--listen-fd", type=int, help="an inherited socket to accept HTTP on, or the other ranks")
    parser.add_argument("--grpc-fd", type=int, help="an inherited socket to accept gRPC on, beside other gateways")
    parser.add_argument("--memory-fd", type=int, help="inherited memory, shared with the other tokenizers or gateways")
    parser.add_argument("--supervisor", help="its HOST:PORT, if it may be on another host")
    parser.add_argument("--rendezvous", help="the first rank's HOST:PORT, if ranks may be on several hosts")
    read_fallbacks = msgspec.json.Decoder(list[Fallback]).decode
    parser.add_argument("--fallbacks", type=read_fallbacks, default=[], help="what a worker must do without, as JSON")
    return parser.parse_args()


def run_actor(role: Role, main: Callable[[Actor], None]) -> NoReturn:
    arguments = _parse_arguments(role)
    if arguments.parent:
        _die_with(arguments.parent)
    faulthandler.register(signal.SIGALRM, chain=True)  # shows where a loop was stuck, and then lets it die
    name, folder = actor_name(role, arguments.replica, arguments.rank, arguments.number), RunFolder(arguments.folder)
    try:
        actor = Actor(role, arguments)
        configure_logging(name, actor.settings)
        main(actor)
    except Exception as error:
        expected = isinstance(error, OctavoError)
        cause = str(error) if expected else f"{type(error).__name__}: {error}"
        supervisor_prints_it = expected and arguments.parent  # once for all ranks
        try:
            folder.cause_file(name).write_text(cause, encoding="utf-8", errors="replace")
        except OSError as trouble:
            supervisor_prints_it, cause = False, f"{cause} (and cannot write to {folder.path}: {trouble.strerror})"
        if not supervisor_prints_it:
            log.error("%s", cause, exc_info=not expected)
        # A normal exit would wait for threads, and for collectives that cannot finish.
        os._exit(error.exit_status if isinstance(error, RefusedError) else 1)
    os._exit(0)
