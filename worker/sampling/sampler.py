"""Keeps each slot's sampling parameters on the device. They are rebuilt from an admission alone."""

import hashlib
import struct
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.protocol import limits
from octavo.protocol.messages.steps import Admission
from octavo.protocol.messages.token_lists import NO_SEQUENCES, TokenSequences
from octavo.worker.device import upload
from octavo.worker.input_batch import ints
from octavo.worker.kernels.columns import FLOAT_COLUMNS, INT_COLUMNS
from octavo.worker.kernels.interface import SamplingTables, SlotTables

# A slot lists its banned, stop and biased sequences, and also three lists of single tokens.
_SINGLE_TOKENS = limits.END_TOKEN_IDS + 2 * limits.SUPPRESSED_TOKENS


def noise_key(seed: int, choice: int) -> tuple[int, int]:
    """The key of a sequence's Gumbel noise, hashed so that neighbouring seeds and choices give unrelated noise."""
    low, high = struct.unpack("<ii", hashlib.blake2b(struct.pack("<QI", seed, choice), digest_size=8).digest())
    return low, high


class Sampler:
    """Owns the tables that the sampling kernels read. The model runner launches those kernels."""

    def __init__(self, tables: SlotTables, vocab_size: int, has_encoder: bool = False) -> None:
        self._slot_tables, self._device = tables, tables.lengths.device

        def table(width: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros((len(tables.lengths), width), dtype=dtype, device=self._device)

        def uninitialised(width: int) -> torch.Tensor:
            return tables.lengths.new_empty((len(tables.lengths), width))

        self.tables = SamplingTables(
            floats=table(FLOAT_COLUMNS, torch.float32),
            ints=table(INT_COLUMNS),
            bias_ids=table(limits.BIASED_TOKENS),
            bias_values=table(limits.BIASED_TOKENS, torch.float32),
            token_seqs=uninitialised(3 * limits.TOKENS_IN_PHRASES + _SINGLE_TOKENS),
            token_seq_starts=uninitialised(3 * limits.PHRASES + _SINGLE_TOKENS + 1),
            token_seq_biases=table(limits.PHRASES, torch.float32),
            encoder_tokens=uninitialised(tables.tokens.shape[1]) if has_encoder else tables.tokens,
            seen=uninitialised(vocab_size),
        )

    def admit(self, admissions: list[Admission]) -> None:
        """Writes new sequences' parameters to the tables. Call it once their tokens are in the slot tables."""
        floats, integers = [], []
        for new in admissions:
            params = new.sampling
            penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
            penalised = penalties != (1, 0, 0)
            columns = self._fill_logits_processors(new)
            filters = (params.typical_p, 1.0 if params.temperature_last else params.temperature)
            for seq in new.seqs:
                floats.append((params.temperature, params.top_p, params.min_p, *penalties, *filters))
                integers.append((params.top_k, *noise_key(params.seed, seq.choice), penalised, *columns))
                if penalised and not new.beams:  # beams are recounted at each step
                    self._count_tokens(seq.slot, new.prompt_tokens, new.length(seq))
        slots = upload(np.array([slot for new in admissions for slot in new.slots], np.int64), self._device)
        self.tables.floats.index_copy_(0, slots, upload(np.array(floats, np.float32), self._device))
        self.tables.ints.index_copy_(0, slots, upload(np.array(integers, np.int32), self._device))

    def _fill_logits_processors(self, new: Admission) -> tuple[int, ...]:
        """Fills the tables of biases and token sequences, and returns the integer columns from `BIASES` on."""
        params, tables = new.sampling, self.tables
        stops = NO_SEQUENCES
        if params.min_new_tokens or new.beams:  # otherwise only the scheduler needs to know when to stop
            stops = TokenSequences.singles(params.end_token_ids) + params.stop_sequences
        if seqs := params.banned_sequences + stops + params.begin_suppress_tokens + params.biased_sequences:
            self._fill(tables.token_seqs, new, ints(seqs.tokens))
            self._fill(tables.token_seq_starts, new, np.cumsum(np.insert(ints(seqs.lengths), 0, 0), dtype=np.int32))
        if params.logit_bias:
            self._fill(tables.bias_ids, new, np.array(list(params.logit_bias), np.int32))
            self._fill(tables.bias_values, new, np.array(list(params.logit_bias.values()), np.float32))
        if params.sequence_biases:
            self._fill(tables.token_seq_biases, new, np.array(params.sequence_biases, np.float32))
        if params.encoder_tokens:
            self._fill(tables.encoder_tokens, new, ints(params.encoder_tokens))
        bans = len(params.banned_sequences)
        counts = (len(params.logit_bias), params.no_repeat_ngram_size, bans, bans + len(stops))
        lengths = (new.prompt_tokens, new.prompt_tokens + params.min_new_tokens, new.max_length - 1)
        forced = (0 if token_id is None else token_id + 1 for token_id in (params.first_token_id, params.last_token_id))
        begin = (len(params.begin_suppress_tokens), new.prompt_tokens + (params.first_token_id is not None))
        ngrams = (params.encoder_no_repeat_ngram_size, len(params.encoder_tokens) // 4 or new.prompt_tokens)
        return (*counts, *lengths, *forced, *begin, len(params.biased_sequences), *ngrams, *params.timestamps)

    def _fill(self, table: torch.Tensor, new: Admission, values: NDArray[Any]) -> None:
        slots = upload(np.array(new.slots, np.int32), self._device)
        table[:, : len(values)].index_put_((slots,), upload(values, self._device))

    def _count_tokens(self, slot: int, prompt_tokens: int, length: int) -> None:
        tokens = self._slot_tables.tokens[slot]
        prompt, output = tokens[:prompt_tokens], tokens[prompt_tokens:length]
        seen = self.tables.seen[slot].zero_().index_fill_(0, prompt.long(), 1)
        seen.index_add_(0, output, torch.full_like(output, 2))
