"""What the scheduler has to say, gathered so that each tokenizer gets one message a turn."""

from collections import defaultdict

from octavo.protocol.codec import Message
from octavo.protocol.sequences import Event, Events
from octavo.protocol.sockets import Peer


class Outbox:
    def __init__(self) -> None:
        self._messages: list[tuple[Peer, Message]] = []
        self.events: defaultdict[Peer, list[Event]] = defaultdict(list)

    def send(self, peer: Peer, message: Message) -> None:
        self._messages.append((peer, message))

    def tell(self, peer: Peer, event: Event) -> None:
        self.events[peer].append(event)

    def forget(self, peer: Peer) -> None:
        """Drops what was meant for a session that has ended, or the peer's next session would get it."""
        self.events.pop(peer, None)
        self._messages = [item for item in self._messages if item[0] != peer]

    def drain(self, hold_steps: bool = False) -> list[tuple[Peer, Message]]:
        """With `hold_steps` only events leave. All else stays with the steps, so that its order is kept."""
        messages: list[tuple[Peer, Message]] = []
        if not hold_steps:
            messages, self._messages = self._messages, messages
        messages += [(peer, Events(events)) for peer, events in self.events.items()]
        self.events.clear()
        return messages
