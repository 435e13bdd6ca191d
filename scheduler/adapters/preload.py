"""The adapters of `--lora`."""

from functools import partial

from octavo.protocol.errors import ErrorInfo, ServingError, StartupError
from octavo.protocol.messages.adapters import Upload
from octavo.scheduler.adapters.registry import AdapterRegistry


class Preload:
    """Copies them at once, and has them checked when there are workers."""

    def __init__(self, paths: dict[str, str], adapters: AdapterRegistry) -> None:
        self._adapters = adapters
        self._staged: dict[str, Upload] = {}
        # After a restart the store is what counts: the files may have changed, or a client may have unloaded one.
        done = adapters.journal.read("preloaded")
        self.unfinished = {name: path for name, path in paths.items() if done.get(name) != path}
        for name, path in self.unfinished.items():
            try:
                self._staged[name] = adapters.store.stage_model(path)
            except ServingError as error:
                self._finish(name, error.info())

    def start(self) -> None:
        staged, self._staged = self._staged, {}
        for name, upload in staged.items():
            try:
                self._adapters.load(name, upload, True, partial(self._finish, name))
            except ServingError as error:
                self._finish(name, error.info())

    def _finish(self, name: str, error: ErrorInfo | None) -> None:
        if error:
            raise StartupError(f"--lora {name!r}: {error.exception()}")
        self._adapters.journal.write("preloaded", name, self.unfinished.pop(name))
