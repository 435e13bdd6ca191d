"""The persistent batch: the state of every running sequence, kept on the device in a row (a slot) of each table."""

from collections.abc import Sequence

import numpy as np
import torch

from octavo.protocol.messages.steps import NO_POSITION, Admission, StateRole, StateUpdate, Step
from octavo.worker.device import upload
from octavo.worker.kernels.interface import CacheIndirection, Ints, SlotTables, StateTables

_VACANT = -1
_NEVER = 2**31 - 1


def ints(packed: bytes) -> Ints:
    return np.frombuffer(packed, np.int32)


class InputBatch:
    """Applies each step's changes to the slot tables. The host keeps only epochs and upper bounds on lengths."""

    def __init__(
        self,
        count: int,
        max_length: int,
        page_tokens: int,
        device: torch.device,
        packing: Sequence[int] = (1,),
        state_pages: int = 0,
    ) -> None:
        def table(*shape: int) -> torch.Tensor:
            return torch.zeros((count + 1, *shape), dtype=torch.int32, device=device)

        self.size = self.scratch_slot = count
        indirection = CacheIndirection(table().fill_(_NEVER), table(max_length))
        # Each page table starts at a multiple of 16 bytes, so that Triton compiles one kernel for them all.
        pages = table(-(-max_length // (4 * page_tokens)) * 4).repeat(len(packing), 1, 1)
        # Padding rows never yield a token.
        self.tables = SlotTables(table(max_length), table(), table().fill_(_NEVER), pages, page_tokens, indirection)
        # A slot that was never given a recurrent state uses the scratch page.
        self.states = StateTables(table(len(StateRole), state_pages).flatten(0, 1), table(len(StateRole)) + NO_POSITION)
        self.epochs = np.full(count, _VACANT, np.int32)
        self.length_bounds = np.zeros(count, np.int32)
        self._device = device
        # A group that packs several layers into a page numbers their parts of it, as `kv_cache.py` explains.
        self._packing = np.array(packing, np.int32)

    def apply(self, step: Step) -> None:
        self.epochs[ints(step.freed_slots)] = _VACANT
        if step.new_pages:
            new_pages = ints(step.new_pages).reshape(-1, 4).copy()
            new_pages[:, 3] *= self._packing[new_pages[:, 0]]
            groups, slots, indices, pages = upload(new_pages, self._device).unbind(1)
            self.tables.pages.index_put_((groups, slots, indices), pages)
        if step.state_updates:
            self._update_states(step.state_updates)
        if step.admissions:
            self._admit(step.admissions)
        if (self.epochs[ints(step.slots)] == _VACANT).any():
            raise LookupError("the step uses a slot that holds no sequence")

    def clear(self) -> None:
        """Empties every slot after a failure, so that steps already sent fail without reading half-written state."""
        self.epochs.fill(_VACANT)

    def _update_states(self, updates: list[StateUpdate]) -> None:
        rows = np.zeros((len(updates), 2 + self.states.pages.shape[1]), np.int32)
        for row, update in zip(rows, updates, strict=True):
            row[:2] = update.slot * len(StateRole) + update.role, update.position
            row[2 : 2 + len(update.pages) // 4] = ints(update.pages)
        values = upload(rows, self._device)
        self.states.positions.view(-1).index_put_((values[:, 0],), values[:, 1])
        self.states.pages.index_put_((values[:, 0],), values[:, 2:])

    def _admit(self, admissions: list[Admission]) -> None:
        rows = [
            (seq.slot, seq.cached_tokens, new.length(seq), self._indirection_start(new), seq.epoch)
            for new in admissions
            for seq in new.seqs
        ]
        values = np.array(rows, np.int32)
        self.epochs[values[:, 0]], self.length_bounds[values[:, 0]] = values[:, 4], values[:, 1]
        slots, lengths, prefill_ends, starts, _ = upload(values, self._device).unbind(1)
        self.tables.lengths.index_put_((slots,), lengths)
        self.tables.prefill_ends.index_put_((slots,), prefill_ends)
        self.tables.indirection.starts.index_put_((slots,), starts)
        token_lists = [tokens for new in admissions for tokens in (new.prompt, *(seq.output for seq in new.seqs))]
        token_ids = upload(ints(b"".join(token_lists)), self._device)
        parts = iter(token_ids.split([len(tokens) // 4 for tokens in token_lists]))
        for new, own in zip(admissions, slots.split([len(new.seqs) for new in admissions]), strict=True):
            self.tables.tokens[:, : new.prompt_tokens].index_put_((own,), next(parts))
            for seq in new.seqs:
                if len(output := next(parts)):
                    self.tables.tokens[seq.slot, new.prompt_tokens : new.length(seq)] = output
            if new.beams:  # the first beam computes the end of the prompt, in a page of its own, for all of them
                prompt_end = slice(self._indirection_start(new), new.prompt_tokens)
                self.tables.indirection.slots[:, prompt_end].index_put_((own,), own[0])
            if new.seqs[0].lineage:
                self._restore_indirection(new, own)

    def _restore_indirection(self, new: Admission, slots: torch.Tensor) -> None:
        """Rebuilds the cache indirection of preempted beams that resume on the pages that they had."""
        places = np.stack([np.frombuffer(seq.lineage, np.uint8) for seq in new.seqs])
        first, end = new.prompt_tokens - 1, new.prompt_tokens - 1 + places.shape[1]
        owners = upload(np.array(new.slots, np.int32)[places], self._device)
        self.tables.indirection.slots[:, first:end].index_put_((slots,), owners)

    def _indirection_start(self, new: Admission) -> int:
        """The position at which the pages that all of a request's beams share come to an end."""
        return (new.prompt_tokens - 1) // self.tables.page_tokens * self.tables.page_tokens if new.beams else _NEVER
