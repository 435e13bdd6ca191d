"""What several gateways must all see: the stored responses, and Triton's `stop` inputs.

Responses hold users' prompts, so they stay in memory, and the supervisor's outlasts any gateway. It is served on a
thread, since the supervisor's own loop may wait seconds for a process to end.
"""

import os
import threading

from octavo.protocol.actor import RunFolder
from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.gateways import DeleteRecord, GetRecord, PutRecord, RecordReply, StopRequests
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Hello, Lost, Peer, Poller, ServerSocket
from octavo.services.serving.responses.records import Records


class GatewayHub:
    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self._records = Records(int(settings.response_store_gb * 1e9), settings.response_lifetime_s)
        self._socket = ServerSocket(folder.address("gateways"), PutRecord | GetRecord | DeleteRecord | StopRequests)
        self._gateways: set[Peer] = set()
        self._wake_fd, self._waker_fd = os.pipe()
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        os.close(self._waker_fd)
        self._thread.join()
        os.close(self._wake_fd)
        self._socket.close()

    def _serve(self) -> None:
        poller = Poller(self._socket, self._wake_fd)
        while not self._is_closing:
            self._answer_all()
            poller.wait(self._records.expire())

    def _answer_all(self) -> None:
        """It is a call of its own, so that no variable keeps the last message, and its prompt, while the hub idles."""
        for peer, message in self._socket.receive():
            self._answer(peer, message)

    def _answer(self, peer: Peer, message: Message) -> None:
        match message:
            case PutRecord():
                self._socket.send(peer, RecordReply(message.id, self._records.put(message.key, message.record)))
            case GetRecord():
                record = self._records.get(message.key, message.with_input, message.with_fields)
                self._socket.send(peer, RecordReply(message.id, record is not None, record))
            case DeleteRecord():
                self._socket.send(peer, RecordReply(message.id, self._records.delete(message.key)))
            case StopRequests():
                for other in self._gateways - {peer}:
                    self._socket.send(other, message)
            case Hello():
                self._gateways.add(peer)
            case Lost():
                self._gateways.discard(peer)
