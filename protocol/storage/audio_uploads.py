"""Sound files on their way to a tokenizer. They lie in the deployment's folder, so that no process holds one whole."""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from octavo.protocol import limits
from octavo.protocol.errors import RequestError, UnavailableError

_FOLDER = "audio"


class AudioUpload:
    """A file that is being written. It may be sent once `finish` has returned."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file, self.size_bytes = path, file, 0

    async def write(self, piece: bytes | bytearray | memoryview) -> None:
        self.size_bytes += len(piece)
        if self.size_bytes > limits.AUDIO_BYTES:
            raise RequestError(f"is larger than the limit of {limits.AUDIO_BYTES} bytes", "file")
        with _storing():
            await asyncio.to_thread(self._file.write, piece)

    def finish(self) -> None:
        with _storing():
            self._file.close()


@contextlib.contextmanager
def audio_upload(deployment_folder: Path) -> Iterator[AudioUpload]:
    """Gives an empty file, and removes it at the end of the block."""
    path = deployment_folder / _FOLDER / secrets.token_hex(16)
    with _storing():
        path.parent.mkdir(exist_ok=True)
        file = path.open("xb")
    try:
        yield AudioUpload(path, file)
    finally:
        threading.Thread(target=_remove, args=(path, file)).start()  # freeing gigabytes would stall the loop


def _remove(path: Path, file: BinaryIO) -> None:
    with contextlib.suppress(OSError), contextlib.closing(file):
        path.unlink(missing_ok=True)


def is_upload(path: Path, model_folder: Path) -> bool:
    """Whether a tokenizer may read and remove this path. Its model's folder is the deployment's, or lies inside it."""
    folder = path.resolve().parent
    return folder.name == _FOLDER and folder.parent in (own := model_folder.resolve(), own.parent)


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"cannot store the sound file: {error.strerror}") from None
