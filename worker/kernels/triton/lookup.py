"""For kernels that work a token at a time: finds a token's sequence, and the rows of the cache that hold its keys."""

from typing import Any, cast

import triton
import triton.language as tl

from octavo.worker.kernels.interface import Attend, PageTables, Rows

# The arguments below that change from step to step.
VARYING = ["rows", "pages_stride", "indirection_stride"]


def sequences_of(plan: Attend) -> tuple[Rows, PageTables]:
    """Each of the Triton back end's plans of attention keeps what it was made from."""
    return cast(Any, plan).rows, cast(Any, plan).keys


def row_arguments(plan: Attend) -> dict[str, object]:
    """What `locate` takes."""
    rows, keys = sequences_of(plan)
    return {"slots": rows.slots, "query_starts": rows.query_starts, "lengths": keys.lengths, "rows": len(rows.counts)}


def page_arguments(plan: Attend, page_table: int) -> dict[str, object]:
    """What `cache_rows` takes."""
    keys = sequences_of(plan)[1]
    pages, beams = keys.pages[page_table], keys.indirection
    return {
        "pages": pages,
        "pages_stride": pages.stride(0),
        "forks": beams.starts if beams else None,
        "indirection": beams.slots if beams else None,
        "indirection_stride": beams.slots.stride(0) if beams else 0,
        "PAGE": keys.page_tokens,
    }


@triton.jit
def locate(token, slots, query_starts, lengths, rows):
    """A token's slot, and how many keys it may see. A padding token sees none."""
    passed = tl.zeros([256], tl.int32)
    for block in range(0, rows, 256):
        numbers = block + tl.arange(0, 256)
        passed += (tl.load(query_starts + numbers + 1, numbers < rows, 1 << 30) <= token).to(tl.int32)
    row = tl.sum(passed, 0)
    slot = tl.load(slots + row, row < rows, 0)
    seen = tl.load(lengths + slot) - tl.load(query_starts + row + 1, row < rows, 0) + token + 1
    return slot.to(tl.int64), tl.where(row < rows, seen, 0)


@triton.jit
def cache_rows(slot, positions, pages, pages_stride, forks, indirection, indirection_stride, PAGE: tl.constexpr):
    owners = slot
    if indirection is not None:
        forked = positions >= tl.load(forks + slot)
        owners = tl.where(forked, tl.load(indirection + slot * indirection_stride + positions, forked, 0), slot)
    return tl.load(pages + owners * pages_stride + positions // PAGE).to(tl.int64) * PAGE + positions % PAGE
