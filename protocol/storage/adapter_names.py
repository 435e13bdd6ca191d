"""Adapters' names on disk, beside their files, so that a new scheduler knows what the last one did.

Only the scheduler writes them. Gateways read them too, to learn the adapters of a model that is not running.
"""

import contextlib
import hashlib
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import msgspec

log = logging.getLogger(__name__)

# A "preloaded" entry records that `--lora` has already loaded this name, and holds the path that it gave.
Kind = Literal["loaded", "sent", "preloaded"]


class NameJournal:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "adapter-names"

    def read(self, kind: Kind) -> dict[str, str]:
        """Reads the entries of one kind, in the order in which they were written."""
        entries = []
        for path in self._folder.glob(f"*.{kind}"):
            with contextlib.suppress(FileNotFoundError):
                entries.append((path.stat().st_mtime_ns, msgspec.json.decode(path.read_bytes(), type=tuple[str, str])))
        return dict(entry for _, entry in sorted(entries))

    def names(self, preloads: Collection[str]) -> list[str]:
        """The names that a new scheduler would serve, given those of `--lora`."""
        done = self.read("preloaded")
        return list(self.read("loaded") | {name: "" for name in preloads if name not in done} | self.read("sent"))

    def has(self, name: str) -> bool:
        return self._path("loaded", name).exists() or self._path("sent", name).exists()

    def write(self, kind: Kind, name: str, value: str) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (temporary := self._folder / "draft").write_bytes(msgspec.json.encode((name, value)))
            temporary.rename(self._path(kind, name))
        except OSError as error:
            log.warning("the adapter %r will not survive a restart of the scheduler: %s", name, error)

    def erase(self, kind: Kind, name: str) -> None:
        self._path(kind, name).unlink(missing_ok=True)

    def _path(self, kind: Kind, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:32]}.{kind}"
