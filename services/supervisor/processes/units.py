"""Processes that live and die together: a replica's ranks, or one other actor. A unit restarts itself."""

import logging
import secrets
import time
from collections.abc import Callable

from octavo.protocol.actor import RunFolder
from octavo.protocol.config.gpu_paths import Fallback
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import OctavoError
from octavo.protocol.messages.control import ActorInfo
from octavo.services.supervisor.processes.children import Child, Failure, stop_children

log = logging.getLogger(__name__)

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 30.0
# A unit that was ready for this long, or was given a request, has recovered. Its next crash starts a new count.
_STABLE_S = 10.0
# A dead process's socket may close a moment before its exit status can be read.
_EXIT_GRACE_S = 0.1
# A compiler's error can run to pages, and a fallback's cause goes on a command line and into every status.
_MAX_CAUSE_CHARS = 600

# Starts a unit's processes. It takes a token that is new at each start, and the GPU features to leave off.
Spawn = Callable[[str, list[Fallback]], list[Child]]


class Unit:
    def __init__(self, settings: Settings, folder: RunFolder, spawn: Spawn) -> None:
        self._settings, self._folder, self._spawn = settings, folder, spawn
        self.children: list[Child] = []
        # The model to name in reports, unless the deployment has just one.
        self.model: str | None = None
        self._group = ""
        self._fallbacks: list[Fallback] = []
        self._restarts = self._failures_in_a_row = 0
        self._ready_at_s: float | None = None
        self._start_at_s: float | None = None

    @property
    def ready(self) -> bool:
        return self._start_at_s is None and all(child.info.state == "ready" for child in self.children)

    @property
    def actors(self) -> list[ActorInfo]:
        for child in self.children:
            child.info.restarts, child.info.model = self._restarts, self.model
        return [child.info for child in self.children if child.info.pid]

    def start(self) -> None:
        self._group, self._ready_at_s, self._start_at_s = secrets.token_hex(8), None, None
        self.children = self._spawn(self._group, self._fallbacks)

    def stop(self) -> None:
        stop_children(self.children, gracefully=False)
        self._folder.ranks_file(self._group).unlink(missing_ok=True)

    def poll(self) -> str | None:
        """Restarts the unit once its backoff is over. Returns the cause if the unit has failed."""
        now_s = time.monotonic()
        if self._start_at_s is not None:
            if now_s >= self._start_at_s:
                self._restarts += 1
                self.start()
            return None
        if self.ready and self._ready_at_s is None:
            self._ready_at_s = now_s
            if self._restarts:
                log.info("%s is back", self.children[0].name, extra={"model": self.model})
        if any(child.has_ended for child in self.children):
            return min(self._failures()).cause
        return next(filter(None, (self._silence(child, now_s) for child in self.children)), None)

    def fall_back(self, cause: str) -> bool:
        """If a part of the GPU's fast path killed the unit, restarts it without that part. Returns whether it did."""
        part = min(failures).attempted_part if (failures := self._failures()) else None
        if part is None or any(earlier.without == part for earlier in self._fallbacks):
            return False
        self._fallbacks.append(Fallback(part, " ".join(cause.split())[:_MAX_CAUSE_CHARS]))
        log.warning("starting again %s", self._fallbacks[-1], extra={"model": self.model})
        self.stop()
        self.start()
        return True

    def restart(self, cause: str) -> None:
        """Schedules a restart. Raises in a crash loop, or if the deployment that it had joined now refuses it."""
        if self._settings.join and any(failure.was_refused for failure in self._failures()):
            raise OctavoError(cause)
        was_stable = self._ready_at_s is not None and time.monotonic() - self._ready_at_s >= _STABLE_S
        recovered = was_stable or any(child.has_worked for child in self.children)
        self._failures_in_a_row = 1 if recovered else self._failures_in_a_row + 1
        if self._failures_in_a_row > (limit := self._settings.max_restarts):
            raise OctavoError(f"gave up after {limit} restarts in a row (--max-restarts): {cause}" if limit else cause)
        self.stop()
        doublings = min(self._failures_in_a_row - 2, 10)
        wait_s = 0.0 if doublings < 0 else min(_FIRST_BACKOFF_S * 2**doublings, _LONGEST_BACKOFF_S)
        log.warning("%s; restarting %s", cause, f"in {wait_s:g} s" if wait_s else "now", extra={"model": self.model})
        self._start_at_s = time.monotonic() + wait_s
        for child in self.children:
            child.info.state = "restarting"

    def _failures(self) -> list[Failure]:
        return [failure for child in self.children if (failure := child.failure())]

    def _silence(self, child: Child, now_s: float) -> str | None:
        if child.silent_since_s is None:
            return None
        silent_s, settings = now_s - child.silent_since_s, self._settings
        if child.info.state != "starting" and silent_s > _EXIT_GRACE_S:  # the socket has waited out the timeout
            return child.silence(settings.stall_timeout_s, "--stall-timeout-s")
        if silent_s > settings.handshake_timeout_s:
            return child.silence(settings.handshake_timeout_s, "--handshake-timeout-s")
        return None
