"""Loads and unloads a deployment's models, for the operator and on demand. It keeps one's failure from the others."""

import itertools
import logging
import math
import time

import msgspec
from msgspec.structs import replace

from octavo.protocol.config.models import added_model, check_names, each_model
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import STOPPING, ErrorInfo, OctavoError, ServingError, StartupError, UnavailableError
from octavo.protocol.messages.models import HoldModel, LoadModel, ModelReply, ReleaseModel, UnloadModel
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Lost, Peer
from octavo.services.supervisor.layout import Layout
from octavo.services.supervisor.models.memory import MemoryDivider
from octavo.services.supervisor.models.model import Asker, ManagedModel

log = logging.getLogger(__name__)


class ModelManager:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._settings = layout, layout.settings
        self._memory = MemoryDivider(self._settings.memory_fraction)
        self.models: list[ManagedModel] = []
        # The supervisor sends these after the list of models, so that a client has the list when it has its answer.
        self.replies: list[tuple[Peer, ModelReply]] = []
        self.is_starting, self.is_stopping = True, False
        if self._settings.models or self._settings.on_demand:
            for settings in each_model(self._settings):
                self._add(settings)
        else:
            self.models.append(only := ManagedModel(self._settings, layout.folder, 0, layout))
            only.queue(math.inf)
            only.start(layout.claim.record.commits, None)

    @property
    def is_single(self) -> bool:
        return len(self.models) == 1 and not self.models[0].settings.on_demand

    @property
    def is_settled(self) -> bool:
        """Whether no model is on its way from one state to another."""
        return all(
            model.state in ("ready", "failed") or (model.state == "unloaded" and model.was_found)
            for model in self.models
        )

    def handle(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Lost):
            self._release({hold for model in self.models for hold in model.holds if hold[0] == peer})
        elif isinstance(message, ReleaseModel):
            self._release({(peer, message.id)})
        elif isinstance(message, HoldModel | LoadModel | UnloadModel):
            try:
                self._obey((peer, message.id), message)
            except OctavoError as error:
                info = error.info() if isinstance(error, ServingError) else ErrorInfo("failed", str(error))
                self.replies.append((peer, ModelReply(message.id, info)))

    def poll(self) -> None:
        """Moves each model on. Raises the cause if the last model that could serve has failed."""
        # Loads take their turns in the order in which they were asked for.
        for model in sorted(self.models, key=lambda model: model.since_s):
            try:
                self._watch_units(model)
                self._advance(model)
            except UnavailableError as error:
                self._refuse(model, error)
            except Exception as error:  # whatever is wrong with one model's files, the others go on
                self._fail(model, str(error) if isinstance(error, OctavoError) else f"{type(error).__name__}: {error}")

    def begin_stopping(self) -> None:
        self.is_stopping = True
        for model in self.models:
            if model.state == "loading":
                model.stop()
                self._answer(model, ErrorInfo("unavailable", STOPPING))

    def _obey(self, asker: Asker, command: HoldModel | LoadModel | UnloadModel) -> None:
        if self.is_stopping:
            raise UnavailableError(STOPPING)
        if (flag := self._settings.fixes_model) and not isinstance(command, HoldModel):
            raise StartupError(f"a deployment with {flag} has one model for good, since other hosts or services run it")
        model = next((one for one in self.models if command.name in one.settings.model_names), None)
        if isinstance(command, LoadModel):
            self._load(asker, command, model)
        elif model is None:
            served = ", ".join(repr(one.name) for one in self.models) or "none"
            reason = f"{command.name[:200]!r} is not served here. The models are {served}"
            raise ErrorInfo("unknown", reason, "model").exception()
        elif isinstance(command, UnloadModel):
            self._unload(asker, model, command.drain)
        else:
            self._hold(asker, model)

    def _hold(self, asker: Asker, model: ManagedModel) -> None:
        if model.state == "failed" and time.monotonic() < model.retry_at_s:
            raise UnavailableError(f"{model.name!r} is not running: {model.error}")
        self._await_ready(asker, model)
        model.holds.add(asker)

    def _release(self, holds: set[Asker]) -> None:
        for model in self.models:
            if model.holds & holds:
                model.holds -= holds
                model.waiting = [asker for asker in model.waiting if asker not in holds]
                model.used_at_s = time.monotonic()
                # A load that has begun goes on, or clients that give up sooner than it takes would never be served.
                if model.state == "loading" and not (model.was_started or model.holds or model.was_ordered):
                    model.enter("unloaded")

    def _load(self, asker: Asker, command: LoadModel, model: ManagedModel | None) -> None:
        if model and (present := msgspec.to_builtins(model.settings)) | command.settings != present:
            if model.state != "failed":
                raise StartupError(f"{model.name!r} is already in the deployment. To change it, unload it first")
            self._remove(model)
            model = None
        if model is None:
            settings = added_model(self._settings, command.name, command.settings)
            check_names([*(one.settings for one in self.models), settings])
            model = self._add(settings)
            model.is_on_trial = True
            if settings.lazy:
                model.waiting.append(asker)
                return
        self._await_ready(asker, model)
        model.was_ordered = model.state == "loading"

    def _await_ready(self, asker: Asker, model: ManagedModel) -> None:
        if model.state == "draining":
            raise UnavailableError(f"{model.name!r} is being unloaded")
        if model.state == "ready":
            self.replies.append((asker[0], ModelReply(asker[1])))
            return
        if model.state != "loading":
            model.queue(model.settings.load_timeout_s)
        model.waiting.append(asker)

    def _unload(self, asker: Asker, model: ManagedModel, drain: bool) -> None:
        if model.state != "draining":
            self._answer(model, ErrorInfo("unavailable", f"{model.name!r} is being unloaded"))
            model.enter("draining", model.settings.drain_timeout_s)
            log.info("draining for up to %g s", drain * model.settings.drain_timeout_s, extra={"model": model.name})
        if not drain:
            model.deadline_s = 0
        model.waiting.append(asker)

    def _add(self, settings: Settings) -> ManagedModel:
        settings = replace(settings, name=self._settings.name)
        slot = next(slot for slot in itertools.count() if all(model.slot != slot for model in self.models))
        self.models.append(model := ManagedModel(settings, self._layout.add_folder(settings), slot, self._layout))
        if not settings.lazy:
            model.queue(settings.load_timeout_s)
            model.was_ordered = True
        return model

    def _remove(self, model: ManagedModel) -> None:
        model.stop()
        self.models.remove(model)
        self._layout.remove_folder(model.folder)

    def _watch_units(self, model: ManagedModel) -> None:
        """Restarts what has failed. Raises if the model has yet to load, or keeps failing."""
        for unit in model.units:
            unit.model = None if self.is_single else model.name
            if not (cause := unit.poll()) or unit.fall_back(cause):
                continue
            if (self.is_stopping or model.state == "draining") and unit.children[0].info.role != "worker":
                unit.children[0].info.state = "drained"  # its requests have ended, and there will be no more
            elif model.state == "loading":
                raise StartupError(cause)
            else:
                unit.restart(cause)

    def _advance(self, model: ManagedModel) -> None:
        now_s, extra = time.monotonic(), {"model": model.name}
        if model.state == "loading":
            self._advance_load(model)
        elif model.state == "draining":
            tokenizers = [child.info for child in model.children if child.info.role == "tokenizer"]
            if now_s >= model.deadline_s or all(info.state != "ready" for info in tokenizers):
                self._remove(model)
                self._answer(model, None)
                log.info("unloaded", extra=extra)
        elif model.state == "unloaded" and model.survey.done():
            self._memory.note_cards(model.survey.result().card_bytes, self.models)
            model.is_on_trial, model.was_found = False, True
            self._answer(model, None)
        elif model.is_idle and (idle_s := model.settings.idle_unload_s) and now_s >= model.used_at_s + idle_s:
            model.stop()
            log.info("unloaded, after %g s without a request", idle_s, extra=extra)

    def _advance_load(self, model: ManagedModel) -> None:
        if model.was_started and all(unit.ready for unit in model.units):
            if not (self.is_starting and self.is_single):
                log.info("loaded, after %.1f s", time.monotonic() - model.since_s, extra={"model": model.name})
            model.note_ready()
            self._answer(model, None)
        elif time.monotonic() >= model.deadline_s:
            raise StartupError(f"it did not load within {model.settings.load_timeout_s:g} s (--load-timeout-s)")
        elif not model.was_started and model.survey.done():
            self._memory.note_cards(model.survey.result().card_bytes, self.models)
            commits, others = model.survey.result().commits, [one for one in self.models if one is not model]
            if not others:
                model.start(commits, None)
            elif (share_bytes := self._memory.make_room(model, others)) is not None:
                model.start(commits, share_bytes)

    def _refuse(self, model: ManagedModel, error: UnavailableError) -> None:
        """Gives up a load for want of memory. One that is on demand is tried again by the very next request."""
        if model.is_on_trial or not model.settings.on_demand:
            self._fail(model, str(error))
            return
        log.warning("%s", error, extra={"model": model.name})
        model.stop()
        self._answer(model, error.info())

    def _fail(self, model: ManagedModel, cause: str) -> None:
        # A load that the operator asks for later is answered with its failure, and never ends the deployment.
        was_draining, may_be_fatal = model.state == "draining", self.is_starting or model.state == "ready"
        model.fail(cause)
        hopeless = (one.state == "failed" and (self.is_starting or not one.settings.on_demand) for one in self.models)
        if model.is_on_trial or was_draining:
            self._remove(model)
        elif may_be_fatal and all(hopeless):
            causes = cause if len(self.models) == 1 else "; ".join(f"{one.name}: {one.error}" for one in self.models)
            raise StartupError(causes) if self.is_starting else OctavoError(causes)
        log.error("%s", cause, extra={"model": model.name})
        self._answer(model, None if was_draining else ErrorInfo("failed", f"{model.name!r} is not running: {cause}"))

    def _answer(self, model: ManagedModel, error: ErrorInfo | None) -> None:
        """Answers all who wait for the model. To a request, a model that has failed is unavailable."""
        for asker in model.waiting:
            own = error
            if error and asker in model.holds:
                model.holds.remove(asker)
                own = replace(error, kind="unavailable")
            self.replies.append((asker[0], ModelReply(asker[1], own)))
        model.waiting = []
