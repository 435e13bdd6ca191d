"""Gives a model that is about to load its memory, at the cost of others if need be."""

import logging
import time
from collections.abc import Sequence

from octavo.protocol import host
from octavo.protocol.errors import UnavailableError
from octavo.services.supervisor.models.model import ManagedModel
from octavo.services.supervisor.models.placement import Device, Placement, place
from octavo.services.supervisor.models.survey import may_use_cards

log = logging.getLogger(__name__)

# How long a load waits to learn the other models' sizes. A hub that does not answer for one must not stop the rest.
_SURVEY_WAIT_S = 10.0
# What a tokenizer is taken to need, unless it is seen to hold more.
_TOKENIZER_BYTES = host.GIB // 4


class MemoryDivider:
    def __init__(self, memory_fraction: float) -> None:
        self._fraction = memory_fraction
        self._card_bytes: dict[Device, int] = {}

    def note_cards(self, card_bytes: Sequence[tuple[int, int]], models: Sequence[ManagedModel]) -> None:
        """Keeps the first reading of the cards' free memory, plus what a model that began alone held at the time."""
        for card, (free_bytes, whole_bytes) in enumerate(() if self._card_bytes else card_bytes):
            for model in (one for one in models if one.units and may_use_cards(one.settings)):
                held_bytes = memory.held_bytes if (memory := model.memory) else whole_bytes
                free_bytes += model.settings.all_cards.count(card) * held_bytes
            self._card_bytes[card] = min(free_bytes, whole_bytes)

    def make_room(self, model: ManagedModel, others: Sequence[ManagedModel]) -> int | None:
        """Returns the memory for each of the model's ranks, or None if it must wait. Raises `UnavailableError`."""
        if (placement := self._place(model, others)) is None:
            return None
        for other in others:
            if other.name in placement.evict:
                log.info("unloading it, to make room for %r", model.name, extra={"model": other.name})
                other.stop()
            elif share_bytes := placement.shrink.get(other.name):
                reason = "restarting its replicas with a smaller KV cache, to make room for %r"
                log.warning(reason, model.name, extra={"model": other.name})
                other.shrink(share_bytes)
        return placement.memory_bytes

    def _place(self, model: ManagedModel, others: Sequence[ManagedModel]) -> Placement | None:
        unknown = [other for other in others if not other.survey.done()]
        if any(other.units or time.monotonic() < model.since_s + _SURVEY_WAIT_S for other in unknown):
            return None
        others = [one for one in others if one.is_surveyed and (one.state != "failed" or one.settings.on_demand)]
        capacities = self._capacities([model, *others])
        demands = [one.demand(max(capacities.values())) for one in (model, *others)]
        # A model that is loading or draining will soon hold less than it is taken to hold now, or will be idle.
        devices = demands[0].ranks.keys()
        may_change = any(
            _is_changing(one) and devices & demand.ranks.keys() for one, demand in zip(others, demands[1:], strict=True)
        )
        try:
            placement = place(demands[0], demands[1:], capacities)
        except UnavailableError:
            if may_change:
                return None
            raise
        return None if may_change and placement.shrink else placement

    def _capacities(self, models: Sequence[ManagedModel]) -> dict[Device, int]:
        """The memory that all models together may use on each device."""
        own_bytes = sum(host.private_bytes(child.info.pid) for model in models for child in model.children)
        whole = self._card_bytes | {None: host.free_bytes() + own_bytes}
        capacities = {device: int(size * self._fraction) for device, size in whole.items()}
        needed = (model for model in models if model.state == "loading" or model.units or not model.settings.on_demand)
        return capacities | {None: max(capacities[None] - sum(map(_further_tokenizers_bytes, needed)), 0)}


def _further_tokenizers_bytes(model: ManagedModel) -> int:
    """The memory of a model's tokenizers after the first, which the rest of `--memory-fraction` leaves room for."""
    sizes = [host.private_bytes(child.info.pid) for child in model.children if child.info.role == "tokenizer"]
    return (model.settings.tokenizers - 1) * max([_TOKENIZER_BYTES, *sizes])


def _is_changing(model: ManagedModel) -> bool:
    return model.state == "draining" or not all(unit.ready for unit in model.units)
