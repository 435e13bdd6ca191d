"""Loading, unloading and listing adapters: for clients, and for `--lora` at start-up."""

from collections.abc import Callable
from functools import partial

from octavo.protocol.adapter_store import AdapterStore
from octavo.protocol.adapters import AdapterNames, ListAdapters, LoadAdapter, UnloadAdapter, Upload
from octavo.protocol.errors import Problem, ServingError, StartupError
from octavo.protocol.requests import Failed, Update
from octavo.services.tokenizer.adapters import Adapters

Command = LoadAdapter | UnloadAdapter | ListAdapters


def run_command(adapters: Adapters, command: Command, reply: Callable[[Update], None]) -> None:
    def answer(problem: Problem | None) -> None:
        reply(Failed(command.id, problem) if problem else AdapterNames(command.id))

    try:
        match command:
            case LoadAdapter():
                adapters.load(command.name, command.upload, command.replace, answer)
            case UnloadAdapter():
                adapters.unload(command.name)
                answer(None)
            case ListAdapters():
                reply(AdapterNames(command.id, adapters.names))
    except ServingError as error:
        answer(error.problem())


class Preload:
    """Copies the adapters that the settings name at once, and has them checked when there are workers."""

    def __init__(self, paths: dict[str, str], store: AdapterStore) -> None:
        self._staged: dict[str, Upload] = {}
        self.unfinished = set(paths)
        for name, path in paths.items():
            try:
                self._staged[name] = store.stage_model(path)
            except ServingError as error:
                self._finish(name, error.problem())

    def start(self, adapters: Adapters) -> None:
        staged, self._staged = self._staged, {}
        for name, upload in staged.items():
            try:
                adapters.load(name, upload, False, partial(self._finish, name))
            except ServingError as error:
                self._finish(name, error.problem())

    def _finish(self, name: str, problem: Problem | None) -> None:
        if problem:
            raise StartupError(f"--lora {name!r}: {problem.exception()}")
        self.unfinished.remove(name)
