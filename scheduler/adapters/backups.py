"""Keeps adapters' files open, so that they can be put back if the run folder is deleted under a deployment."""

import contextlib
import io
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from octavo.protocol.errors import ServingError
from octavo.protocol.storage.adapter_store import CONFIG_FILE, AdapterStore

log = logging.getLogger(__name__)

# Each backup takes a file descriptor, of which a process may have as few as 256.
_MAX_ADAPTERS = 128


class Backups:
    def __init__(self, store: AdapterStore) -> None:
        self._store = store
        self._held: dict[str, tuple[bytes, BinaryIO]] = {}
        # One thread, so that no copy holds up a step, and no file is closed while it is being copied.
        self._thread = ThreadPoolExecutor(1)
        self._copies: list[Future[None]] = []
        self._reported = False

    def hold(self, digest: str) -> None:
        if digest not in self._held and len(self._held) < _MAX_ADAPTERS:
            with contextlib.suppress(OSError):
                config = (self._store.folder(digest) / CONFIG_FILE).read_bytes()
                self._held[digest] = config, self._store.weights_file(digest).open("rb")

    def forget(self, digest: str) -> None:
        if held := self._held.pop(digest, None):
            self._thread.submit(held[1].close)

    def restore(self) -> bool:
        """Starts to copy back the adapters whose files are missing, and returns whether there are any."""
        if not (self._store.root.parent.exists() and all(copy.done() for copy in self._copies)):
            return False
        missing = [(digest, held) for digest, held in self._held.items() if not Path(held[1].name).exists()]
        self._copies = [self._thread.submit(self._copy, digest, *held) for digest, held in missing]
        return bool(missing)

    def _copy(self, digest: str, config: bytes, weights: BinaryIO) -> None:
        try:
            upload = self._store.stage(io.BytesIO(config), weights, Path(weights.name).name)
            (self._store.keep if digest in self._held else self._store.discard)(upload)
        except ServingError as error:
            if not self._reported:
                log.error("an adapter's files were deleted, and cannot be put back: %s", error)
            self._reported = True
