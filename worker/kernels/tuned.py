"""Looks up the tiles that `octavo tune` chose."""

import bisect
from collections.abc import Iterable

from octavo.protocol.config.tuning import STEP_SIZES, Choice, Shape, TileSizes


def step_size(tokens: int) -> int:
    """The one of `STEP_SIZES` whose tiles serve a step of that many tokens."""
    return STEP_SIZES[bisect.bisect_left(STEP_SIZES, min(tokens, STEP_SIZES[-1]))]


class TunedTiles:
    def __init__(self, choices: Iterable[Choice] = ()) -> None:
        self._tiles = {(choice.shape, choice.tokens): choice.tile for choice in choices}

    def __repr__(self) -> str:
        return f"TunedTiles({sorted(map(repr, self._tiles.items()))})"

    def find(self, shape: Shape, tokens: int) -> TileSizes | None:
        """The tuned tile for that layer and size of step, or None if the kernel's default applies."""
        return self._tiles.get((shape, step_size(tokens)))


UNTUNED = TunedTiles()
