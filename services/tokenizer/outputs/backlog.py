"""Spreads a long event from the scheduler over several iterations of the tokenizer's loop.

A step may score thousands of prompt tokens, and a beam search may send all of its tokens at its end.
"""

from collections import deque
from collections.abc import Callable, Iterable

from octavo.protocol.messages.logprobs import BATCH_SCORES
from octavo.protocol.messages.sequences import Event, PackedTokens, PromptScores
from octavo.protocol.time_slices import TimeSlice

_LONG_EVENTS = {PackedTokens, PromptScores}


class Backlog:
    def __init__(self) -> None:
        # By request id. The request that was served last is at the end.
        self._queues: dict[int, deque[Event]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def dispatch(self, events: Iterable[Event], handle: Callable[[Event], None]) -> None:
        """Handles the short events now. A long one is queued, and so are its request's later ones, to keep order."""
        queues = self._queues
        for event in events:
            if type(event) in _LONG_EVENTS or event.id in queues:
                queues.setdefault(event.id, deque()).append(event)
            else:
                handle(event)

    def discard(self, request_id: int) -> None:
        self._queues.pop(request_id, None)

    def work(self, handle: Callable[[Event], None]) -> None:
        """Handles queued events in pieces for one time slice, taking the requests in turn."""
        time_slice = TimeSlice()
        while self._queues:
            queue = self._queues.pop(request_id := next(iter(self._queues)))
            first, *rest = _pieces(queue.popleft())
            queue.extendleft(reversed(rest))
            if queue:
                self._queues[request_id] = queue
            handle(first)
            if time_slice.spent:
                return


def _pieces(event: Event) -> list[Event]:
    if isinstance(event, PromptScores):
        size = BATCH_SCORES // (1 + (len(event.top_ids[0]) if event.top_ids else 0))
        spans = (slice(start, start + size) for start in range(0, max(len(event.logprobs), 1), size))
        return [PromptScores(event.id, event.logprobs[at], event.top_ids[at], event.top_logprobs[at]) for at in spans]
    return [event.unpack() if isinstance(event, PackedTokens) else event]
