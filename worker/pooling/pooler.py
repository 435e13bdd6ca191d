"""Reduces each input's hidden states to one vector. An input may come in chunks, over several steps."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from octavo.protocol.config.settings import PoolingMode
from octavo.protocol.messages.steps import Admission
from octavo.worker.device import upload
from octavo.worker.kernels.interface import Ints

# Given the places in the step's batch of the tokens that are pooled, it returns their final hidden states.
FinalStates = Callable[[NDArray[np.int64]], Tensor]


class Pooler:
    """Every mode but "max" is a weighted sum over a span of positions. `totals` holds each slot's result so far."""

    def __init__(self, modes: Sequence[PoolingMode], slots: int, size: int, device: torch.device) -> None:
        self._modes, self._device = modes, device
        self._totals = torch.zeros((len(modes), slots, size), device=device)
        # By slot: the input's length, and the first position that is pooled.
        self.lengths, self._firsts = np.zeros((2, slots), np.int64)

    def admit(self, admissions: list[Admission]) -> None:
        for new in admissions:
            self.lengths[new.slots], self._firsts[new.slots] = new.prompt_tokens, new.pooling.skipped_tokens

    def add(self, slots: Ints, starts: Ints, counts: Ints, final_states: FinalStates) -> None:
        """Takes a step's rows, each of which has `counts` tokens from position `starts` on."""
        owners = slots.repeat(counts)
        positions = np.arange(len(owners)) + (starts - (counts.cumsum() - counts)).repeat(counts)
        spans = [_span(mode, self._firsts[owners], self.lengths[owners]) for mode in self._modes]
        masks = [(first <= positions) & (positions < end) for first, end in spans]
        if not len(places := np.flatnonzero(np.logical_or.reduce(masks))):
            return
        states = final_states(places).float()
        for mode, totals, (first, end), mask in zip(self._modes, self._totals, spans, masks, strict=True):
            if len(own := np.flatnonzero(mask)):
                weights = _weights(mode, positions[own], first[own], end[own])
                tokens = (places.searchsorted(own), owners[own], positions[own] == first[own])
                self._accumulate(totals, states, weights, np.array(tokens, np.int64))

    def _accumulate(
        self, totals: Tensor, states: Tensor, weights: NDArray[np.float32] | None, tokens: NDArray[np.int64]
    ) -> None:
        """`tokens` has three rows: each one's place in `states`, its slot, and whether it begins its span."""
        offsets = np.flatnonzero(np.diff(tokens[1], prepend=-1))
        bag_offsets, slots, begins = upload(np.array([offsets, *tokens[1:, offsets]]), self._device)
        # Unlike `index_add_`, this adds in a fixed order on a GPU too, so an input always gives the same bits.
        part = functional.embedding_bag(
            upload(tokens[0], self._device),
            states,
            bag_offsets,
            mode="max" if weights is None else "sum",
            per_sample_weights=None if weights is None else upload(weights, self._device),
        )
        merged = (torch.maximum if weights is None else torch.add)(totals.index_select(0, slots), part)
        totals.index_copy_(0, slots, torch.where(begins[:, None] > 0, part, merged))

    def vectors(self, slots: Ints) -> Tensor:
        """The results of inputs that are complete, with the modes side by side."""
        return self._totals.index_select(1, upload(slots, self._device)).transpose(0, 1).flatten(1)


def _span(
    mode: PoolingMode, firsts: NDArray[np.int64], lengths: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return lengths - 1 if mode == "lasttoken" else firsts, firsts + 1 if mode == "cls" else lengths


def _weights(
    mode: PoolingMode, positions: NDArray[np.int64], first: NDArray[np.int64], end: NDArray[np.int64]
) -> NDArray[np.float32] | None:
    if mode == "max":
        return None
    if mode == "weightedmean":
        weights = (positions + 1) / ((end - first) * (first + end + 1) / 2)
    else:
        weights = (end - first) ** (-0.5 if mode == "mean_sqrt_len_tokens" else -1.0)
    return np.asarray(weights, np.float32)
