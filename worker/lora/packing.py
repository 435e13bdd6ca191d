"""Packs an adapter's weights as one rank's LoRA slot holds them, so that putting it on the device takes two copies."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from octavo.protocol.errors import RequestError
from octavo.worker.kernels.columns import NO_VECTORS, PLACE_COLUMNS
from octavo.worker.loader.stored import LoraTarget
from octavo.worker.lora.updates import LoraUpdate

_ALIGNMENT = 16


class PackedLora(NamedTuple):
    """All of an adapter's tensors end to end, and for each target its rank and where its tensors start."""

    weights: Tensor
    places: Tensor


def most_values(targets: Collection[LoraTarget], rank: int) -> int:
    """The size of a LoRA slot: enough values for that rank at every target, with DoRA."""
    outputs = sum(len(rows) for target in targets for rows in target.rows)
    inputs = sum(len(target.columns) for target in targets)
    return -(-(rank * (inputs + outputs) + 2 * outputs) // _ALIGNMENT) * _ALIGNMENT + 3 * _ALIGNMENT * len(targets)


def pack_lora(updates: Iterable[LoraUpdate], target_count: int, dtype: torch.dtype) -> PackedLora:
    pieces: list[Tensor] = []
    places, size = torch.zeros((target_count, PLACE_COLUMNS), dtype=torch.int32), 0

    def append(tensor: Tensor, target: LoraTarget) -> int:
        nonlocal size
        piece = functional.pad(tensor.to(dtype).flatten(), (0, -tensor.numel() % _ALIGNMENT))
        if not piece.isfinite().all():
            dtype_name = str(dtype).removeprefix("torch.")
            raise RequestError(f"its update of {target.stored.name} is not finite in {dtype_name}")
        pieces.append(piece)
        size += len(piece)
        return size - len(piece)

    for update in updates:
        target = update.target
        a = update.a.T if target.is_embedding else update.a[:, target.columns.start : target.columns.stop]
        a_at, b_at = append(a, target), append(_own_outputs(update.b.T, target), target)
        vectors_at = NO_VECTORS if update.vectors is None else append(_own_outputs(update.vectors, target), target)
        places[target.number] = torch.tensor([len(update.a), a_at, b_at, vectors_at])
    # An adapter may change no layer of a pipeline's stage.
    return PackedLora(torch.cat(pieces) if pieces else torch.zeros(_ALIGNMENT, dtype=dtype), places)


def _own_outputs(tensor: Tensor, target: LoraTarget) -> Tensor:
    """This rank's output columns. They are padded, since a shard of the vocabulary may run past its end."""
    padded = functional.pad(tensor, (0, max(target.rows[-1].stop - tensor.shape[1], 0)))
    return torch.cat([padded[:, rows.start : rows.stop] for rows in target.rows], dim=1)
