"""M-RoPE, in which an image's tokens have a time, a row and a column, and each frequency turns by one of the three.

No kernel knows of it. Text has one position, which is its place in the sequence plus its slot's offset, since an image
takes fewer positions than tokens. A step that has images gives their tokens rows of their own, after the RoPE table's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo.worker.device import upload
from octavo.worker.kernels.interface import Ints


def _prompt_positions(spans: list[NDArray[np.int64]], grids: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """[tokens, 3], as far as the token that follows the last image."""
    parts, length, position = [], 0, 0
    for placeholders, places in zip(spans, grids, strict=True):
        text = position + np.arange(placeholders[0] - length)
        parts += [text[:, None].repeat(3, axis=1), position + len(text) + places]
        length, position = int(placeholders[0]) + len(places), int(parts[-1].max()) + 1
    return np.concatenate([*parts, np.full((1, 3), position)])


class MRope:
    """`table` has a step's worth of rows from `first_spare_row` on, and `offsets` is `SlotTables.position_offsets`."""

    def __init__(self, section: Sequence[int], table: Tensor, first_spare_row: int, offsets: Tensor) -> None:
        self._table, self._first_spare_row, self._offsets = table, first_spare_row, offsets
        # The axes take the frequencies by turns, until the row and the column have had their sections.
        frequencies = np.arange(table.shape[1] // 4)
        axes = np.where(frequencies // 3 < np.array(section)[frequencies % 3], frequencies % 3, 0)
        self._axis_by_column = upload(np.tile(axes, 4), table.device)
        self._host_offsets = np.zeros(len(offsets), np.int32)
        # By slot, for the sequences whose prefill has not passed their last image.
        self._positions: dict[int, NDArray[np.int64]] = {}

    def admit(self, slots: list[int], spans: list[NDArray[np.int64]], grids: list[NDArray[np.int64]]) -> None:
        """Takes, for each image, where its placeholders lie and their `VisionTower.token_places`.

        It must see requests without images too, since a slot keeps the offset of the sequence that it held before.
        """
        if spans:
            self._positions.update(dict.fromkeys(slots, _prompt_positions(spans, grids)))
            return
        self._set_offsets(dict.fromkeys(slots, 0))
        for slot in slots:
            self.release(slot)

    def release(self, slot: int) -> None:
        self._positions.pop(slot, None)

    def begin_step(self, slots: Ints, starts: Ints, counts: Ints) -> NDArray[np.int64] | None:
        """Sets the rows' offsets. Returns the tokens for `place`, each as its index in the batch and its positions."""
        if not self._positions:
            return None
        offsets, parts = {}, []
        columns = (one.tolist() for one in (slots, starts, counts, counts.cumsum()))
        for slot, start, count, end in zip(*columns, strict=True):
            if (positions := self._positions.get(slot)) is not None:
                last = min(start + count, len(positions)) - 1
                offsets[slot], own = int(positions[last, 0]) - last, positions[start : last + 1]
                parts.append(np.column_stack([end - count + np.arange(len(own)), own]))
                if last == len(positions) - 1:
                    del self._positions[slot]
        self._set_offsets(offsets)
        return np.concatenate(parts) if parts else None

    def place(self, tokens: NDArray[np.int64], positions: Tensor) -> None:
        """Fills spare rows of the table for these tokens, and points the batch's `positions` at them."""
        values, first, device = upload(tokens, positions.device), self._first_spare_row, positions.device
        end = first + len(tokens)
        self._table[first:end] = self._table.gather(0, values[:, 1:].index_select(1, self._axis_by_column))
        positions.index_copy_(0, values[:, 0], torch.arange(first, end, dtype=torch.int32, device=device))

    def _set_offsets(self, offsets: dict[int, int]) -> None:
        if changed := [(slot, offset) for slot, offset in offsets.items() if offset != self._host_offsets[slot]]:
            values = np.array(changed, np.int32)
            slots, own = upload(values, self._offsets.device).unbind(1)
            self._offsets.index_put_((slots,), own)
            self._host_offsets[values[:, 0]] = values[:, 1]
