"""The worker's sequences: tables on the device, and the little that the host keeps to plan launches."""

import numpy as np
import torch

from octavo.protocol.steps import Admission, Step
from octavo.worker.device import upload
from octavo.worker.kernels.interface import Ints, SlotTables

_VACANT = -1


def ints(packed: bytes) -> Ints:
    return np.frombuffer(packed, np.int32)


class Slots:
    def __init__(self, count: int, max_length: int, page_tokens: int, device: torch.device) -> None:
        def table(*shape: int) -> torch.Tensor:
            return torch.zeros((count + 1, *shape), dtype=torch.int32, device=device)

        self.scratch = count
        self.tables = SlotTables(table(max_length), table(), table(), table(-(-max_length // page_tokens)), page_tokens)
        self.tables.prefill_ends[self.scratch :].fill_(2**31 - 1)  # padding rows never yield a token
        self.epochs = np.full(count, _VACANT, np.int32)
        self.length_bounds = np.zeros(count, np.int32)
        self._device = device

    def apply(self, step: Step) -> None:
        self.epochs[ints(step.releases)] = _VACANT
        if step.admissions:
            self._admit(step.admissions)
        if step.new_pages:
            slots, indices, pages = upload(ints(step.new_pages).reshape(-1, 3), self._device).unbind(1)
            self.tables.pages.index_put_((slots, indices), pages)
        if (self.epochs[ints(step.slots)] == _VACANT).any():
            raise LookupError("the step uses a slot that holds no sequence")

    def vacate(self) -> None:
        """After a failure, so that the steps already sent fail cleanly and do not index with half-written state."""
        self.epochs.fill(_VACANT)

    def _admit(self, admissions: list[Admission]) -> None:
        facts = np.array([(new.slot, new.cached_tokens, new.length) for new in admissions], np.int32)
        self.epochs[facts[:, 0]] = [new.epoch for new in admissions]
        self.length_bounds[facts[:, 0]] = facts[:, 1]
        slots, lengths, prefill_ends = upload(facts, self._device).unbind(1)
        self.tables.lengths.index_put_((slots,), lengths)
        self.tables.prefill_ends.index_put_((slots,), prefill_ends)
        tokens = upload(ints(b"".join(new.tokens for new in admissions)), self._device)
        for new, own in zip(admissions, tokens.split([len(new.tokens) // 4 for new in admissions]), strict=True):
            row = self.tables.tokens[new.slot]
            if new.prompt_slot is not None:
                row[: new.prompt_tokens] = self.tables.tokens[new.prompt_slot, : new.prompt_tokens]
            row[new.length - len(own) : new.length] = own
