"""Encodes images as each step says, keeps their embeddings, and gives them to the rows that reach them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo.protocol import host
from octavo.protocol.messages.images import Array, ImageWork
from octavo.protocol.messages.steps import Admission, Step
from octavo.worker.input_batch import ints
from octavo.worker.kernels.interface import Inputs, Ints
from octavo.worker.layers.base import ImageEmbeddings
from octavo.worker.vision.layers import Encoding, PatchBatch
from octavo.worker.vision.mrope import MRope
from octavo.worker.vision.tower import ImageInputs, VisionTower

log = logging.getLogger(__name__)

_FAULT_CHARS = 300
# On a CPU, page faults in fresh activations would take a fifth of a tower's time.
_KEPT_BYTES = 256 << 20


class Span(NamedTuple):
    """An image in a running prompt."""

    key: bytes
    # The positions of its placeholders.
    positions: NDArray[np.int64]
    # The small ones only, such as the size of its grid.
    inputs: ImageInputs


@dataclass(frozen=True)
class StepImages:
    """All that a step's images change in its forward pass."""

    embeddings: ImageEmbeddings
    # For `Rows`.
    lookaheads: Tensor | None
    # It changes the batch's token ids and positions, in place.
    edit_inputs: Callable[[Inputs], None]


@dataclass
class _Progress:
    encoding: Encoding
    # In the units that the encoding yields.
    total: float
    done: float = 0.0


class ImageEncoder:
    """`width` is that of an embedding."""

    def __init__(self, tower: VisionTower, batch: PatchBatch, width: int, mrope: MRope | None) -> None:
        self.tower, self._batch, self._width, self._mrope = tower, batch, width, mrope
        self.embeddings: dict[bytes, Tensor] = {}
        # By slot, for the sequences that have images.
        self.spans: dict[int, list[Span]] = {}
        self._unfinished: dict[bytes, _Progress] = {}

    def apply(self, step: Step) -> dict[bytes, str]:
        """Takes the step's changes and does its share of encoding. Returns why any images failed, by their keys."""
        for slot in ints(step.freed_slots).tolist() if self.spans else ():
            self.spans.pop(slot, None)
            if self._mrope:
                self._mrope.release(slot)
        for new in step.admissions:
            for slot in new.slots:  # a new session frees none of the last one's slots
                self.spans.pop(slot, None)
            if spans := self._read_spans(new):
                self.spans.update(dict.fromkeys(new.slots, spans))
            if self._mrope:
                places = [self.tower.token_places(span.inputs, len(span.positions)) for span in spans]
                self._mrope.admit(new.slots, [span.positions for span in spans], places)
        if step.kept_images is not None:
            for table in (self.embeddings, self._unfinished):
                for key in table.keys() - step.kept_images:
                    del table[key]
        if on_cpu := bool(step.image_work) and self._batch.positions.is_cpu:
            host.keep_freed_memory(_KEPT_BYTES)
        faults = {work.key: fault for work in step.image_work if (fault := self._try(work))}
        if on_cpu and not self._unfinished:
            host.return_freed_memory()
        return faults

    def forget_sequences(self) -> None:
        for table in (self.embeddings, self.spans, self._unfinished):
            table.clear()

    def gather(self, slots: Ints, starts: Ints, counts: Ints) -> StepImages | None:
        """Readies a step's rows. Returns None if none of its tokens is an image's."""
        if not self.spans or self.spans.keys().isdisjoint(listed := slots.tolist()):
            return None
        placed = self._mrope.begin_step(slots, starts, counts) if self._mrope else None
        places, parts, first = [], [], 0
        for slot, start, count in zip(listed, starts.tolist(), counts.tolist(), strict=True):
            for span in self.spans.get(slot, ()):
                if start <= span.positions[-1]:
                    low, high = span.positions.searchsorted([start, start + count])
                    if low < high:
                        places.append(span.positions[low:high] + first - start)
                        parts.append(self.embeddings[span.key][low:high])
            first += count
        if not parts:
            return None
        rows = self._batch.upload(np.concatenate(places))
        values = parts[0].new_zeros(first, self._width).index_copy_(0, rows, torch.cat(parts))
        embeddings = ImageEmbeddings(values, values.new_zeros(first, 1).index_fill_(0, rows, 1))
        return StepImages(embeddings, self._lookaheads(places, first), partial(self._edit_inputs, rows, placed))

    def _lookaheads(self, places: list[NDArray[np.int64]], tokens: int) -> Tensor | None:
        """`places` has each image's tokens in the batch. The scheduler has seen to it that they run to its end."""
        if not self.tower.whole_span_tokens:
            return None
        lookaheads = np.zeros(tokens, np.int32)
        for own in places:
            lookaheads[own] = own[-1] - own
        return self._batch.upload(lookaheads)

    def _edit_inputs(self, rows: Tensor, placed: NDArray[np.int64] | None, inputs: Inputs) -> None:
        if self.tower.embedded_token_id is not None:
            inputs.token_ids.index_fill_(0, rows, self.tower.embedded_token_id)
        if self._mrope and placed is not None:
            self._mrope.place(placed, inputs.positions)

    def _read_spans(self, new: Admission) -> list[Span]:
        prompt, spans = ints(new.prompt), []
        for image in new.images:
            positions = np.flatnonzero(prompt[image.start : image.start + image.length] == self.tower.token_id)
            spans.append(Span(image.digest, image.start + positions, _arrays(image.inputs)))
        return spans

    def _try(self, work: ImageWork) -> str | None:
        """A failed image's embeddings are NaN, so the steps in flight can run, and give its requests no tokens."""
        if not work.inputs and work.key in self.embeddings:  # it has failed, or ended sooner than was planned
            return None
        try:
            self._advance(work)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) and not self._batch.ranks.is_single:
                raise  # the other ranks may have gone on, into a collective
            log.exception("an image could not be encoded")
            self._unfinished.pop(work.key, None)
            nothing = self._batch.upload(np.full((1, self._width), np.nan))
            self.embeddings[work.key] = nothing.expand(work.tokens, -1)
            return f"{type(error).__name__}: {str(error)[:_FAULT_CHARS]}"
        return None

    def _advance(self, work: ImageWork) -> None:
        tower = self.tower
        if work.inputs:
            self.embeddings.pop(work.key, None)
            total = work.tokens * tower.patches_per_token * len(tower.transformer.blocks)
            self._unfinished[work.key] = _Progress(tower.encode(_arrays(work.inputs), self._batch), total)
        progress = self._unfinished[work.key]
        try:
            while work.progress == 1 or progress.done < work.progress * progress.total:
                progress.done += next(progress.encoding)
        except StopIteration as finished:
            embeddings: Tensor = finished.value
            if embeddings.shape != (work.tokens, self._width):
                raise ValueError(f"it gives {len(embeddings)} embeddings for {work.tokens} placeholders") from None
            self.embeddings[work.key] = embeddings.to(self._batch.dtype)
            del self._unfinished[work.key]


def _arrays(inputs: dict[str, Array]) -> ImageInputs:
    return {name: one.to_numpy() for name, one in inputs.items()}
