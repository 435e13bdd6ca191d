"""Adapters' names on disk, beside their files, so that a new scheduler knows what the last one did."""

import hashlib
import logging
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
        paths = sorted(self._folder.glob(f"*.{kind}"), key=lambda path: path.stat().st_mtime_ns)
        return dict(msgspec.json.decode(path.read_bytes(), type=tuple[str, str]) for path in paths)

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
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.{kind}"
