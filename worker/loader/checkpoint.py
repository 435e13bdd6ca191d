"""Where tensors come from: a checkpoint's memory-mapped files, or a random generator."""

import logging
import pickle
import time
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.protocol.storage.model_files import WEIGHT_LAYOUTS, ModelFiles
from octavo.worker.loader.names import (
    check_unused,
    decoder_name,
    in_used_layers,
    is_in_tower,
    short_name,
    strip_base_prefix,
)

log = logging.getLogger(__name__)

_PROGRESS_EVERY_S = 2.0


class Checkpoint:
    """A model's tensors by name. It notes which of them are read, so that none is left out unnoticed.

    A decoder inside a multimodal model is found under the names that it would have alone.
    """

    def __init__(self, model: str, paths: Iterable[Path]) -> None:
        self._model = model
        # Each file's status from before it was opened, by which the weight cache knows it again.
        self.files = {path: path.stat() for path in paths}
        self._tensors = self._map(self.files)
        self._published = {decoder_name(name): name for name in self._tensors}
        self._unread, self._read, self._skipped = set(self._tensors), set[str](), list[str]()
        self._next_progress_s = time.monotonic() + _PROGRESS_EVERY_S

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def view(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A whole tensor of floats, checked for its shape. Only the parts that the caller copies are read from disk."""
        tensor, stored = self.stored(name), self._stored_name(name)
        if tensor.shape != shape:
            raise StartupError(f"the tensor {stored} has shape {list(tensor.shape)}; config.json implies {list(shape)}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise _unexplained(stored, tensor)
        return tensor

    def stored(self, name: str) -> Tensor:
        """A whole tensor, whatever its shape and type."""
        stored = self._stored_name(name)
        if (tensor := self._tensors.get(stored)) is None:
            raise StartupError(f"the checkpoint of {self._model} has no tensor {name}")
        self._unread.discard(stored)
        self._read.add(stored)
        if time.monotonic() > self._next_progress_s:
            self._next_progress_s = time.monotonic() + _PROGRESS_EVERY_S
            log.info("loading weights: %d of %d tensors", len(self._tensors) - len(self._unread), len(self._tensors))
        return tensor

    @property
    def read_names(self) -> set[str]:
        return self._read

    def mark_read(self, names: Iterable[str]) -> None:
        """Takes the `read_names` of an earlier start, whose results are in the weight cache."""
        self._read.update(names)
        self._unread -= self._read

    def skip(self, *names: str) -> None:
        """Marks tensors, or whole modules, as known and not needed."""
        self._skipped += (f"{short_name(name).removesuffix('.')}." for name in names)

    def skip_towers(self) -> None:
        """Marks a multimodal checkpoint's encoders and projectors as not needed."""
        self._unread = {name for name in self._unread if not is_in_tower(name)}

    def finish(self, is_quantised: bool) -> None:
        """Unmaps the files, and checks the tensors that were neither read nor skipped."""
        skipped = tuple(self._skipped)
        unskipped = (name for name in self._unread if not f"{short_name(name)}.".startswith(skipped))
        unused = [name for name in unskipped if not self._adds_nothing(name)]
        self._tensors.clear()
        check_unused(unused, self._read, is_quantised)

    def finish_part(self) -> None:
        """Like `finish`, after reading only a part of the model. It checks just the layers that were read."""
        unused = [name for name in in_used_layers(self._unread, self._read) if not self._adds_nothing(name)]
        self._tensors.clear()
        check_unused(filter(is_in_tower, unused), self._read, is_quantised=False)

    def _map(self, paths: Iterable[Path]) -> dict[str, Tensor]:
        return {name: tensor for path in paths for name, tensor in map_file(path).items()}

    def _adds_nothing(self, name: str) -> bool:
        """Whether it is a bias of zeros, which some converters give to every layer."""
        return name.endswith(".bias") and name in self._tensors and not self._tensors[name].any()

    def _stored_name(self, name: str) -> str:
        if name in self._tensors:
            return name
        return self._published.get(name) or self._published.get(strip_base_prefix(name), name)


class RandomWeights(Checkpoint):
    """For `--random-weights`. It stores nothing, and seeds each tensor by its name, so that all ranks agree on it."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__("random weights", [])
        self._device, self._dtype = device, dtype

    def view(self, name: str, shape: tuple[int, ...]) -> Tensor:
        is_gain = len(shape) == 1 and name.endswith("weight")
        random = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        return tensor.normal_(1.0 if is_gain else 0.0, 0.02, generator=random)


def _unexplained(name: str, tensor: Tensor) -> StartupError:
    return StartupError(f"the tensor {name} is {tensor.dtype}, which no quantization_config accounts for")


def weight_files(files: ModelFiles) -> list[Path]:
    """Finds or downloads the weight files, in the first format that is here already, or else that the hub has."""
    if files.gguf:
        return files.gguf.download()
    if not (present := [name for name in WEIGHT_LAYOUTS if files.has(name)]):
        log.info("looking for the weights of %s, to download them", files.model)
    layout = next((name for name in present or WEIGHT_LAYOUTS if files.fetch(name)), None)
    if layout is None:
        raise StartupError(f"{files.model} has no weights to hand: looked for {', '.join(WEIGHT_LAYOUTS)}")
    names = [layout]
    if layout.endswith(".json"):
        names = sorted({str(name) for name in files.read_json(layout).get("weight_map", {}).values()})
    paths = []
    for number, name in enumerate(names, 1):
        if not files.has(name):
            log.info("downloading weight file %d of %d", number, len(names))
        if Path(name).is_absolute() or ".." in Path(name).parts or not (path := files.fetch(name)):
            raise StartupError(f"{layout} lists {name}, which {files.model} does not have")
        paths.append(path)
    return paths


def map_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tensors: dict[str, Tensor] = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise StartupError(f"{path} is damaged, or holds objects other than tensors, which are never loaded") from None
    except Exception as error:  # an unpickler may raise anything
        cause = f"{type(error).__name__}: {error}".rstrip(": ")
        raise StartupError(f"cannot read {path}, which may be truncated or damaged ({cause})") from None
    if not (
        isinstance(tensors, dict) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in tensors.items())
    ):
        raise StartupError(f"{path} does not hold tensors by name")
    return tensors
