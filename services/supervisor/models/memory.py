"""Gives a model that is about to load its memory, at the cost of others if need be."""

import contextlib
import logging
import time
from collections.abc import Sequence

import psutil

from octavo.protocol import host
from octavo.protocol.errors import UnavailableError
from octavo.services.supervisor.models.model import ManagedModel
from octavo.services.supervisor.models.placement import Device, Placement, place

log = logging.getLogger(__name__)

# How long a load waits to learn the other models' sizes. A hub that does not answer for one must not stop the rest.
_SURVEY_WAIT_S = 10.0


class MemoryDivider:
    def __init__(self, memory_fraction: float) -> None:
        self._fraction = memory_fraction
        self._card_bytes: dict[Device, int] = {}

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
        if not (capacities := self._capacities([model, *others])):
            return None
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
        """The memory that all models together may use on each device, or nothing if that is not yet known."""
        card_bytes = max((model.survey.result().card_bytes for model in models), key=len)
        if card_bytes and not self._card_bytes:
            # A model that began alone was on its cards when their free memory was read.
            running = [model for model in models if model.units and None not in model.survey.result().ranks]
            if not all(model.memory for model in running):
                return {}
            self._card_bytes = dict(enumerate(card_bytes))
            for demand in (model.demand(0) for model in running):
                for card, ranks in demand.ranks.items():
                    self._card_bytes[card] += ranks * demand.held_bytes
        own_bytes = sum(_private_bytes(child.info.pid) for model in models for child in model.children)
        whole = self._card_bytes | {None: host.free_bytes() + own_bytes}
        return {device: int(size * self._fraction) for device, size in whole.items()}


def _is_changing(model: ManagedModel) -> bool:
    return model.state == "draining" or not all(unit.ready for unit in model.units)


def _private_bytes(pid: int) -> int:
    """The memory that the host would gain if the process ended."""
    with contextlib.suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0
