"""A list of attention's work, made on the device from the rows' true lengths, once a step.

Keys are shared out evenly: a long row is split many ways and a short one not at all, whatever else is in the batch.
The list's size depends only on the numbers of rows and tokens, so a graph that reads it suits any arrangement of them.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels.interface import Keys, Rows

# An entry is a row, a tile of its (query, head) pairs, a split of its keys, and the fewest keys in a split.
ENTRY_INTS = tl.constexpr(4)
# A split writes out a partial result for each pair, so a larger tile needs more keys to be worth one.
_FEWEST_KEYS_PER_PAIR = tl.constexpr(8)
# Past the end of any row.
_IDLE_TILE = tl.constexpr(1 << 24)


@triton.jit
def _measure(slots, query_starts, lengths, rows, live, GROUP: tl.constexpr, PAIR_BLOCK: tl.constexpr):
    counts = tl.load(query_starts + rows + 1, live, 0) - tl.load(query_starts + rows, live, 0)
    return tl.cdiv(counts * GROUP, PAIR_BLOCK), tl.load(lengths + tl.load(slots + rows, live, 0), live, 0)


@triton.jit
def _entries(tiles, keys, least_keys, splits):
    return tiles * tl.minimum(tl.maximum(tl.cdiv(keys, least_keys), 1), splits)


@triton.jit(do_not_specialize=["first_row", "end_row", "size", "shares", "splits"])
def _list_work(
    listed, slots, query_starts, lengths, first_row, end_row, size, shares, splits,
    GROUP: tl.constexpr, PAIR_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program writes one row's entries, and the last program also fills the rest of the list."""
    row, offsets = first_row + tl.program_id(0), tl.arange(0, BLOCK)
    reads = tl.zeros([BLOCK], tl.int64)
    for block in range(first_row, end_row, BLOCK):
        rows = block + offsets
        tiles, keys = _measure(slots, query_starts, lengths, rows, rows < end_row, GROUP, PAIR_BLOCK)
        reads += tiles.to(tl.int64) * keys
    share = tl.minimum(tl.cdiv(tl.sum(reads, 0), shares), 1 << 30).to(tl.int32)
    least_keys = tl.maximum(share, _FEWEST_KEYS_PER_PAIR * PAIR_BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for block in range(first_row, row, BLOCK):
        rows = block + offsets
        tiles, keys = _measure(slots, query_starts, lengths, rows, rows < row, GROUP, PAIR_BLOCK)
        earlier += _entries(tiles, keys, least_keys, splits)
    own_tiles, own_keys = _measure(slots, query_starts, lengths, row, row < end_row, GROUP, PAIR_BLOCK)
    first, own = tl.sum(earlier, 0), _entries(own_tiles, own_keys, least_keys, splits)
    count, divisor = tl.where(row == end_row - 1, size - first, own), tl.maximum(own_tiles, 1)
    for block in range(0, count, BLOCK):
        places = block + offsets
        entries, live = listed + (first + places) * ENTRY_INTS, places < count
        tl.store(entries, row, live)
        tl.store(entries + 1, tl.where(places < own, places % divisor, _IDLE_TILE), live)
        tl.store(entries + 2, tl.where(places < own, places // divisor, 0), live)
        tl.store(entries + 3, least_keys, live)


def list_work(
    rows: Rows, keys: Keys, span: range, most_tiles: int, shares: int, splits: int, group: int, pair_block: int
) -> Tensor:
    """For the rows in `span`, whose reading is cut into about `shares`, with at most `splits` for a tile."""
    listed = rows.slots.new_empty(most_tiles + (shares if splits > 1 else 0), ENTRY_INTS.value)
    _list_work[(len(span),)](
        listed, rows.slots, rows.query_starts, keys.lengths, span.start, span.stop, len(listed), shares, splits,
        GROUP=group, PAIR_BLOCK=pair_block, BLOCK=256,
    )  # fmt: skip
    return listed
