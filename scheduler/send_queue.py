"""Outgoing messages. Events are gathered, so that each tokenizer gets one message in a turn of the server's loop."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from octavo.protocol.messages.sequences import Event, Events, PackedTokens, PlainTokens
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Peer

# How much of one request's backlog leaves in a turn.
_TURN_BYTES = 256 << 10


class SendQueue:
    def __init__(self) -> None:
        self._messages: list[tuple[Peer, Message]] = []
        self._events: defaultdict[Peer, list[Event | PlainTokens]] = defaultdict(list)
        # By peer and request id, events that are made only as they leave.
        self.backlog: dict[tuple[Peer, int], deque[Iterator[Event]]] = {}

    def send(self, peer: Peer, message: Message) -> None:
        self._messages.append((peer, message))

    def send_event(self, peer: Peer, event: Event) -> None:
        if (peer, event.id) in self.backlog:
            self.backlog[peer, event.id].append(iter([event]))
        else:
            self._events[peer].append(event)

    def send_plain_tokens(self, peer: Peer, tokens: PlainTokens) -> None:
        """They pass any backlog, which only beams have."""
        self._events[peer].append(tokens)

    def send_gradually(self, peer: Peer, request_id: int, events: Iterable[PackedTokens]) -> None:
        """Sends events that may be too much for one turn or frame. The request's later events wait behind them."""
        self.backlog.setdefault((peer, request_id), deque()).append(iter(events))

    def forget(self, peer: Peer) -> None:
        """Drops what was meant for a session that has ended, or the peer's next session would get it."""
        self._events.pop(peer, None)
        self.backlog = {key: queue for key, queue in self.backlog.items() if key[0] != peer}
        self._messages = [item for item in self._messages if item[0] != peer]

    def drain(self, hold_steps: bool = False) -> list[tuple[Peer, Message]]:
        """Returns what is to be sent. With `hold_steps` that is only events, so that the rest keeps its order."""
        messages: list[tuple[Peer, Message]] = []
        if not hold_steps:
            messages, self._messages = self._messages, messages
        for peer, request_id in list(self.backlog):
            messages.append((peer, Events([*self._events.pop(peer, ()), *self._take_backlog(peer, request_id)])))
        messages += [(peer, Events(events)) for peer, events in self._events.items()]
        self._events.clear()
        return messages

    def _take_backlog(self, peer: Peer, request_id: int) -> Iterator[Event]:
        queue, taken_bytes = self.backlog[peer, request_id], 0
        while queue:
            for event in queue[0]:
                yield event
                taken_bytes += len(event.packed) if isinstance(event, PackedTokens) else 0
                if taken_bytes >= _TURN_BYTES:
                    return
            queue.popleft()
        del self.backlog[peer, request_id]
