"""Writes a pooled result's rows as JSON, a batch at a time.

Each function imports numpy itself, so that a gateway which only generates never loads it.
"""

import base64
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from octavo.protocol.messages.pooling import Pooled
from octavo.services.serving.json_encoding import LongArray

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BATCH_VALUES = 8192
# The powers of ten that a float64 holds exactly.
_POWERS = [float(10**exponent) for exponent in range(23)]


def long_array(pooled: Pooled, items: Iterable[Any]) -> LongArray:
    """A JSON array with an item for each row."""
    return LongArray.of(items, _batch_rows(pooled))


def batches(pooled: Pooled) -> Iterator["NDArray[Any]"]:
    """The rows as float32 matrices, each small enough to work on without stalling the loop."""
    import numpy as np

    rows, step = np.frombuffer(pooled.values, "<f4").reshape(-1, pooled.width), _batch_rows(pooled)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def float_rows(pooled: Pooled) -> Iterator[list[float]]:
    for batch in batches(pooled):
        yield from short_floats(batch)


def base64_rows(pooled: Pooled) -> Iterator[str]:
    return (base64.b64encode(pooled.row(index)).decode() for index in range(len(pooled.token_counts)))


def scores(pooled: Pooled) -> list[float]:
    """The one value of each row."""
    return [score for [score] in float_rows(pooled)]


def short_floats(values: "NDArray[Any]") -> list[Any]:
    """Rounds to float32, and gives each value with the fewest digits that read back as it.

    Python would print twice as many. numpy's own printing is exact too, but takes several times as long as this.
    """
    import numpy as np

    single = values.astype(np.float32)
    exact, shortest = single.astype(np.float64), single.astype(np.float64)
    with np.errstate(all="ignore"):  # zero has no logarithm
        exponents = np.floor(np.log10(np.abs(exact))).clip(-99, 99).astype(np.int64)
    # Nine digits always suffice. If fewer than six do, rounding to six gives those and then zeros.
    for digits in (9, 8, 7, 6):
        scale = np.take(_POWERS, digits - 1 - exponents, mode="clip")
        rounded = np.rint(exact * scale) / scale
        np.copyto(shortest, rounded, where=rounded.astype(np.float32) == single)
    listed: list[Any] = shortest.tolist()
    return listed


def _batch_rows(pooled: Pooled) -> int:
    return max(1, _BATCH_VALUES // pooled.width)
