"""The adapters in this rank's host memory. They are read on threads, so that no step waits for one."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from octavo.protocol.background import Background
from octavo.protocol.errors import OctavoError, UnavailableError, writing
from octavo.protocol.messages.adapters import AdapterFetched
from octavo.protocol.storage.adapter_store import CONFIG_FILE, AdapterStore
from octavo.worker.loader.checkpoint import map_file
from octavo.worker.loader.loader import Loader
from octavo.worker.lora.options import read_options
from octavo.worker.lora.packing import PackedLora, pack_lora
from octavo.worker.lora.updates import LoraConverter, changes_tower

log = logging.getLogger(__name__)

_FAULT_CHARS = 600


class HostLoraCache(Background):
    """Packed LoRA weights by digest. The scheduler keeps the cache within its limit, by saying what to drop."""

    def __init__(self, store: AdapterStore, converter: LoraConverter, loader: Loader) -> None:
        super().__init__()
        self.loras: dict[str, PackedLora] = {}
        self._store, self._converter, self._target_count = store, converter, len(loader.lora_targets)
        self._device, self._dtype = loader.device, loader.dtype
        layers = loader.stage.layers(sum(loader.stage.partition))
        stage = f"-layers-{layers.start}-{layers.stop}" if layers else ""
        self._file = f"rank-{loader.shard.rank}-of-{loader.shard.ranks}{stage}-{loader.dtype}.safetensors"
        # Set on a remote host, to download an adapter's files into this rank's own store.
        self.download: Callable[[str, Path], None] | None = None
        # A first conversion can take seconds, and must not hold up the reading of those that are converted.
        self._convert_pool, self._read_pool = (ThreadPoolExecutor(1, initializer=self._init_thread) for _ in range(2))

    def fetch(self, digest: str, answer: Callable[[AdapterFetched], None]) -> None:
        def then(result: Callable[[], tuple[PackedLora, bool]]) -> None:
            if loras is not self.loras:
                return
            try:
                packed, in_tower = result()
            except Exception as error:  # whatever is wrong with its files, it harms only this adapter
                if not isinstance(error, OctavoError | FileNotFoundError):
                    log.exception("an adapter could not be read")
                # A library may quote the whole of a bad header, which could pass the size of a frame.
                fault = str(error).replace(f"{folder}/", "")[:_FAULT_CHARS].encode(errors="replace").decode()
                unavailable = isinstance(error, UnavailableError | OSError | MemoryError)
                answer(AdapterFetched(digest, 0, fault or type(error).__name__, unavailable))
            else:
                loras[digest], size_bytes = packed, packed.weights.nbytes
                # torch rounds pinned memory up to a power of two.
                held_bytes = 1 << size_bytes.bit_length() if packed.weights.is_pinned() else size_bytes
                answer(AdapterFetched(digest, held_bytes, changes_tower=in_tower))

        loras, folder = self.loras, self._store.folder(digest)
        thread = self._read_pool if (folder / self._file).exists() else self._convert_pool
        self.start(thread, partial(self._read, folder), then)

    def drop(self, digest: str) -> None:
        self.loras.pop(digest, None)
        if self.download:
            self._store.remove(digest)

    def forget(self) -> None:
        """Drops everything, loads in progress included, since a new session's scheduler knows of none of it."""
        for digest in list(self.loras):
            self.drop(digest)
        self.loras = {}

    def _init_thread(self) -> None:
        """Limits this thread to one OpenMP thread, so that it does not compete with the steps for the cores."""
        torch.set_num_threads(1)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def _read(self, folder: Path) -> tuple[PackedLora, bool]:
        """Also returns whether it changes the vision tower."""
        if self.download and not folder.exists():
            with writing(self._store.root, UnavailableError):
                self.download(folder.name, folder)
        if not folder.exists():
            raise UnavailableError(f"its files have been deleted from {self._store.root}. Load it again")
        if not (path := folder / self._file).exists():
            tensors = map_file(self._store.weights_file(folder.name))
            updates = self._converter.convert(tensors, read_options(folder / CONFIG_FILE))
            packed = pack_lora(updates, self._target_count, self._dtype)._asdict()
            self._save(packed | {"changes_tower": torch.tensor(changes_tower(tensors))}, path)
        mapped = map_file(path)
        keep = torch.Tensor.pin_memory if self._device.type == "cuda" else torch.clone
        return PackedLora(keep(mapped["weights"]), keep(mapped["places"])), bool(mapped.get("changes_tower"))

    def _save(self, tensors: dict[str, torch.Tensor], path: Path) -> None:
        temporary = path.with_suffix(f".{os.getpid()}")  # another replica may be converting it too
        try:
            save_file(tensors, temporary)
            temporary.rename(path)
        except (SafetensorError, OSError) as error:
            temporary.unlink(missing_ok=True)
            raise UnavailableError(f"cannot write the converted adapter to {self._store.root}: {error}") from None
