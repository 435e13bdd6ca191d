"""Starts, one at a time, the requests that may have killed a tokenizer, so that further deaths show which did."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from octavo.protocol.messages.requests import Abort, Accepted, Updates
from octavo.protocol.messages.resuming import Isolate, Isolated, Usage
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Lost, Peer

# ZeroMQ's thread gets this long to tell the client that a turn begins, before the request can end the process.
_NOTICE_S = 0.005


@dataclass(slots=True, eq=False)
class _Suspect:
    peer: Peer
    isolate: Isolate
    request: Message


class Isolation:
    """Stands between the clients' socket and the tokenizer. Other requests pass straight through."""

    def __init__(self, handle: Callable[[Peer, Message], None]) -> None:
        self._handle = handle
        self._announced: dict[Peer, Isolate] = {}
        self._queue: deque[_Suspect] = deque()
        self._turn: _Suspect | None = None
        self._start_s = self._end_s = math.inf

    def __bool__(self) -> bool:
        return bool(self._turn or self._queue)

    @property
    def next_work_s(self) -> float:
        return min(self._start_s, self._end_s)

    def handle_client(self, peer: Peer, message: Message) -> None:
        isolate = self._announced.pop(peer, None)
        if isinstance(message, Isolate):
            self._announced[peer] = message
        elif isolate and not isinstance(message, Lost):
            self._queue.append(_Suspect(peer, isolate, message))
        else:
            if isinstance(message, Lost | Abort) and self:
                self._drop(peer, message.id if isinstance(message, Abort) else None)
            self._handle(peer, message)

    def start_due(self, now_s: float) -> None:
        """Call it before the tokenizer's `flush`."""
        if self._turn and now_s >= self._start_s:
            self._start_s = math.inf
            self._handle(self._turn.peer, self._turn.request)

    def watch(self, to_clients: list[tuple[Peer, Message]], now_s: float) -> None:
        """Looks through what the tokenizer is about to send, and adds the notices of turns."""
        if turn := self._turn:
            batches = (one for peer, one in to_clients if peer == turn.peer and isinstance(one, Updates))
            for update in (update for batch in batches for update in batch.updates if update.id == turn.isolate.id):
                if not isinstance(update, Usage):
                    self._end_s = now_s + turn.isolate.watch_s * isinstance(update, Accepted)
            if now_s >= self._end_s:
                to_clients.append((turn.peer, Updates([Isolated(turn.isolate.id, begins=False)])))
                self._end_turn()
        if self._queue and not self._turn:
            self._turn, self._start_s = self._queue.popleft(), now_s + _NOTICE_S
            to_clients.append((self._turn.peer, Updates([Isolated(self._turn.isolate.id, begins=True)])))

    def _drop(self, peer: Peer, request_id: int | None) -> None:
        def is_meant(suspect: _Suspect) -> bool:
            return suspect.peer == peer and request_id in (None, suspect.isolate.id)

        self._queue = deque(suspect for suspect in self._queue if not is_meant(suspect))
        if self._turn and is_meant(self._turn):
            self._end_turn()

    def _end_turn(self) -> None:
        self._turn, self._start_s, self._end_s = None, math.inf, math.inf
