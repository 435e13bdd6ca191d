"""What every actor's process does around its own loop: find its run, log, report, and die with its supervisor."""

import argparse
import contextlib
import ctypes
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

import msgspec

from octavo.protocol.control import ActorInfo, Report, Role, Roster
from octavo.protocol.errors import OctavoError
from octavo.protocol.settings import Settings
from octavo.protocol.sockets import Link, Welcome

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class RunFolder:
    """A private folder with one run's settings and sockets."""

    path: Path

    def address(self, hub: Literal["supervisor", "scheduler", "tokenizer"]) -> str:
        return f"ipc://{self.path / hub}"

    @property
    def settings_file(self) -> Path:
        return self.path / "settings.json"

    def cause_file(self, actor_name: str) -> Path:
        """Where a failing actor leaves its error. A message might not get out before the process ends."""
        return self.path / f"{actor_name}.cause"


def actor_name(role: Role, rank: int = 0) -> str:
    return f"worker-{rank}" if role == "worker" else role


def configure_logging(name: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {name}: %(message)s", datefmt="%H:%M:%S")
    for logger in ("octavo", "__main__"):
        logging.getLogger(logger).setLevel(level.upper())


class Actor:
    """One process's place in the cluster, and its link to the supervisor."""

    def __init__(self, name: str, folder: RunFolder, rank: int, listen_fd: int | None) -> None:
        self.name, self.folder, self.rank, self.listen_fd = name, folder, rank, listen_fd
        self.settings = msgspec.json.decode(folder.settings_file.read_bytes(), type=Settings)
        self.control = Link(folder.address("supervisor"), name, Roster)
        self.roster: list[ActorInfo] = []
        self._report = Report("starting")

    def tend(self) -> None:
        """Called on every turn of the actor's loop."""
        for message in self.control.receive():
            if isinstance(message, Welcome):
                self.control.send(self._report)
            elif isinstance(message, Roster):
                self.roster = message.actors

    def report_ready(self, peak_device_bytes: int | None = None, weight_bytes: int | None = None) -> None:
        report = Report("ready", peak_device_bytes, weight_bytes)
        if report == self._report:
            return
        if self._report.state == "starting":
            gc.freeze()  # what start-up built lives for ever, and scanning it would pause the loop
        self._report = report
        self.control.send(report)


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


def run_actor(role: Role, main: Callable[[Actor], None]) -> NoReturn:
    parser = argparse.ArgumentParser(description=f"Runs an Octavo {role}.")
    parser.add_argument("folder", type=Path, help="a run folder that holds settings.json")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--parent", type=int, help="exit when this process, the parent, does")
    parser.add_argument("--listen-fd", type=int, help="an inherited socket to accept HTTP on")
    arguments = parser.parse_args()
    if arguments.parent:
        _die_with(arguments.parent)
    name, folder = actor_name(role, arguments.rank), RunFolder(arguments.folder)
    try:
        actor = Actor(name, folder, arguments.rank, arguments.listen_fd)
        configure_logging(name, actor.settings.log_level)
        main(actor)
    except Exception as error:
        expected = isinstance(error, OctavoError)
        cause = str(error) if expected else f"{type(error).__name__}: {error}"
        with contextlib.suppress(OSError):
            folder.cause_file(name).write_text(cause, encoding="utf-8", errors="replace")
        if not (expected and arguments.parent):  # the supervisor prints the cause, once for all ranks
            log.error("%s", cause, exc_info=not expected)
        os._exit(1)  # a normal exit would wait for threads, and for collectives that cannot finish
    os._exit(0)
