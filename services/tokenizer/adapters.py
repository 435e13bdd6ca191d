"""The tokenizer's side of adapters. The scheduler keeps their names and files, for all tokenizers."""

from collections.abc import Callable

from msgspec.structs import replace

from octavo.protocol.errors import ErrorInfo
from octavo.protocol.messages.adapters import AdapterAnswer, AdapterCommand, AdapterNames, HoldAdapter, ReleaseAdapter
from octavo.protocol.messages.requests import Failed, Update
from octavo.protocol.transport.codec import Message


class AdapterClient:
    """Its ids are the tokenizer's own. Every callback is called exactly once, even if its request has ended."""

    def __init__(self, to_scheduler: Callable[[Message], None]) -> None:
        self._to_scheduler = to_scheduler
        self._waiting: dict[int, Callable[[AdapterAnswer], None]] = {}
        # The digest that each request holds, or None until the scheduler has said.
        self._held: dict[int, str | None] = {}

    def relay(self, own_id: int, command: AdapterCommand, reply: Callable[[Update], None]) -> None:
        """Passes a client's command to the scheduler, and the answer back."""

        def answered(answer: AdapterAnswer) -> None:
            reply(Failed(command.id, answer.error) if answer.error else AdapterNames(command.id, answer.names))

        self._waiting[own_id] = answered
        self._to_scheduler(replace(command, id=own_id))

    def hold(self, hold: HoldAdapter, callback: Callable[[ErrorInfo | None], None]) -> None:
        """Keeps a request's adapter until `release`, and calls back once it is ready or refused."""

        def answered(answer: AdapterAnswer) -> None:
            if hold.id in self._held:
                self._held[hold.id] = answer.digest
            callback(answer.error)

        self._waiting[hold.id], self._held[hold.id] = answered, None
        self._to_scheduler(hold)

    def digest(self, request_id: int) -> str | None:
        return self._held.get(request_id)

    def release(self, request_id: int) -> None:
        if request_id in self._held:
            del self._held[request_id]
            self._to_scheduler(ReleaseAdapter(request_id))

    def settle(self, answer: AdapterAnswer) -> None:
        if answered := self._waiting.pop(answer.id, None):
            answered(answer)

    def fail_waiting(self, error: ErrorInfo) -> None:
        for own_id in list(self._waiting):
            self.settle(AdapterAnswer(own_id, error))
