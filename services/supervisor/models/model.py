"""One model under the supervisor: its state, its processes, and the clients that wait for it."""

import math
import time
from concurrent.futures import Future
from functools import partial

import msgspec

from octavo.protocol.actor import RunFolder
from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.models import MemoryUse, ModelEntry, ModelState, Share
from octavo.protocol.transport.sockets import Peer
from octavo.services.supervisor.commits import on_thread
from octavo.services.supervisor.layout import Layout
from octavo.services.supervisor.models.placement import Demand
from octavo.services.supervisor.models.survey import Survey, survey_model
from octavo.services.supervisor.processes.children import Child, stop_children
from octavo.services.supervisor.processes.units import Unit

# A client, and the id of its message.
Asker = tuple[Peer, int]
# After a failure, requests are refused at once for this long, and for twice as long after each further one.
_FIRST_RETRY_S, _LONGEST_RETRY_S = 2.0, 300.0


class ManagedModel:
    def __init__(self, settings: Settings, folder: RunFolder, slot: int, layout: Layout) -> None:
        self.name, self.settings, self.folder, self.slot = settings.public_model_name, settings, folder, slot
        self._layout = layout
        self.state: ModelState = "unloaded"
        self.error, self.loads = "", 0
        # A supervisor that runs only a gateway has no units, even once the model has been started.
        self.units: list[Unit] = []
        self.was_started = False
        # The holds that keep it loaded, and the messages that await the end of its load or its drain.
        self.holds: set[Asker] = set()
        self.waiting: list[Asker] = []
        # Whether the operator asked for the present load, and not just a request.
        self.was_ordered = False
        # Whether `octavo load` has added it and is yet to succeed.
        self.is_on_trial = False
        # Whether its files have been seen to exist, which is all that start-up asks of a lazy model.
        self.was_found = False
        self.since_s = self.used_at_s = time.monotonic()
        self.deadline_s = self.retry_at_s = math.inf
        self._retry_s = _FIRST_RETRY_S
        self._survey: Future[Survey] | None = None
        self._share_bytes: int | None = None
        self._measured_least_bytes = 0

    @property
    def entry(self) -> ModelEntry:
        survey = self._survey.result() if self._survey and self.is_surveyed else None
        tasks = (survey.tasks, survey.speech_tasks) if survey else (None, ())
        return ModelEntry(self.name, str(self.folder.path), self.state, self.error, self.loads, *tasks)

    @property
    def children(self) -> list[Child]:
        return [child for unit in self.units for child in unit.children]

    @property
    def survey(self) -> Future[Survey]:
        """The model's commits and size. The first use of this starts the work."""
        if self._survey is None:
            known = self._layout.claim.record.commits if self.folder == self._layout.folder else {}
            self._survey = on_thread(partial(survey_model, self.settings, known))
        return self._survey

    @property
    def is_surveyed(self) -> bool:
        return self.survey.done() and not self.survey.exception()

    @property
    def is_idle(self) -> bool:
        """Whether it may be unloaded without anyone noticing."""
        return self.settings.on_demand and self.state == "ready" and not self.holds

    @property
    def memory(self) -> MemoryUse | None:
        """What its workers have measured, or None while one is starting. Fake workers measure nothing."""
        uses = [child.memory for child in self.children if child.info.role == "worker"]
        if not uses or None in uses:
            return None
        return MemoryUse(*map(max, zip(*(msgspec.structs.astuple(use) for use in uses if use), strict=True)))

    def demand(self, capacity_bytes: int) -> Demand:
        """What it asks of the devices. Until it has measured itself, it may take its whole share."""
        survey, held_bytes = self.survey.result(), 0
        least_bytes = self._measured_least_bytes or survey.least_bytes
        if self.units and self.settings.fake_workers:
            held_bytes = least_bytes
        elif self.units:
            held_bytes = memory.held_bytes if (memory := self.memory) else self._share_bytes or capacity_bytes
        idle_since_s = self.used_at_s if self.is_idle else None
        return Demand(self.name, survey.ranks, least_bytes, held_bytes, self.settings.on_demand, idle_since_s)

    def enter(self, state: ModelState, timeout_s: float = math.inf) -> None:
        self.state, self.error, self.since_s = state, "", time.monotonic()
        self.deadline_s = self.since_s + timeout_s

    def queue(self, timeout_s: float) -> None:
        """Begins a load. The processes start once the model has been given its memory."""
        if self._survey and (not self._survey.done() or self._survey.exception()) and self.state == "failed":
            self._survey = None
        self.enter("loading", timeout_s)

    def start(self, commits: dict[str, str], share_bytes: int | None) -> None:
        self._layout.keep_file(self.folder.commits_file, commits)
        self._set_share(share_bytes)
        self.loads, self.was_started = self.loads + 1, True
        self.units = self._layout.model_units(self.settings, self.folder)
        for unit in self.units:
            unit.start()

    def note_ready(self) -> None:
        self.enter("ready")
        self.used_at_s, self._retry_s, self.was_ordered, self.is_on_trial = self.since_s, _FIRST_RETRY_S, False, False
        if memory := self.memory:
            self._measured_least_bytes = memory.least_bytes

    def shrink(self, share_bytes: int) -> None:
        """Restarts the replicas with less memory. Their requests resume, as they do after a crash."""
        self._set_share(share_bytes)
        for unit in self.units:
            if unit.children[0].info.role == "worker":
                unit.stop()
                unit.start()

    def stop(self) -> None:
        stop_children(self.children, gracefully=False)
        for unit in self.units:
            unit.stop()
        self.units, self.was_started, self.was_ordered = [], False, False
        self.enter("unloaded")

    def fail(self, cause: str) -> None:
        self.stop()
        self.state, self.error, self.retry_at_s = "failed", cause, self.since_s + self._retry_s
        self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)

    def _set_share(self, share_bytes: int | None) -> None:
        self._share_bytes = share_bytes
        self._layout.keep_file(self.folder.share_file, Share(self.slot, share_bytes))
