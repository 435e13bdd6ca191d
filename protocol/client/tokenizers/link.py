"""A client's socket to one tokenizer, and the requests that are open on it."""

from collections.abc import Callable

import zmq

from octavo.protocol.client.socket_driver import SocketDriver
from octavo.protocol.client.tokenizers.open_request import OpenRequest, SharedOptions
from octavo.protocol.errors import UnavailableError
from octavo.protocol.messages.requests import ModelInfo, ShareOptions, Update, Updates
from octavo.protocol.messages.resuming import Isolate
from octavo.protocol.time_slices import TimeSlice
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import ClientSocket, Lost


class TokenizerLink:
    def __init__(
        self,
        address: str,
        name: str,
        on_updates: Callable[["TokenizerLink", list[Update]], None],
        on_info: Callable[[ModelInfo], None],
        on_loss: Callable[[list[OpenRequest], str], None],
    ) -> None:
        # None unless the tokenizer is serving.
        self.info: ModelInfo | None = None
        # Whether it has refused a request because it is stopping.
        self.draining = False
        self.requests: dict[int, OpenRequest] = {}
        self._on_updates, self._on_info, self._on_loss = on_updates, on_info, on_loss
        self._shared_ids: set[int] = set()
        try:
            self._socket = ClientSocket(address, name, ModelInfo | Updates)
        except zmq.ZMQError as error:
            raise UnavailableError(f"cannot open a connection: {error}. Close the clients not in use") from None
        self._driver = SocketDriver(self._socket, self._receive)

    @property
    def trouble(self) -> str:
        """Why it is not serving."""
        return "the model is still loading" if self._socket.up else self._socket.trouble

    def open(self, request: OpenRequest, frame: bytes, isolate: Isolate | None = None) -> None:
        if (shared := request.shared) and shared.id not in self._shared_ids:
            self._socket.send(ShareOptions(shared.id, shared.options))
            self._shared_ids.add(shared.id)
        if isolate:
            self._socket.send(isolate)
        self.requests[request.id], request.is_isolated = request, False
        self._socket.send_frame(frame)
        self._driver.poke()

    def unshare(self, shared: SharedOptions) -> None:
        if shared.id in self._shared_ids:
            self._shared_ids.remove(shared.id)
            self.send(ShareOptions(shared.id, None))

    def send(self, message: Message) -> None:
        self._socket.send(message)
        self._driver.poke()

    def close(self) -> None:
        self._driver.close()
        self._reset()

    def _reset(self) -> list[OpenRequest]:
        requests, self.requests, self.info, self.draining = self.requests, {}, None, False
        self._shared_ids.clear()
        return list(requests.values())

    def _receive(self) -> None:
        time_slice = TimeSlice()
        for message in self._socket.receive():
            if isinstance(message, Updates):
                self._on_updates(self, message.updates)
                if time_slice.spent:
                    return  # the driver calls again, once other tasks have run
            elif isinstance(message, ModelInfo):
                self.info = message
                self._on_info(message)
            elif isinstance(message, Lost):
                self._on_loss(self._reset(), f"the deployment stopped or failed: {message.reason}")
