"""Reassembles deltas whose echoed prompt or logprobs the tokenizer sent separately."""

from collections import defaultdict

from octavo.protocol.messages.logprobs import Logprobs
from octavo.protocol.messages.requests import Delta, Echoed
from octavo.protocol.messages.resuming import Progress


def echo_deltas(echoed: Echoed) -> list[Delta]:
    """Turns an echoed prompt into a streamed delta for each choice. They share the text and the logprobs."""
    logprobs = Logprobs(packed=echoed.logprobs)
    return [
        Delta(echoed.id, choice, echoed.text, [], logprobs, truncated_tokens=echoed.truncated_tokens)
        for choice in range(echoed.choices)
    ]


class EarlyParts:
    """What has come ahead of the deltas of one request that does not stream."""

    def __init__(self) -> None:
        self._echo_texts: list[str] = []
        self._echo_logprobs: list[bytes] = []
        self._logprobs: defaultdict[int, list[bytes]] = defaultdict(list)

    def add(self, part: Echoed | Progress) -> None:
        if isinstance(part, Echoed):
            self._echo_texts.append(part.text)
            self._echo_logprobs += part.logprobs
        else:
            self._logprobs[part.choice].append(part.logprobs)

    def drop_logprobs(self) -> None:
        self._logprobs.clear()

    def complete(self, delta: Delta) -> None:
        delta.text = "".join([*self._echo_texts, delta.text])
        delta.logprobs.packed = (*self._echo_logprobs, *self._logprobs.pop(delta.choice, ()))
