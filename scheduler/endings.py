"""What ends a sequence."""

import functools
from array import array

from octavo.protocol.requests import FinishReason
from octavo.protocol.sequences import Submit
from octavo.protocol.steps import NO_TOKEN


@functools.lru_cache(64)
def _shared(tokens: frozenset[int]) -> frozenset[int]:
    """Most requests have equal sets, and one copy stays in the processor's cache."""
    return tokens


class Endings:
    def __init__(self, request: Submit) -> None:
        self._token_ids = frozenset(request.sampling.end_token_ids)
        self._most_tokens = request.max_new_tokens
        self._last_is_forced = request.sampling.last_token_id is not None
        self._by_last_token: dict[int, list[array[int]]] = {}
        for sequence in request.sampling.stop_sequences:
            self._by_last_token.setdefault(sequence[-1], []).append(array("i", sequence))

    def last_tokens(self) -> frozenset[int]:
        """Below the length limit, no others can end a sequence."""
        return _shared(self._token_ids.union(self._by_last_token, [NO_TOKEN]))

    def reason(self, tokens: "array[int]", generated: int) -> FinishReason | None:
        """Whether the newest of `tokens` ends them. The last `generated` of them are output."""
        last, full = tokens[-1], generated == self._most_tokens
        if full and self._last_is_forced:
            return "length"
        if last in self._token_ids:
            return "stop_token"
        for sequence in self._by_last_token.get(last, ()):
            if len(sequence) <= generated and tokens[-len(sequence) :] == sequence:
                return "stop_sequence"
        return "length" if full else None
