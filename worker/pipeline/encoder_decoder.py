"""An encoder-decoder in a pipeline. The first stage has the whole encoder, and passes each input's result on.

Every stage then stores the keys and values for its own cross-attention layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo.protocol.messages.steps import EncoderInput, Step
from octavo.worker.distributed import StageRanks
from octavo.worker.encoder.chunked import ChunkedEncoder
from octavo.worker.graphs.base import Graphs
from octavo.worker.input_batch import ints
from octavo.worker.layers import Batch
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.models.base import EncoderDecoder

Inputs = list[tuple[int, EncoderInput, range]]


class FirstStageExecutor(ModelExecutor):
    ranks: StageRanks

    def _make_chunked_encoder(self, model: EncoderDecoder, max_length: int, graphs: Graphs) -> ChunkedEncoder:
        return _PassingEncoder(self.ranks, model, max_length, graphs, self._chunk_batch)

    def _encode_whole(self, inputs: Inputs) -> Tensor:
        self.ranks.send_on(encoded := super()._encode_whole(inputs).clone(memory_format=torch.contiguous_format))
        return encoded


class LaterStageExecutor(ModelExecutor):
    ranks: StageRanks

    def _make_chunked_encoder(self, model: EncoderDecoder, max_length: int, graphs: Graphs) -> ChunkedEncoder:
        def store(batch: Batch, encoded: Tensor) -> None:
            model.store_cross_attention(encoded, batch)

        self._store = graphs.compile(store)
        return _FollowingEncoder(self.ranks, self._take_long_input)

    def _encode_whole(self, inputs: Inputs) -> Tensor:
        encoded = self._receive(sum(len(tokens) for _, _, tokens in inputs))
        self._store(self._encoder_batch(inputs), encoded)
        return encoded

    def _take_long_input(self, slot: int, encoder_input: EncoderInput) -> None:
        assert self.received is not None
        first = 0
        for part in self._receive(encoder_input.length).split(len(self.received)):
            self._store(self._chunk_batch(slot, encoder_input, range(first, first := first + len(part))), part)

    def _receive(self, tokens: int) -> Tensor:
        assert self.received is not None
        self.ranks.relay(encoded := self.received.new_empty(tokens, self.received.shape[1]))
        return encoded


class _PassingEncoder(ChunkedEncoder):
    def __init__(self, ranks: StageRanks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks

    def apply(self, step: Step) -> None:
        super().apply(step)
        _keep_pace(self._ranks, step)

    def _finish(self, encoded: Tensor) -> None:
        self._ranks.send_on(encoded)


class _FollowingEncoder(ChunkedEncoder):
    """Counts each long input's tokens, and so knows the step in which the first stage finishes it."""

    def __init__(self, ranks: StageRanks, take: Callable[[int, EncoderInput], None]) -> None:
        self._ranks, self._take = ranks, take
        self._unfinished: dict[int, tuple[EncoderInput, int]] = {}

    def apply(self, step: Step) -> None:
        for slot in ints(step.freed_slots).tolist():
            self._unfinished.pop(slot, None)
        for new in step.admissions:
            if new.encoder_input and new.encoder_input.chunked:
                self._unfinished[new.seqs[0].slot] = new.encoder_input, 0
        for slot, tokens in step.encoder_chunks.items():
            encoder_input, done = self._unfinished.pop(slot)
            if done + tokens < encoder_input.length:
                self._unfinished[slot] = encoder_input, done + tokens
            else:
                self._take(slot, encoder_input)
        _keep_pace(self._ranks, step)

    def forget_sequences(self) -> None:
        self._unfinished.clear()


def _keep_pace(ranks: StageRanks, step: Step) -> None:
    """Or the last stage would answer a step that only encodes at once, and the first would be sent all the rest."""
    if step.encoder_chunks:
        ranks.relay(torch.zeros(1, device=ranks.device))
