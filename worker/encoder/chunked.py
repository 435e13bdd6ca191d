"""Chunked prefill for an encoder: spreads an input that is too long for one step over several steps.

An encoder's attention is bidirectional, so a chunk of tokens cannot go through all layers as a decoder's prompt does.
The input goes through one stage at a time instead, in chunks. Each layer is two stages: the first stores the keys and
values of all tokens, and the second attends over them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.protocol.messages.steps import EncoderInput, Step
from octavo.worker.encoder.audio import embed_windows
from octavo.worker.graphs.base import Graphs
from octavo.worker.input_batch import ints
from octavo.worker.layers import Batch, EncoderAttention
from octavo.worker.models.base import EncoderDecoder, SpeechModel

# Smaller chunks would spend their time on reading the weights.
_FEWEST_CHUNK_TOKENS = 512
# Costs are for one token, in units of a layer's QKV projection. This is that of its output projection and MLP.
_MATMULS_COST = 3
# Attending to this many keys costs one unit.
_KEYS_PER_COST = 512


class _Stage(NamedTuple):
    """One pass over a chunk, with the names of the activations that it reads and of the one that it writes."""

    run: Callable[..., Any]
    reads: tuple[str, ...]
    writes: str | None
    matmuls_cost: int = 1

    def cost(self, length: int) -> int:
        """The stage's cost for each token of an input of this length."""
        return self.matmuls_cost + (length // _KEYS_PER_COST if "queries" in self.reads else 0)


@dataclass
class _Progress:
    encoder_input: EncoderInput
    # The stages that each token has been through, summed over the tokens.
    done: int = 0
    # The work that the scheduler has budgeted for this input, and that is not yet done.
    credit: int = 0
    # By name, [the input's tokens, columns].
    activations: dict[str, Tensor] = field(default_factory=dict)


class _ChunkBias:
    """T5's relative position bias, for queries from the middle of an input.

    Attention kernels take a row's queries to be the last of its keys. This table is shifted to make up for that.
    """

    def __init__(self, bias: Tensor, max_length: int) -> None:
        self._bias, self._middle = bias, max_length
        self.table = bias.new_zeros(len(bias), 2 * max_length + 1)

    def shift(self, first: int, end: int, length: int) -> None:
        reach = self._bias.shape[1] // 2
        distances = torch.arange(1 - end, length - first, device=self.table.device).clamp_(-reach, reach)
        self.table[:, self._middle + 1 - length : self._middle + end - first] = self._bias[:, distances + reach]


class ChunkedEncoder:
    """Holds the activations of the long inputs between steps, each under the slot of its request's first sequence.

    `chunk_batch` makes the batch for a range of tokens of a slot's input.
    """

    def __init__(
        self,
        model: EncoderDecoder,
        max_length: int,
        graphs: Graphs,
        chunk_batch: Callable[[int, EncoderInput, range], Batch],
    ) -> None:
        self._chunk_batch, self._run_stage = chunk_batch, graphs.compile(self._stage)
        self._inputs: dict[int, _Progress] = {}
        bias = model.find(EncoderAttention)[0].params.bias  # all layers have the same
        self._bias = None if bias is None else _ChunkBias(bias, max_length)
        self._speech_model = model if isinstance(model, SpeechModel) else None
        self._stages = [] if self._speech_model else [_Stage(model.embed_encoder_input, (), "hidden")]
        for layer in model.encoder_layers:
            self._stages += [
                _Stage(layer.store_kv, ("hidden",), "queries"),
                _Stage(layer, ("hidden", "queries"), "hidden", _MATMULS_COST),
            ]
        # The decoder has about as many layers as the encoder, and projects KV for each.
        cost = len(model.encoder_layers)
        self._stages.append(_Stage(model.store_cross_attention, ("hidden",), None, cost))

    def apply(self, step: Step) -> None:
        """Does the step's share of encoding. Call it after the executor has taken the step's admissions."""
        for slot in ints(step.freed_slots).tolist():
            self._inputs.pop(slot, None)
        for new in step.admissions:
            if new.encoder_input and new.encoder_input.chunked:
                self._inputs[new.seqs[0].slot] = _Progress(new.encoder_input)
        for slot, tokens in step.encoder_chunks.items():
            self._advance(slot, tokens)

    def forget_sequences(self) -> None:
        self._inputs.clear()

    def _advance(self, slot: int, tokens: int) -> None:
        """Does as much of the input's work as `tokens` tokens take in the whole encoder."""
        progress = self._inputs[slot]
        length = progress.encoder_input.length
        costs = [stage.cost(length) for stage in self._stages]
        progress.credit += tokens * sum(costs)
        while progress.done < length * len(costs):
            stage, first = divmod(progress.done, length)
            count = min(length - first, progress.credit // costs[stage], max(tokens, _FEWEST_CHUNK_TOKENS))
            if not count:
                return
            self._run_chunk(slot, progress, stage, range(first, first + count))
            progress.done += count
            progress.credit -= count * costs[stage]
        self._finish(self._inputs.pop(slot).activations["hidden"])

    def _finish(self, encoded: Tensor) -> None:
        """Takes the last encoder layer's output, which only a pipeline needs."""

    def _run_chunk(self, slot: int, progress: _Progress, number: int, chunk: range) -> None:
        stage, activations, length = self._stages[number], progress.activations, progress.encoder_input.length
        if self._bias and "queries" in stage.reads:
            self._bias.shift(chunk.start, chunk.stop, length)
        batch = self._chunk_batch(slot, progress.encoder_input, chunk)
        if self._speech_model and not activations:
            activations["hidden"] = embed_windows(self._speech_model, [progress.encoder_input], batch)
        inputs = (activations[name][chunk.start : chunk.stop] for name in stage.reads)
        batch = replace(batch, chunk_bias=self._bias.table if self._bias else None)
        result = self._run_stage(batch, number, *inputs)
        if stage.writes:
            if stage.writes not in activations:
                activations[stage.writes] = result.new_empty(length, result.shape[1])
            activations[stage.writes][chunk.start : chunk.stop] = result

    def _stage(self, batch: Batch, number: int, *inputs: Tensor) -> Any:
        """Runs one stage. All stages are compiled as one pass, so that on a CPU they share one arena."""
        return self._stages[number].run(*inputs, batch)
