"""One of several gateways' connection to the supervisor's hub, through which they share responses and stops."""

import asyncio
import itertools
import logging

from octavo.protocol.actor import Actor
from octavo.protocol.client.socket_driver import SocketDriver
from octavo.protocol.errors import UnavailableError
from octavo.protocol.messages.gateways import DeleteRecord, GetRecord, PutRecord, Record, RecordReply, StopRequests
from octavo.protocol.time_slices import TimeSlice
from octavo.protocol.transport.codec import FrameError, encode
from octavo.protocol.transport.sockets import ClientSocket, Lost, Welcome
from octavo.services.serving.triton import stops

log = logging.getLogger(__name__)


class HubClient:
    """It is a `ResponseStore`."""

    def __init__(self, actor: Actor) -> None:
        self._timeout_s, self._stores = actor.settings.stall_timeout_s, actor.settings.response_store_gb > 0
        self._socket = ClientSocket(actor.folder.address("gateways"), actor.name, RecordReply | StopRequests)
        self._driver, self._ids = SocketDriver(self._socket, self._receive), itertools.count()
        self._replies: dict[int, asyncio.Future[RecordReply | None]] = {}
        self._connected = asyncio.Event()
        stops.listeners.append(self._pass_on)

    async def put(self, key: str, record: Record) -> bool:
        try:
            return self._stores and (await self._ask(PutRecord(next(self._ids), key, record))).done
        except (FrameError, UnavailableError) as error:  # the answer is still good, and says `store: false`
            log.warning("a response was not stored: %s", error)
            return False

    async def get(self, key: str, with_input: bool = True, with_fields: bool = True) -> Record | None:
        return (await self._ask(GetRecord(next(self._ids), key, with_input, with_fields))).record

    async def delete(self, key: str) -> bool:
        return (await self._ask(DeleteRecord(next(self._ids), key))).done

    async def _ask(self, question: PutRecord | GetRecord | DeleteRecord) -> RecordReply:
        time_slice = TimeSlice()
        frame = encode(question)
        await time_slice.renew()  # encoding and sending each copy a record, which may hold many images
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._connected.wait()
                self._replies[question.id] = asyncio.get_running_loop().create_future()
                self._socket.send_frame(frame)
                self._driver.poke()
                reply = await self._replies[question.id]
        except TimeoutError:
            reply = None
        finally:
            self._replies.pop(question.id, None)
        if reply is None:
            raise UnavailableError("the supervisor, which keeps the stored responses, has not answered")
        return reply

    def _pass_on(self, stop: StopRequests) -> None:
        self._socket.send(stop)
        self._driver.poke()

    def _receive(self) -> None:
        time_slice = TimeSlice()
        for message in self._socket.receive():
            match message:
                case RecordReply():
                    self._settle(message.id, message)
                    if time_slice.spent:
                        return  # the driver calls again, once other tasks have run
                case StopRequests():
                    stops.apply(message)
                case Welcome():
                    self._connected.set()
                case Lost():
                    self._connected.clear()
                    for question_id in list(self._replies):
                        self._settle(question_id, None)

    def _settle(self, question_id: int, reply: RecordReply | None) -> None:
        if (pending := self._replies.pop(question_id, None)) and not pending.done():
            pending.set_result(reply)
