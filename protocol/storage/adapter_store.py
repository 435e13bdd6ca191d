"""Adapters on disk, each in a folder named for its content.

A client stages an adapter's files under a name of its own. Only the scheduler moves them into place or removes them,
so no client can lose files to another's unload.
"""

import contextlib
import hashlib
import io
import os
import secrets
import shutil
from pathlib import Path
from typing import BinaryIO

from octavo.protocol import limits
from octavo.protocol.errors import RequestError, StartupError, UnavailableError
from octavo.protocol.messages.adapters import AdapterPiece, ReadAdapter, Upload
from octavo.protocol.storage.model_files import ModelFiles

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Small enough that reading one does not delay a step.
_PIECE_BYTES = 1 << 20


class AdapterStore:
    def __init__(self, run_folder: Path) -> None:
        self.root = run_folder / "adapters"

    def folder(self, digest: str) -> Path:
        return self.root / digest

    def weights_file(self, digest: str) -> Path:
        paths = [self.folder(digest) / name for name in WEIGHT_FILES]
        return next(filter(Path.exists, paths), paths[0])

    def read_piece(self, request: ReadAdapter) -> AdapterPiece:
        try:
            with (self.folder(request.digest) / request.file).open("rb") as file:
                file.seek(request.offset_bytes)
                return AdapterPiece(file.read(_PIECE_BYTES))
        except OSError:
            return AdapterPiece(None)

    def stage_model(self, path: str) -> Upload:
        """Stages the adapter in a folder or a hub repository."""
        try:
            files = ModelFiles(path, anchor=CONFIG_FILE)
            config = files.fetch(CONFIG_FILE)
            weights = next(filter(None, map(files.fetch, WEIGHT_FILES)), None)
            if not (config and weights):
                raise RequestError(f"it has no {' or '.join(WEIGHT_FILES) if config else CONFIG_FILE}")
            with config.open("rb") as config_file, weights.open("rb") as weights_file:
                return self.stage(config_file, weights_file, weights.name)
        except (StartupError, OSError) as error:
            raise RequestError(str(error)) from None

    def stage_bytes(self, config: bytes, safetensors: bytes) -> Upload:
        return self.stage(io.BytesIO(config), io.BytesIO(safetensors), WEIGHT_FILES[0])

    def keep(self, upload: Upload) -> int:
        """Moves staged files into place, and returns their size."""
        self.remove(upload.digest)  # what a rank was still writing when the last copy went
        try:
            self._staging(upload.staging).rename(self.folder(upload.digest))
        except OSError:
            raise RequestError("are no longer in the store. Send them again", "weights") from None
        return self.size_bytes(upload.digest)

    def size_bytes(self, digest: str) -> int:
        """The size of an adapter's files, or 0 if they are not here."""
        paths = (self.folder(digest) / name for name in (CONFIG_FILE, *WEIGHT_FILES))
        return sum(path.stat().st_size for path in paths if path.exists())

    def digests(self) -> list[str]:
        return [path.name for path in self.root.glob("?" * 64)]

    def discard(self, upload: Upload) -> None:
        """Removes staged files, unless they were kept. Renaming them first settles a race with `keep`."""
        with contextlib.suppress(OSError):
            shutil.rmtree(self._staging(upload.staging).rename(self.root / f"discarded-{upload.staging}"))

    def set_aside(self, digest: str) -> Path:
        """Takes an adapter out of the store at once, and returns the folder that is left to delete."""
        aside = self.root / f"removed-{secrets.token_hex(16)}"
        with contextlib.suppress(OSError):
            self.folder(digest).rename(aside)
        return aside

    def leftovers(self) -> list[Path]:
        """The folders that were set aside and never deleted."""
        return list(self.root.glob("removed-*"))

    def remove(self, digest: str) -> None:
        shutil.rmtree(self.folder(digest), ignore_errors=True)

    def stage(self, config: BinaryIO, weights: BinaryIO, weights_name: str) -> Upload:
        name, digest = secrets.token_hex(16), hashlib.sha256()
        parts = ((CONFIG_FILE, config, limits.ADAPTER_CONFIG_BYTES), (weights_name, weights, limits.ADAPTER_BYTES))
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, self._staging(name), ignore_errors=True)
            try:
                self.root.mkdir(exist_ok=True)
                self._staging(name).mkdir()
                for file, source, max_bytes in parts:
                    if (size := source.seek(0, os.SEEK_END)) > max_bytes:
                        raise RequestError(f"{file} has {size} bytes, and the limit is {max_bytes}")
                    source.seek(0)
                    # The copy is what is hashed, since the original may be changing.
                    with (self._staging(name) / file).open("w+b") as copy:
                        shutil.copyfileobj(source, copy)
                        copy.seek(0)
                        digest.update(file.encode() + hashlib.file_digest(copy, "sha256").digest())
            except OSError as error:
                raise UnavailableError(f"cannot store the adapter in {self.root}: {error.strerror}") from None
            undo.pop_all()
        return Upload(name, digest.hexdigest())

    def _staging(self, name: str) -> Path:
        return self.root / f"staged-{name}"
