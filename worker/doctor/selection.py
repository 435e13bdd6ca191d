"""Test cases for the kernels that update the slot tables and sample tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.steps import Admission, NewSequence, Step
from octavo.protocol.messages.token_lists import TokenSequences
from octavo.protocol.transport import codec
from octavo.worker.doctor.layers import Case
from octavo.worker.input_batch import InputBatch
from octavo.worker.kernels.accuracy import RandomInputs
from octavo.worker.kernels.interface import PAGE_TOKENS, CacheIndirection, Kernels, Rows, SlotTables
from octavo.worker.sampling.beams import Beams
from octavo.worker.sampling.sampler import Sampler

_PROMPT, _VOCAB_SIZE, _MAX_LENGTH = [1, 2, 2, 3], 5003, 32
_SAMPLING_PARAMS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.7},
    {"temperature": 3.0, "top_k": 7},
    {"temperature": 2.0, "top_p": 0.3},
    {"temperature": 5.0, "min_p": 0.6},
    {"temperature": 1.5, "typical_p": 0.2},
    {"repetition_penalty": 3.0, "presence_penalty": 2.0, "frequency_penalty": 1.0},
    {"logit_bias": {9: 100.0, 8: 90.0, 7: 80.0}, "min_new_tokens": 6, "end_token_ids": [9]}
    | {"banned_sequences": TokenSequences.of([[8]])},
    {"no_repeat_ngram_size": 1},
    {"last_token_id": 11},
    {"temperature": 30.0, "top_p": 0.5, "temperature_last": True},
    {"biased_sequences": TokenSequences.of([[9], [4, 9], [8]]), "sequence_biases": [50.0, 50.0, 90.0]},
    {"logit_bias": {2: 100.0}, "encoder_no_repeat_ngram_size": 1},
]


def _advance(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    tokens, pages, zeros = rand.below(99, 4, 800), rand.shuffled(400).view(2, 4, 50), rand.ints([0] * 4)
    indirection, offsets = CacheIndirection(zeros, torch.zeros_like(tokens)), rand.ints([-9, 0, 30, 0])
    tables = SlotTables(tokens, rand.ints([17, 0, 40, 0]), zeros, pages, PAGE_TOKENS, indirection, offsets)
    counts = np.array([1, 700, 2], np.int32)
    rows = Rows(rand.ints([2, 1, 0]), rand.ints([0, *counts.cumsum()]), 1, counts, counts)
    inputs = kernels.advance(tables, rows)
    kernels.record(tables, rows.slots, rand.ints([[123, 1], [124, 0], [125, 1]]))
    return [inputs.token_ids, inputs.positions, inputs.slot_mapping, tables.lengths, tokens, indirection.slots]


def _admit(
    rand: RandomInputs, groups: list[tuple[int, SamplingParams]]
) -> tuple[SlotTables, Sampler, Beams, Tensor, Tensor]:
    """Admits requests, each with a number of sequences (beams, if several) that have two tokens of output."""
    rows, length = sum(width for width, _ in groups), len(_PROMPT) + 2
    seqs = (NewSequence(row, 0, 0, codec.pack([row, 4]), length, -row / 8) for row in range(rows))
    admissions = [
        Admission(codec.pack(_PROMPT), [next(seqs) for _ in range(width)], params, length + 1, beams=width > 1)
        for width, params in groups
    ]
    input_batch = InputBatch(rows, _MAX_LENGTH, PAGE_TOKENS, rand.device)
    sampler, beams = Sampler(input_batch.tables, _VOCAB_SIZE), Beams(input_batch.tables)
    input_batch.apply(Step(0, b"", admissions, b"", b"", b"", 0))
    sampler.admit(admissions)
    beams.admit(admissions)
    scores = rand.float32(rows, _VOCAB_SIZE) * 2
    scores[:, :6] += 9  # so that penalties and bans change the winner
    return input_batch.tables, sampler, beams, rand.ints(range(rows)), scores


def _select(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    groups = [(1, SamplingParams(seed=seed, **params)) for seed, params in enumerate(_SAMPLING_PARAMS)]
    tables, sampler, _, slots, scores = _admit(rand, groups)
    kernels.select(scores, slots, tables, sampler.tables, chosen := slots.new_zeros(len(slots), 2))
    return [chosen]


def _beam_search(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    params = SamplingParams(end_token_ids=[0, 5], repetition_penalty=1.5)
    tables, sampler, beams, slots, scores = _admit(rand, [(4, params), (2, params)])
    tables.indirection.slots[slots, len(_PROMPT)] = slots
    kernels.prepare_beams(scores, slots, tables, sampler.tables, beams.tables)
    kernels.select(scores, slots, tables, sampler.tables, slots.new_zeros(len(slots), 2))
    kernels.pick_beams(scores, slots, tables, sampler.tables, beams.tables, picks := slots.new_zeros(len(slots), 2, 3))
    kernels.reorder_beams(slots, tables, beams.tables, picks)
    logprobs = picks[:, :, 2].contiguous().view(torch.float32)
    return [picks[:, :, :2], logprobs, tables.tokens, tables.indirection.slots, beams.tables.logprobs]


CASES: list[tuple[tuple[str, ...], str, Case]] = [
    (("advance", "record"), "slot tables", _advance),
    (("select",), "sampling", _select),
    (("prepare_beams", "pick_beams", "reorder_beams"), "beams", _beam_search),
]
