"""Divides memory among the models that share a card or the host. It only calculates, and starts nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from octavo.protocol.errors import UnavailableError
from octavo.protocol.host import GIB

# A card's number, or None for the host's memory.
Device = int | None


@dataclass(frozen=True, eq=False)
class Demand:
    """What one model asks of the devices. The sizes are for each rank."""

    name: str
    ranks: Mapping[Device, int]
    # Its weights, its working memory and a small KV cache.
    least_bytes: int
    # It is 0 unless the model has processes.
    held_bytes: int = 0
    on_demand: bool = False
    # When its last request ended, if it loads on demand and has none now. It may then be evicted.
    idle_since_s: float | None = None


@dataclass
class Placement:
    """A new model's memory, and what must happen to others first."""

    memory_bytes: int = 0
    evict: list[str] = field(default_factory=list)
    # The models whose replicas must restart with a smaller KV cache, each with its new memory.
    shrink: dict[str, int] = field(default_factory=dict)


def fair_bytes(model: Demand, others: Sequence[Demand], capacities: Mapping[Device, int]) -> int:
    """A model's share, in proportion to its size.

    It leaves room for as many others as fit: first those that stay loaded, and then the rest, the largest first.
    """
    scales = []
    for device in model.ranks:
        total = model.least_bytes * model.ranks[device]
        for other in sorted(others, key=lambda one: (one.on_demand, -one.least_bytes * one.on_demand)):
            size = other.least_bytes * other.ranks.get(device, 0)
            total += size if total + size <= capacities[device] else 0
        scales.append(capacities[device] / total)
    return int(model.least_bytes * max(min(scales), 1))


def place(new: Demand, others: Sequence[Demand], capacities: Mapping[Device, int]) -> Placement:
    """Finds room for a model, or raises an `UnavailableError` that says what is in its way.

    Idle models go first, the least recently used first. Only then do others give back what exceeds their share.
    """
    held, placement = {one: one.held_bytes for one in others}, Placement()

    def room_bytes(device: Device) -> int:
        taken = sum(size * one.ranks.get(device, 0) for one, size in held.items())
        return (capacities[device] - taken) // new.ranks[device]

    def is_in_the_way(model: Demand) -> bool:
        return held[model] > 0 and any(room_bytes(own) < new.least_bytes for own in new.ranks if own in model.ranks)

    for model in sorted((one for one in others if one.idle_since_s is not None), key=lambda one: one.idle_since_s or 0):
        if is_in_the_way(model):
            held[model] = 0
            placement.evict.append(model.name)
    for model in sorted(others, key=lambda one: -one.held_bytes):
        if is_in_the_way(model):
            fair = fair_bytes(model, [new, *(one for one in others if one is not model)], capacities)
            if fair < held[model]:
                held[model] = placement.shrink[model.name] = fair
    if (spare_bytes := room_bytes(tightest := min(new.ranks, key=room_bytes))) < new.least_bytes:
        holders = [one for one in others if held[one] and tightest in one.ranks]
        raise UnavailableError(_shortage(new, tightest, max(spare_bytes, 0), holders))
    placement.memory_bytes = min(spare_bytes, fair_bytes(new, others, capacities))
    return placement


def _shortage(new: Demand, device: Device, spare_bytes: int, holders: Sequence[Demand]) -> str:
    where = "the host's memory" if device is None else f"GPU {device}"
    reason = f"there is no room for {new.name!r}: it needs about {new.least_bytes * new.ranks[device] / GIB:.1f} GiB "
    reason += f"of {where}, and {spare_bytes * new.ranks[device] / GIB:.1f} GiB can be had"
    if not holders:
        return f"{reason}. Use --quantize, or raise --memory-fraction"
    named = ", ".join(f"{one.name!r} ({'busy' if one.on_demand else 'always loaded'})" for one in holders)
    return f"{reason}. The rest is held by {named}"
