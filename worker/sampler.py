"""Each slot's sampling settings on the device, rebuilt from an admission alone."""

import hashlib
import struct

import numpy as np
import torch

from octavo.protocol import limits
from octavo.protocol.steps import Admission
from octavo.worker.device import upload
from octavo.worker.kernels.interface import FLOAT_COLUMNS, INT_COLUMNS, SamplingTables, SlotTables


def noise_key(seed: int, choice: int) -> tuple[int, int]:
    """Two 32-bit words, hashed so that neighbouring seeds and choices give unrelated noise."""
    low, high = struct.unpack("<ii", hashlib.blake2b(struct.pack("<QI", seed, choice), digest_size=8).digest())
    return low, high


class Sampler:
    def __init__(self, slots: SlotTables, vocab_size: int) -> None:
        self._slots, self._device = slots, slots.lengths.device

        def table(width: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros((len(slots.lengths), width), dtype=dtype, device=self._device)

        self.tables = SamplingTables(
            floats=table(FLOAT_COLUMNS, torch.float32),
            ints=table(INT_COLUMNS),
            bias_ids=table(limits.BIASED_TOKENS),
            bias_values=table(limits.BIASED_TOKENS, torch.float32),
            ban_ids=table(limits.END_TOKEN_IDS),
            seen=slots.lengths.new_empty((len(slots.lengths), vocab_size)),
        )

    def admit(self, admissions: list[Admission]) -> None:
        """Call it once the admissions' tokens are in the slot tables."""
        floats, ints = [], []
        for new in admissions:
            wish = new.sampling
            penalties = (wish.repetition_penalty, wish.presence_penalty, wish.frequency_penalty)
            penalised = penalties != (1, 0, 0)
            bans = wish.end_token_ids if wish.min_new_tokens else []
            banned_below = new.prompt_tokens + wish.min_new_tokens
            key = noise_key(wish.seed, new.choice)
            floats.append((wish.temperature, wish.top_p, wish.min_p, *penalties))
            ints.append((wish.top_k, *key, penalised, len(wish.logit_bias), len(bans), banned_below))
            self._fill(self.tables.bias_ids[new.slot], list(wish.logit_bias), np.int32)
            self._fill(self.tables.bias_values[new.slot], list(wish.logit_bias.values()), np.float32)
            self._fill(self.tables.ban_ids[new.slot], bans, np.int32)
            if penalised:
                self._count_tokens(new)
        slots = upload(np.array([new.slot for new in admissions], np.int64), self._device)
        self.tables.floats.index_copy_(0, slots, upload(np.array(floats, np.float32), self._device))
        self.tables.ints.index_copy_(0, slots, upload(np.array(ints, np.int32), self._device))

    def _fill(self, row: torch.Tensor, values: list[int] | list[float], dtype: type[np.generic]) -> None:
        if values:
            row[: len(values)] = upload(np.array(values, dtype), self._device)

    def _count_tokens(self, new: Admission) -> None:
        tokens = self._slots.tokens[new.slot, : new.length]
        prompt, output = tokens[: new.prompt_tokens], tokens[new.prompt_tokens :]
        seen = self.tables.seen[new.slot].zero_().index_fill_(0, prompt.long(), 1)
        seen.index_add_(0, output, torch.full_like(output, 2))
