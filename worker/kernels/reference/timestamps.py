"""Whisper's rules for timestamps, which are the tokens from a slot's FIRST_TIMESTAMP on.

The output starts with an early timestamp. Text follows a timestamp that opens a segment. One that closes a segment is
followed by another or by the end. Time never goes back, and only the opening of a segment may repeat the last time.
Whenever the timestamps together are likelier than any other token, one of them is taken.
"""

import torch
from torch import Tensor

from octavo.worker.kernels import columns
from octavo.worker.kernels.interface import SlotTables


def apply_timestamp_rules(scores: Tensor, slots: Tensor, tables: SlotTables, ints: Tensor) -> None:
    """Bans tokens in place. `ints` has each row's integer parameters."""
    for own, slot, params, length in zip(scores, slots, ints.tolist(), tables.lengths[slots].tolist(), strict=True):
        if params[columns.FIRST_TIMESTAMP]:
            _apply(own, tables.tokens[slot, params[columns.FIRST_AT] : length].tolist(), params)


def _apply(scores: Tensor, output: list[int], params: list[int]) -> None:
    first = params[columns.FIRST_TIMESTAMP]
    if not output:
        scores[:first] = scores[first + params[columns.INITIAL_TIMESTAMPS] :] = -torch.inf
        return
    ends_segment = len(output) > 1 and output[-2] < first <= output[-1]
    if ends_segment:
        scores[: params[columns.TEXT_END]] = -torch.inf
    elif output[-1] >= first:
        scores[first:] = -torch.inf
    scores[first : max(output) + (not ends_segment)] = -torch.inf
    if scores[first:].logsumexp(0) > scores[:first].max():
        scores[:first] = -torch.inf
