"""Running sequences on the device, and one step's share of them."""

from dataclasses import dataclass

from torch import Tensor

from octavo.worker.kernels.interface.tensors import Int32s, Ints


@dataclass(frozen=True)
class CacheIndirection:
    """For each position of a beam, the slot whose pages hold its KV. Beams reorder this table, and copy no KV."""

    starts: Int32s  # [slots], the position below which a slot uses its own pages
    slots: Int32s  # [slots, max_length]


@dataclass(frozen=True)
class SlotTables:
    """Sequence state on the device, with a row for each slot. The last slot is scratch space for padding rows."""

    tokens: Int32s  # [slots, max_length]
    lengths: Int32s  # [slots], positions that have KV
    prefill_ends: Int32s  # [slots], the length from which a slot's logits are sampled
    pages: Int32s  # [page tables, slots, most pages]
    page_tokens: int
    indirection: CacheIndirection
    # [slots], what is added to a token's place in its sequence to give its row of the RoPE table.
    position_offsets: Int32s | None = None


@dataclass(frozen=True)
class Rows:
    """One step's sequences, a row each. Their queries lie end to end in the flat batch, decoding rows first."""

    slots: Int32s  # [rows]
    query_starts: Int32s  # [rows + 1]
    decode_rows: int
    # On the host, for planning launches: each row's queries, and a bound on its keys that is exact in prefill.
    counts: Ints
    length_bounds: Ints
    # [tokens], how many tokens of its own image follow each. They must be in its row, which must not be a decoding one.
    lookaheads: Int32s | None = None


@dataclass(frozen=True)
class PageTables:
    """Where attention finds each slot's keys. Cross-attention passes the encoder's lengths and pages."""

    lengths: Int32s
    pages: Int32s
    page_tokens: int
    indirection: CacheIndirection | None = None


@dataclass(frozen=True)
class Inputs:
    """For each token of the flat batch: its id, its position, and the row of the KV cache that takes its KV."""

    token_ids: Tensor
    positions: Tensor
    slot_mapping: Tensor  # [page tables, tokens] in int64
