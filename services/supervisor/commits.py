"""Resolves each hub model to a commit once, so that a push to the hub cannot change a running deployment."""

import threading
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import TypeVar

from octavo.protocol.config import deployments
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.storage.model_files import ModelFiles, hub_reference, is_hub_id
from octavo.services.supervisor.host.signals import Signals

T = TypeVar("T")
_POLL_S = 0.1


def on_thread(work: Callable[[], T]) -> futures.Future[T]:
    """Runs work that may hang, as on a hub that does not answer. An executor would keep the process from ending."""

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    outcome: futures.Future[T] = futures.Future()
    threading.Thread(target=run, daemon=True).start()
    return outcome


def wait_for_commits(settings: Settings, shared_folder: str | None, signals: Signals) -> dict[str, str]:
    """Resolves the commits, until Ctrl-C. A part that is its own service reuses those of the running parts."""
    known: dict[str, str] = {}
    for record in deployments.list_deployments() if shared_folder else ():
        known |= record.commits if record.shared_folder == shared_folder else {}
    commits = on_thread(partial(resolve_commits, settings, known))
    while not futures.wait([commits], _POLL_S).done:
        if signals.stop:
            raise StartupError(f"stopped while asking the hub for {settings.model}")
    return commits.result()


def resolve_commits(settings: Settings, known: dict[str, str]) -> dict[str, str]:
    """Returns each commit by `hub_reference`. It asks the hub for those that are not known."""
    commits = dict(known)
    for label, model, revision, anchor in _models(settings):
        if is_hub_id(model) and (reference := hub_reference(model, revision)) not in commits:
            try:
                commits[reference] = ModelFiles(model, revision, anchor).folder.name
            except StartupError as error:
                raise StartupError(f"{label}{error}") from None
    return commits


def _models(settings: Settings) -> list[tuple[str, str, str | None, str]]:
    """The models that this supervisor's actors read. The gateway and the scheduler need none, nor a network."""
    has_tokenizer, has_workers = "tokenizer" in settings.parts, "replica" in settings.parts and settings.replicas
    models = [("", settings.model, settings.revision, "config.json")] if has_tokenizer or has_workers else []
    if has_tokenizer and settings.tokenizer:
        models.append(("--tokenizer: ", settings.tokenizer, None, "tokenizer_config.json"))
    if has_workers and settings.draft_model:
        models.append(("--speculate takes auto, off, ngram or a model: ", settings.speculate, None, "config.json"))
    return models
