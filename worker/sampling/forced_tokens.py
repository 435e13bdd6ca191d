"""Finds the text that a grammar forces, and guesses its tokens, which speculative decoding then offers as drafts.

It reads them from masks. llguidance's own `compute_ff_bytes` holds the GIL for as long as the forced text goes on, so
a pattern such as `a{9999999}` would stall every request.
"""

import time
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher

from octavo.protocol.messages.steps import NO_TOKEN
from octavo.worker.sampling.mask_builder import Bits

# Forced text allows only its own prefixes, and tokens that run on past its end.
_MOST_ALLOWED = 64
_LOOK_AHEAD_S = 0.005


class ForcedTokens:
    """One sequence's guesses. The model may cut the text up in another way, so they adapt to it."""

    def __init__(self, token_bytes: Callable[[int], bytes], end_id: int) -> None:
        self._token_bytes, self._end_id = token_bytes, end_id
        self._most: float = np.inf
        # The guesses for the step that is running, and for each a hash of the tokens that were allowed there.
        self.offered: list[int] = []
        self._keys: list[int] = []
        # By such a hash, what the model chose when a guess was wrong.
        self._corrections: dict[int, int] = {}

    def find(self, matcher: LLMatcher, mask: Bits, room: int, began_s: float) -> None:
        """Sets `offered`. `mask` is the matcher's next, which this thread began to build at `began_s`."""
        tokens: list[int] = []
        self._keys = []
        while texts := self._allowed_if_forced(mask):
            self._keys.append(key := hash(tuple(texts)))
            token_id = self._corrections[key] if key in self._corrections else _likeliest(texts)
            tokens.append(token_id)
            if len(tokens) >= min(room, self._most) or time.thread_time() > began_s + _LOOK_AHEAD_S:
                break
            if len(tokens) == 1:  # llguidance cannot roll back every grammar, so a copy looks ahead
                matcher, mask = matcher.deep_copy(), np.empty_like(mask)
            matcher.consume_token(token_id)
            matcher.unsafe_compute_mask_ptr(mask.ctypes.data, len(mask))
        self.offered = tokens

    def note_sampled(self, token_ids: list[int]) -> None:
        """Takes all that the sequence gained in the step."""
        right = 0
        for key, guess, token_id in zip(self._keys, self.offered, token_ids, strict=False):
            if guess != token_id:
                self._most = max(2 * right, 1)
                if token_id != NO_TOKEN:
                    self._corrections[key] = token_id
                break
            right += 1
        if right >= self._most:
            self._most *= 2
        self.offered = []

    def _allowed_if_forced(self, mask: Bits) -> dict[int, bytes]:
        """The allowed tokens with their text, if the mask leaves no choice of the next byte, and otherwise nothing."""
        if not 0 < np.count_nonzero(mask) <= _MOST_ALLOWED:
            return {}
        places = np.flatnonzero(mask)
        rows, bits = np.unpackbits(mask[places, None], axis=1, bitorder="little").nonzero()
        allowed: list[int] = (8 * places[rows] + bits).tolist()
        if allowed[-1] >= self._end_id:
            return {}
        texts = {token_id: self._token_bytes(token_id) for token_id in allowed}
        return texts if len({text[:1] for text in texts.values()}) == 1 else {}


def _likeliest(texts: dict[int, bytes]) -> int:
    longest = max(texts, key=lambda token_id: len(texts[token_id]))
    if all(map(texts[longest].startswith, texts.values())):
        return longest
    # The forced text ends, and tokens run on past it in several ways. Vocabularies list the commonest merges first.
    return next(token_id for token_id, text in texts.items() if len(text) > 1)
