"""LoRA in torch. Adapters of one shape, with similar numbers of tokens, share batched matmuls."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.worker.kernels.columns import NO_VECTORS
from octavo.worker.kernels.interface import LoraMapping, LoraTables, LoraTargets


class _Bucket(NamedTuple):
    slots: Tensor
    # The same slots, as a slice if they are consecutive, which saves copying their weights.
    selector: Tensor | slice
    # [adapters, most tokens]. Padding repeats an adapter's last token, and so writes the same result again.
    tokens: Tensor
    places: list[list[int]]


class PlannedLora:
    """Applies a step's adapters. It is built once a step, and called for each layer."""

    def __init__(self, tables: LoraTables, mapping: LoraMapping) -> None:
        self._weights, self._buckets = tables.weights, []
        alike = defaultdict(list)
        for slot in np.unique(mapping.slots[mapping.slots >= 0]).tolist():
            tokens = np.flatnonzero(mapping.slots == slot)
            alike[tables.places[slot].cpu().numpy().tobytes(), len(tokens).bit_length()].append((slot, tokens))
        for members in alike.values():
            slots, most = [slot for slot, _ in members], max(len(tokens) for _, tokens in members)
            padded = np.stack([np.pad(tokens, (0, most - len(tokens)), mode="edge") for _, tokens in members])
            indices, token_table = (torch.tensor(part, device=tables.weights.device) for part in (slots, padded))
            selector = slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] < len(slots) else indices
            self._buckets.append(_Bucket(indices, selector, token_table, tables.places[slots[0]].tolist()))

    def __call__(self, x: Tensor, y: Tensor, targets: LoraTargets) -> None:
        """y becomes y * (1 + change of gain) + shift + x @ A.T @ B."""
        for bucket in self._buckets:
            for target, (start, end) in enumerate(itertools.pairwise(targets.bounds), targets.first):
                if any(place := bucket.places[target]):
                    self._adapt(bucket, place, x, y[:, start:end])

    def _adapt(self, bucket: _Bucket, place: list[int], x: Tensor, y: Tensor) -> None:
        def tensors(start: int, rows: int, columns: int) -> Tensor:
            return self._weights[bucket.selector, start : start + rows * columns].view(-1, rows, columns)

        rank, a_at, b_at, vectors_at = place
        inputs, outputs = x[bucket.tokens], y[bucket.tokens]
        if x.is_floating_point():
            shrunk = inputs @ tensors(a_at, rank, x.shape[1]).mT
        else:  # an embedding's A is [ids, rank]
            columns = a_at + inputs[:, :, None] * rank + torch.arange(rank, device=x.device)
            shrunk = self._weights[bucket.slots[:, None, None], columns]
        if vectors_at != NO_VECTORS:
            gain, shift = tensors(vectors_at, 2, y.shape[1]).split(1, dim=1)
            outputs += outputs * gain + shift
        y[bucket.tokens] = outputs.baddbmm_(shrunk.to(y.dtype), tensors(b_at, rank, y.shape[1]).to(y.dtype))
