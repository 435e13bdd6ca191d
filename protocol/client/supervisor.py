"""A client's connection to the supervisor, through which it follows and changes the set of models."""

import asyncio
import itertools
from collections.abc import Callable

from octavo.protocol.client.socket_driver import SocketDriver
from octavo.protocol.errors import ErrorInfo, RequestError, UnavailableError
from octavo.protocol.messages.control import ActorList
from octavo.protocol.messages.models import CLIENT, HoldModel, LoadModel, ModelReply, ReleaseModel, UnloadModel
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import ClientSocket, Lost, Welcome

Question = HoldModel | LoadModel | UnloadModel
# A supervisor that has not answered by now is gone.
_CONTACT_TIMEOUT_S = 10.0


class SupervisorClient:
    def __init__(self, address: str, on_list: Callable[[ActorList], None]) -> None:
        self._on_list, self._loop = on_list, asyncio.get_running_loop()
        self._socket = ClientSocket(address, CLIENT, ActorList | ModelReply)
        self._driver = SocketDriver(self._socket, self._receive)
        self._ids = itertools.count()
        # The frames of open questions and of holds, which the next session sends if there is none now.
        self._frames: dict[int, bytes] = {}
        self._replies: dict[int, asyncio.Future[ErrorInfo | None]] = {}
        self._closed_because = ""

    def send(self, question: Question) -> "asyncio.Future[ErrorInfo | None]":
        """Gives the question its id and sends it. The future's result is the error, if there is one."""
        if self._closed_because:
            raise UnavailableError(self._closed_because)
        question.id = next(self._ids)
        try:
            self._frames[question.id] = frame = codec.encode(question)
        except codec.FrameError as error:
            raise RequestError(f"the request cannot be sent: {error}") from None
        self._replies[question.id] = reply = self._loop.create_future()
        if not self._socket.up:
            self._loop.call_later(_CONTACT_TIMEOUT_S, self._check_contact)
        self._socket.send_frame(frame)
        self._driver.poke()
        return reply

    async def ask(self, command: LoadModel | UnloadModel) -> ErrorInfo | None:
        reply = self.send(command)
        try:
            return await reply
        finally:
            self._frames.pop(command.id, None)

    def release(self, hold: HoldModel) -> None:
        self._replies.pop(hold.id, None)
        if self._frames.pop(hold.id, None):
            self._socket.send(ReleaseModel(hold.id))
            self._driver.poke()

    def close(self, reason: str) -> None:
        if not self._closed_because:
            self._closed_because = reason
            self._fail_questions(reason)
            self._frames.clear()
            self._driver.close()

    def _receive(self) -> None:
        for message in self._socket.receive():
            match message:
                case ActorList():
                    self._on_list(message)
                case ModelReply():
                    self._answer(message.id, message.error)
                case Welcome():
                    for frame in self._frames.values():
                        self._socket.send_frame(frame)
                case Lost():
                    self._fail_questions(f"the deployment stopped or failed: {message.reason}")

    def _answer(self, question_id: int, error: ErrorInfo | None) -> None:
        if (reply := self._replies.pop(question_id, None)) and not reply.done():
            reply.set_result(error)
        if reply and error:
            self._frames.pop(question_id, None)

    def _check_contact(self) -> None:
        if not self._socket.up:
            self._fail_questions(f"the deployment's supervisor cannot be reached: {self._socket.trouble}")

    def _fail_questions(self, reason: str) -> None:
        for question_id in list(self._replies):
            self._answer(question_id, ErrorInfo("unavailable", reason))
