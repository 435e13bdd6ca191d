"""Answers the tokenizers' messages about adapters. All of them ask here, so they agree on every name."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import ErrorInfo, ServingError
from octavo.protocol.messages.adapters import (
    AdapterAnswer,
    AdapterCommand,
    HoldAdapter,
    ListAdapters,
    LoadAdapter,
    ReleaseAdapter,
    UnloadAdapter,
)
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Peer
from octavo.scheduler.adapters.preload import Preload
from octavo.scheduler.adapters.registry import AdapterRegistry

AdapterMessage = AdapterCommand | HoldAdapter | ReleaseAdapter

_TIDY_EVERY_S = 1.0
# A lost tokenizer's requests keep their adapters for this long after `--stall-timeout-s`, to resume on another. A
# frozen one's clients learn of its end only when the supervisor kills it.
_RESUME_WITHIN_S = 20.0


class AdapterService:
    def __init__(
        self,
        settings: Settings,
        store: AdapterStore,
        send: Callable[[Peer, Message], None],
        check: Callable[[str], None],
    ) -> None:
        """`check` has a replica load the adapter with a digest, and the result goes to `registry.settle`."""
        self.registry = AdapterRegistry(settings, store, check)
        self.preload = Preload(settings.lora, self.registry)
        self._send, self._grace_s = send, settings.stall_timeout_s + _RESUME_WITHIN_S
        # For each session with a tokenizer, the digest that each of its requests holds.
        self._holds: defaultdict[Peer, dict[int, str]] = defaultdict(dict)
        # The holds of lost sessions, with the time at which they end.
        self._orphans: deque[tuple[float, list[str]]] = deque()
        self._tidy_at_s = 0.0

    def handle(self, peer: Peer, message: AdapterMessage) -> None:
        registry, holds = self.registry, self._holds[peer]

        def answer(error: ErrorInfo | None, digest: str | None = None) -> None:
            if self._holds.get(peer) is holds:  # the peer's next session must not get it
                self._send(peer, AdapterAnswer(message.id, error, digest))

        try:
            match message:
                case HoldAdapter():
                    digest = registry.retake(message.digest) if message.digest else None
                    holds[message.id] = digest = digest or registry.take(message.name, message.upload)
                    registry.when_ready(digest, partial(answer, digest=digest))
                case ReleaseAdapter() if message.id in holds:
                    registry.release(holds.pop(message.id))
                case LoadAdapter():
                    registry.load(message.name, message.upload, message.replace, answer)
                case UnloadAdapter():
                    registry.unload(message.name)
                    answer(None)
                case ListAdapters():
                    self._send(peer, AdapterAnswer(message.id, names=registry.names))
        except ServingError as error:
            answer(error.info())

    def lose(self, peer: Peer, now_s: float) -> None:
        if holds := self._holds.pop(peer, None):
            self._orphans.append((now_s + self._grace_s, list(holds.values())))

    def tidy(self, now_s: float) -> None:
        """Ends the holds of lost tokenizers when they are due, and puts back files that were deleted."""
        if now_s < self._tidy_at_s:
            return
        self._tidy_at_s = now_s + _TIDY_EVERY_S
        while self._orphans and self._orphans[0][0] <= now_s:
            for digest in self._orphans.popleft()[1]:
                self.registry.release(digest)
        self.registry.restore_deleted_files()
