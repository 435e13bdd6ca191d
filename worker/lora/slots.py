"""The adapters on the device, and which of them each token of a step uses."""

import logging
from collections.abc import Collection

import numpy as np
import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.host import GIB
from octavo.protocol.messages.steps import NO_ADAPTER, Admission
from octavo.worker.device import upload
from octavo.worker.kernels.columns import PLACE_COLUMNS
from octavo.worker.kernels.interface import TILE_TOKENS, ApplyLora, Ints, Kernels, LoraMapping, LoraTables, SlotTables
from octavo.worker.loader.stored import LoraTarget
from octavo.worker.lora.cache import HostLoraCache
from octavo.worker.lora.packing import most_values

log = logging.getLogger(__name__)


def make_tables(
    settings: Settings, targets: Collection[LoraTarget], device: torch.device, dtype: torch.dtype, spare_bytes: int
) -> LoraTables:
    count, rank = settings.adapter_slots if targets else 0, settings.max_lora_rank
    values = most_values(targets, rank)
    if count:
        size = f"{count} slots for adapters of rank {rank} take {count * values * dtype.itemsize / GIB:.2f} GiB"
        if count * values * dtype.itemsize > spare_bytes or values >= 2**31:
            raise StartupError(f"{size}, which is too much. Lower --lora-slots or --max-lora-rank")
        log.info("%s", size)
    places = torch.zeros((count, len(targets), PLACE_COLUMNS), dtype=torch.int32, device=device)
    return LoraTables(torch.empty((count, values), dtype=dtype, device=device), places, rank)


class LoraSlots:
    def __init__(self, tables: LoraTables, cache: HostLoraCache, kernels: Kernels, sequences: SlotTables) -> None:
        self.cache, self.count = cache, len(tables.weights)
        self.tables, self.kernels, self._device = tables, kernels, sequences.lengths.device
        self._by_sequence = np.full(len(sequences.lengths), NO_ADAPTER, np.int32)
        # Fixed buffers, which graphs read.
        self._by_row = self._by_sequence.copy()
        self._order = torch.zeros_like(sequences.lengths)
        self._tiles = self._order.new_zeros(len(self._order), 3)

    def load(self, digests: dict[int, str]) -> None:
        for slot, digest in digests.items():
            weights, places = self.cache.loras[digest]
            self.tables.weights[slot, : len(weights)].copy_(weights, non_blocking=True)
            self.tables.places[slot].copy_(places, non_blocking=True)

    def admit(self, admissions: list[Admission]) -> None:
        for new in admissions:
            self._by_sequence[new.slots] = new.adapter_slot

    def any_adapted(self, sequences: Ints) -> bool:
        return self.count > 0 and bool(self._by_sequence[sequences].max() != NO_ADAPTER)

    def plan(self, sequences: Ints, counts: Ints) -> ApplyLora | None:
        """The function that applies LoRA to that many tokens of each sequence, or None if none has an adapter."""
        if not self.any_adapted(sequences):
            return None
        slots = self._by_sequence[sequences].repeat(counts)
        order, tiles = (upload(part, self._device) for part in tile_tokens(slots))
        return self.kernels.plan_adapters(self.tables, LoraMapping(slots, order, tiles))

    def fill_graph_buffers(self, sequences: Ints) -> None:
        """Writes the LoRA mapping for one token of each sequence to the fixed buffers that graphs read."""
        self._by_row[: len(sequences)] = self._by_sequence[sequences]
        order, tiles = tile_tokens(self._by_sequence[sequences])
        self._order[: len(order)] = upload(order, self._device)
        self._tiles[: len(sequences)] = upload(np.pad(tiles, ((0, len(sequences) - len(tiles)), (0, 0))), self._device)

    def plan_for_graph(self, rows: int) -> ApplyLora:
        """Like `plan`, for capturing a decode graph. It reads the buffers that `fill_graph_buffers` fills."""
        tiles = self._tiles[: min(rows, rows // TILE_TOKENS + self.count)]
        return self.kernels.plan_adapters(self.tables, LoraMapping(self._by_row[:rows], self._order, tiles))


def tile_tokens(slots: Ints) -> tuple[Ints, Ints]:
    """The `order` and `tiles` of a `LoraMapping`."""
    order = np.argsort(slots, kind="stable")[np.count_nonzero(slots == NO_ADAPTER) :]
    ordered = slots[order]
    starts = np.flatnonzero((np.arange(len(order)) - np.searchsorted(ordered, ordered)) % TILE_TOKENS == 0)
    tiles = np.stack([ordered[starts], starts, np.diff(starts, append=len(order))], axis=1)
    return order.astype(np.int32), tiles.astype(np.int32)
