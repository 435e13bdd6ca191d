"""Encoder inputs: the batch that an encoder runs, and where cross-attention then finds its keys."""

import numpy as np
import torch

from octavo.protocol.messages.steps import Admission, EncoderInput
from octavo.worker.device import upload
from octavo.worker.input_batch import ints
from octavo.worker.kernels.interface import Inputs, Ints, PageTables, Rows, SlotTables

# The most decoding rows that cross-attention merges into one. Their queries fill one tile of the Triton kernel.
_MOST_MERGED_ROWS = 16


class EncoderInputs:
    """The length and the cross-attention page table of each slot's encoder input."""

    def __init__(self, tables: SlotTables, audio_positions: int = 0) -> None:
        self.audio_positions = audio_positions
        # As in `InputBatch`, each row starts at a multiple of 16 bytes.
        width = -(-audio_positions // (4 * tables.page_tokens)) * 4 or tables.pages.shape[2]
        pages = tables.pages.new_zeros(1, len(tables.lengths), width)
        self.keys = PageTables(torch.zeros_like(tables.lengths), pages, tables.page_tokens)
        self._device, self._scratch = tables.lengths.device, len(tables.lengths) - 1
        self._lengths = np.zeros(self._scratch + 1, np.int32)
        # By slot, a number that only the sequences of one admission share.
        self._owners, self._admitted = np.full(self._scratch + 1, -1, np.int64), 0
        # Fixed buffers, which graphs read.
        self._row_slots, self._query_starts = torch.zeros_like(tables.lengths), torch.zeros_like(tables.lengths)

    def admit(self, admissions: list[Admission]) -> list[tuple[int, EncoderInput, range]]:
        """Returns the inputs that are to be encoded at once, as `batch` takes them."""
        uncached = []
        for new in admissions:
            assert new.encoder_input
            self._admitted += 1
            self._lengths[new.slots], self._owners[new.slots] = new.encoder_input.length, self._admitted
            slots, pages = upload(np.array(new.slots, np.int32), self._device), ints(new.encoder_input.pages)
            self.keys.pages[0, :, : len(pages)].index_put_((slots,), upload(pages, self._device))
            if new.encoder_input.tokens and not new.encoder_input.chunked:
                uncached.append((new.seqs[0].slot, new.encoder_input, range(new.encoder_input.length)))
        self.keys.lengths.copy_(upload(self._lengths, self._device))
        return uncached

    def cross_attention_rows(self, slots: Ints, counts: Ints, decode_rows: int) -> Rows:
        """The step's rows for cross-attention. A request's sequences are merged, so that its keys are read once."""
        rows, owners = np.arange(len(slots)), self._owners[slots]
        starts_request = (np.diff(owners, prepend=-1) != 0) | (slots == self._scratch) | (rows == decode_rows)
        firsts = np.flatnonzero((rows - np.maximum.accumulate(rows * starts_request)) % _MOST_MERGED_ROWS == 0)
        merged = np.add.reduceat(counts, firsts).astype(np.int32)
        # A graph also reads the entries after the merged rows, so those must be empty rows.
        table = np.array([[self._scratch], [counts.sum()]], np.int32).repeat(len(slots) + 1, axis=1)
        table[:, : len(firsts)] = slots[firsts], np.cumsum(merged) - merged
        self._row_slots[: len(slots) + 1], self._query_starts[: len(slots) + 1] = upload(table, self._device)
        return self._rows(int((firsts < decode_rows).sum()), merged, self._lengths[slots[firsts]])

    def rows_for_graph(self, rows: int) -> Rows:
        """Rows for capturing a decode graph. They point at the buffers that `cross_attention_rows` fills."""
        ones = np.ones(rows, np.int32)
        return self._rows(rows, ones * _MOST_MERGED_ROWS, ones * self.keys.pages.shape[2] * self.keys.page_tokens)

    def _rows(self, decode_rows: int, counts: Ints, lengths: Ints) -> Rows:
        return Rows(self._row_slots[: len(counts)], self._query_starts[: len(counts) + 1], decode_rows, counts, lengths)

    def batch(self, chunks: list[tuple[int, EncoderInput, range]]) -> tuple[Ints, Rows, Inputs]:
        """Builds the encoder's batch from a range of tokens of each slot's input."""
        slots, counts, lengths = np.array([(slot, len(own), whole.length) for slot, whole, own in chunks], np.int32).T
        size, token_ids, positions, slot_mapping = self.keys.page_tokens, [], [], []
        for _, encoder_input, chunk in chunks:
            positions.append(own := np.arange(chunk.start, chunk.stop, dtype=np.int32))
            token_ids.append(np.zeros_like(own) if self.audio_positions else ints(encoder_input.tokens)[own])
            slot_mapping.append(ints(encoder_input.pages).astype(np.int64)[own // size] * size + own % size)
        starts = np.cumsum([0, *counts], dtype=np.int32)
        rows = Rows(upload(slots, self._device), upload(starts, self._device), 0, counts, lengths)
        parts = (np.concatenate(token_ids), np.concatenate(positions), np.concatenate(slot_mapping)[None])
        return slots, rows, Inputs(*(upload(part, self._device) for part in parts))
