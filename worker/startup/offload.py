"""Sizes and opens a rank's stores of KV beyond the device, and works out what tells its pages from any others'."""

import hashlib
import json
import logging
import sys
from pathlib import Path

import torch

from octavo.protocol import host
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.capacity import Capacity, OffloadCapacity
from octavo.worker.distributed import TensorParallel
from octavo.worker.kernels.interface import PAGE_TOKENS
from octavo.worker.kv_cache import KVCache
from octavo.worker.loader.cache.keys import scalars, software
from octavo.worker.loader.loader import Loader
from octavo.worker.offload.copies import DevicePages, HostPages, Staging
from octavo.worker.offload.files import VERSION, PageFiles, file_bytes, open_folder
from octavo.worker.offload.folder import Folder
from octavo.worker.offload.store import PageStore
from octavo.worker.startup.model_config import ModelSource

log = logging.getLogger(__name__)

# A GPU computes fewer tokens than this in less time than the step or two for which a load would keep a request waiting.
_FEWEST_GPU_TOKENS = 128
# In a virtual machine, the first touch of a page's memory can take ten times as long as reading its file. So with a
# folder, a CPU touches that of one whole sequence at start-up, up to this much.
_MOST_RESIDENT_BYTES = 2 * 10**9
# These bear on a page's bytes. So does what they lead to, but that is not always known from outside a layer.
_SHAPING_SETTINGS = (
    *("dtype", "quantize", "kv_cache_dtype", "model_impl", "random_weights", "language_model_only"),
    *("tensor_parallel", "gpu_kernels", "cpu_kernels"),
)


class Offloading:
    """The phases of start-up tell it what they have settled on, and then `open` makes the store."""

    def __init__(self, settings: Settings, device: torch.device, rank: int) -> None:
        """Refuses a folder that cannot be used, before any weights are loaded."""
        self._settings, self._device = settings, device
        self._host_bytes = int(settings.kv_offload_gb * 1e9) // len(settings.cards)
        self._folder = Path(settings.kv_offload_folder).expanduser().absolute() if settings.kv_offload_folder else None
        self._staging: Staging | None = None
        chosen = {name: getattr(settings, name) for name in _SHAPING_SETTINGS}
        self._identity: list[object] = [VERSION, sys.byteorder, chosen, rank, len(settings.cards)]
        if self._folder:
            try:
                with open_folder(self._folder):
                    pass
            except OSError as error:
                advice = "It will hold users' prompts, so give one that only this user can write to"
                raise StartupError(f"--kv-offload-folder {self._folder} cannot be used: {error}. {advice}") from None

    def note_weights(self, source: ModelSource, loader: Loader) -> None:
        """Any write to a checkpoint moves its ctime, even one that keeps its size and restores its mtime."""
        files = [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in loader.source.files.values()]
        self._identity.append(
            [files, loader.stage, source.stored, scalars(loader), type(loader.layout), scalars(loader.layout)]
        )

    def reserve(self, kv_cache: KVCache, state_pages: int, step_tokens: int) -> int:
        """Returns how much of the device's memory it will take. For a CPU, that includes the pool in host memory."""
        if not (self._host_bytes or self._folder):
            return 0
        page_bytes, step_pages = kv_cache.page_bytes, -(-step_tokens // PAGE_TOKENS) * len(kv_cache.groups)
        self._staging = staging = Staging.choose(self._device, page_bytes, state_pages, step_pages)
        on_cpu = self._device.type == "cpu"
        # A CPU's ranks are all on this host, unless Ray places them. Each of a GPU's finds out as it pins its own.
        sharers = len(self._settings.all_cards) if on_cpu and not self._settings.ray else 1
        if (wanted := self._host_bytes * sharers) > (free := host.free_bytes()):
            raise StartupError(f"--kv-offload-gb needs {wanted / 1e9:.1f} GB here, and {free / 1e9:.1f} GB is free")
        batches = (staging.eviction_batches + 1) * bool(self._host_bytes) + 2 * bool(self._folder)
        return batches * staging.batch_pages * page_bytes + self._host_bytes * on_cpu

    def open(self, kv_cache: KVCache, capacity: Capacity, ranks: TensorParallel, kernels: object) -> PageStore | None:
        """Also completes `capacity`. `kernels` describes all that decides how they round."""
        if not (staging := self._staging):
            if self._host_bytes or self._folder:
                log.info("nothing is offloaded, since an encoder keeps no KV")
            return None
        pool, entry_pages = DevicePages(kv_cache.tensors, capacity.pages), max(capacity.state_pages, 1)
        host_pages = ranks.all_reduce_min(self._host_bytes // pool.page_bytes, self._device)
        if self._settings.kv_offload_gb and host_pages < entry_pages:
            needed_gb = entry_pages * pool.page_bytes * len(self._settings.cards) / 1e9
            raise StartupError(f"--kv-offload-gb is too small for one page or state, which takes {needed_gb:.2g} GB")
        fewest_tokens = 1 if self._device.type == "cpu" else _FEWEST_GPU_TOKENS
        capacity.offload = OffloadCapacity(host_pages, bool(self._folder), fewest_tokens)
        if host_pages:
            log.info("host memory keeps %d tokens of evicted KV", host_pages * PAGE_TOKENS // kv_cache.page_tables)
        layout = [PAGE_TOKENS, capacity.state_pages, capacity.rescale_past, kv_cache.describe_layout()]
        files = self._files([layout, kernels], file_bytes(entry_pages * pool.page_bytes))
        if files and self._device.type == "cpu":
            sequence_pages = capacity.most_pages(1, capacity.max_length, 1, capacity.audio_positions)
            pool.make_resident(min(sequence_pages, _MOST_RESIDENT_BYTES // pool.page_bytes))
        host_pool = HostPages(pool, host_pages, staging) if host_pages else None
        return PageStore(pool, host_pool, Folder(files, pool, staging.batch_pages) if files else None)

    def _files(self, identity: list[object], largest_bytes: int) -> PageFiles | None:
        if not self._folder:
            return None
        if (limit_bytes := int(self._settings.kv_offload_folder_gb * 1e9)) < largest_bytes:
            size = f"{largest_bytes / 1e9:.2g} GB"
            raise StartupError(f"--kv-offload-folder-gb is too small for one page or state, which takes {size}")
        described = json.dumps([*self._identity, *identity, software().hex()], sort_keys=True, default=repr)
        log.debug("stored pages are those of %s", described)
        log.info("KV is kept in %s, up to %g GB, where it outlives this run", self._folder, limit_bytes / 1e9)
        return PageFiles(self._folder, hashlib.sha256(described.encode()).digest(), limit_bytes)
