"""Keeps a model's KV cache within its share of a device's memory, and measures what the model takes."""

import logging
import os
from collections.abc import Callable

import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.host import GIB, private_bytes
from octavo.protocol.messages.models import MemoryUse
from octavo.worker.kernels.cpu.library import Library

log = logging.getLogger(__name__)

# However small its share, a model keeps the KV of one sequence this long, as far as the device's memory allows.
_SHORTEST_LENGTH = 2048
# For a CPU's steps, whose memory is not measured, and for the model's tokenizer and scheduler.
_CPU_WORKING_BYTES = GIB // 4
# The CUDA context, which torch's allocator does not count.
_CONTEXT_BYTES = GIB // 2


class DeviceShare:
    """What the supervisor has given a rank, and what start-up learns for the sake of sharing."""

    def __init__(self, settings: Settings, share_bytes: int | None) -> None:
        self._settings, self._share_bytes = settings, share_bytes
        self._fixed_bytes = self._cache_bytes = self._least_cache_bytes = 0
        # A CPU's threads, and the function that changes their number.
        self.threads = 1
        self.use_threads: Callable[[int], None] | None = None

    @property
    def memory(self) -> MemoryUse:
        return MemoryUse(self._fixed_bytes + self._cache_bytes, self._fixed_bytes + self._least_cache_bytes)

    def measure(self, device: torch.device, working_bytes: int, mapped_bytes: int) -> None:
        """Notes all that the rank needs besides its KV cache. Only the first call counts."""
        if self._fixed_bytes:
            return
        if device.type == "cuda":
            self._fixed_bytes = torch.cuda.memory_reserved(device) + _CONTEXT_BYTES + working_bytes
        else:
            self._fixed_bytes = private_bytes(os.getpid()) + mapped_bytes + _CPU_WORKING_BYTES

    def note_threads(self, device: torch.device, library: Library | None) -> None:
        """Call it before the warm-up, which hands torch's threads over to the library."""
        if device.type == "cpu":
            self.threads = torch.get_num_threads()
            self.use_threads = library.use_threads if library else torch.set_num_threads

    def limit_cache(self, wanted_tokens: int, token_bytes: int, tokens_for: Callable[[int], int], length: int) -> int:
        """Lowers the cache's default size to the share. `tokens_for` gives the size that holds one sequence."""
        if self._share_bytes is None:
            return wanted_tokens
        log.info("its share of the memory is %.2f GiB, beside the other models", self._share_bytes / GIB)
        fewest_tokens = tokens_for(length if self._settings.max_length else min(length, _SHORTEST_LENGTH))
        return min(wanted_tokens, max((self._share_bytes - self._fixed_bytes) // token_bytes, fewest_tokens))

    def note_cache(self, cache_bytes: int, sequence_bytes: int) -> None:
        """Notes the cache's size, and the size that would hold one sequence of the longest length."""
        self._cache_bytes = cache_bytes
        self._least_cache_bytes = cache_bytes if self._settings.kv_cache_tokens else min(cache_bytes, sequence_bytes)
