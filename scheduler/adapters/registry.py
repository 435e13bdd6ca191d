"""Adapters by name. An adapter's files stay in the store for as long as a name or a request needs them."""

import logging
import shutil
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from octavo.protocol import limits
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import ErrorInfo, RequestError, UnavailableError, UnknownModelError
from octavo.protocol.messages.adapters import AdapterFetched, Upload
from octavo.protocol.storage.adapter_names import Kind, NameJournal
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.scheduler.adapters.backups import Backups

log = logging.getLogger(__name__)

Callback = Callable[[ErrorInfo | None], None]

_OFF = "adapters are off. Start the deployment with --lora, --lora-folder or --lora-slots"


@dataclass
class _Stored:
    size_bytes: int
    references: int = 0
    # The callbacks that wait for the workers' check, or None once it has passed.
    waiting: list[Callback] | None = field(default_factory=list)


class AdapterRegistry:
    def __init__(self, settings: Settings, store: AdapterStore, check: Callable[[str], None]) -> None:
        self.store = store
        self._settings, self._check = settings, check
        self._stored: dict[str, _Stored] = {}
        self._stored_bytes = 0
        # Digests by name. Adapters that came with requests are evicted when the store is full, least recently used
        # first.
        self._loaded: dict[str, str] = {}
        self._sent: OrderedDict[str, str] = OrderedDict()
        # Adapters that came with a request and are still being checked. Other requests may already name them.
        self._arriving: dict[str, str] = {}
        self.journal = NameJournal(store.root.parent)
        # Freeing gigabytes would hold up the steps, so a thread does it.
        self._backups, self.deleter = Backups(store), ThreadPoolExecutor(1)
        self._restore()

    @property
    def names(self) -> list[str]:
        return [*self._loaded, *self._sent]

    def load(self, name: str, upload: Upload, replace: bool, callback: Callback) -> None:
        """Loads an adapter. One that has the name already keeps serving until the new one has passed its check."""

        def taken() -> RequestError | None:
            if replace or self._loaded.get(name, digest) == digest:
                return None
            remedy = "Unload that, or replace it with load_inplace over HTTP, or replace=True in the SDK"
            return RequestError(f"{name!r} is another adapter's. {remedy}", "name")

        def bind(error: ErrorInfo | None) -> None:
            if not error and (clash := taken()):
                error = clash.info()
            if not error:
                self._bind("loaded", name, digest)
                log.info("loaded the adapter %r", name)
            self.release(digest)
            callback(error)

        digest = upload.digest
        self._accept(name, upload, "name", taken())
        self.when_ready(digest, bind)

    def unload(self, name: str) -> None:
        """Removes an adapter's name. Running requests keep using it."""
        if name not in self._loaded and name not in self._sent:
            raise UnknownModelError(f"no adapter is called {name[:200]!r}", "name")
        self._unbind(name)

    def take(self, name: str, upload: Upload | None) -> str:
        """Returns the digest of a request's adapter, which the request must `release`."""
        if upload:
            return self._receive(name, upload)
        if name in self._sent:
            self._sent.move_to_end(name)
        if digest := self._loaded.get(name) or self._arriving.get(name) or self._sent.get(name):
            return self._acquire(digest)
        advice = "no adapter has that name. Load it, or send its weights" if self._settings.adapter_slots else _OFF
        served = self._settings.public_model_name
        raise UnknownModelError(f"{name[:200]!r} is not served here: the model is {served!r}, and {advice}", "adapter")

    def retake(self, digest: str) -> str:
        """As `take`, for a request that resumes, and so must have the very weights that it began with."""
        if digest not in self._stored:
            raise UnavailableError("the request's tokenizer was lost, and its adapter has since been unloaded")
        return self._acquire(digest)

    def when_ready(self, digest: str, callback: Callback) -> None:
        if (waiting := self._stored[digest].waiting) is None:
            callback(None)
            return
        waiting.append(callback)
        if len(waiting) == 1:
            self._check(digest)

    def release(self, digest: str) -> None:
        stored = self._stored[digest]
        stored.references -= 1
        if not stored.references:
            self._stored_bytes -= self._stored.pop(digest).size_bytes
            self._backups.forget(digest)
            self._delete(self.store.set_aside(digest))

    def settle(self, answer: AdapterFetched) -> None:
        fault = answer.fault or ""
        error = ErrorInfo("unavailable", fault) if answer.unavailable else ErrorInfo("invalid", fault, "weights")
        if (stored := self._stored.get(answer.digest)) and (waiting := stored.waiting):
            stored.waiting = [] if fault else None
            for callback in waiting:
                callback(error if fault else None)

    def restore_deleted_files(self) -> None:
        if self._backups.restore():
            for kind, names in self._names().items():
                for name, digest in names.items():
                    self.journal.write(kind, name, digest)

    def _delete(self, folder: Path) -> None:
        self.deleter.submit(shutil.rmtree, folder, ignore_errors=True)

    def _receive(self, name: str, upload: Upload) -> str:
        def bind(error: ErrorInfo | None) -> None:
            if self._arriving.get(name) == digest:
                del self._arriving[name]
                if not error and name not in self._loaded:
                    self._bind("sent", name, digest)
            self.release(digest)

        digest, clash = upload.digest, None
        if self._loaded.get(name, digest) != digest:
            clash = RequestError(f"{name!r} is a loaded adapter's name, which a request cannot take", "adapter")
        self._accept(name, upload, "adapter", clash)
        self._arriving[name] = self._acquire(digest)
        self.when_ready(digest, bind)
        return digest

    def _accept(self, name: str, upload: Upload, name_field: str, clash: RequestError | None) -> None:
        """Moves the files into the store, and takes one reference to them."""
        try:
            if not self._settings.adapter_slots:
                raise RequestError(_OFF)
            if not 0 < len(name) <= limits.NAME_CHARS or not name.isprintable():
                raise RequestError(f"must be 1 to {limits.NAME_CHARS} printable characters", name_field)
            if name in self._settings.model_names:
                raise RequestError("is the base model's name", name_field)
            if clash:
                raise clash
            if upload.digest not in self._stored:
                self._keep(upload)
            elif not self.store.size_bytes(upload.digest):  # they were deleted from the run folder
                self.store.keep(upload)
            self._acquire(upload.digest)
        finally:
            self.store.discard(upload)

    def _keep(self, upload: Upload) -> None:
        size_bytes, max_bytes = self.store.keep(upload), self._settings.lora_store_gb * 1e9
        if self._stored_bytes + size_bytes > max_bytes:
            kept_bytes = sum(self._stored[digest].size_bytes for digest in set(self._loaded.values()))
            while self._sent and kept_bytes + size_bytes <= max_bytes < self._stored_bytes + size_bytes:
                self._unbind(next(iter(self._sent)))
        if self._stored_bytes + size_bytes > max_bytes:
            self._delete(self.store.set_aside(upload.digest))
            sizes = f"{size_bytes} bytes, beside {self._stored_bytes} in use"
            raise RequestError(f"have {sizes}, and the limit is {max_bytes:.0f} (--lora-store-gb)", "weights")
        self._stored[upload.digest] = _Stored(size_bytes)
        self._stored_bytes += size_bytes

    def _acquire(self, digest: str) -> str:
        self._stored[digest].references += 1
        return digest

    def _names(self) -> dict[Kind, dict[str, str]]:
        return {"loaded": self._loaded, "sent": self._sent}

    def _bind(self, kind: Kind, name: str, digest: str) -> None:
        self._unbind(name)
        self._names()[kind][name] = self._acquire(digest)
        self._backups.hold(digest)
        self.journal.write(kind, name, digest)

    def _unbind(self, name: str) -> None:
        for kind, names in self._names().items():
            if digest := names.pop(name, None):
                self.journal.erase(kind, name)
                self.release(digest)

    def _restore(self) -> None:
        """Reloads the names from the journal. Workers may be new too, so they check each adapter on its first use."""
        for kind, names in self._names().items() if self._settings.adapter_slots else ():
            for name, digest in self.journal.read(kind).items():
                if digest not in self._stored and (size_bytes := self.store.size_bytes(digest)):
                    self._stored[digest] = _Stored(size_bytes)
                    self._stored_bytes += size_bytes
                if digest in self._stored:
                    names[name] = self._acquire(digest)
                    self._backups.hold(digest)
        for digest in set(self.store.digests()) - self._stored.keys():
            self.store.set_aside(digest)
        for folder in self.store.leftovers():
            self._delete(folder)
