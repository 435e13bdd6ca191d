"""What ends a sequence."""

from array import array

from octavo.protocol.requests import FinishReason
from octavo.protocol.sequences import Submit


class Endings:
    def __init__(self, request: Submit) -> None:
        self._token_ids = frozenset(request.sampling.end_token_ids)
        self._most_tokens = request.max_new_tokens
        self._last_is_forced = request.sampling.last_token_id is not None
        self._by_last_token: dict[int, list[array[int]]] = {}
        for sequence in request.sampling.stop_sequences:
            self._by_last_token.setdefault(sequence[-1], []).append(array("i", sequence))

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
