"""A client's connection to a tokenizer, which the requests on one event loop share."""

import asyncio
import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import zmq

from octavo.protocol.client.socket_driver import SocketDriver
from octavo.protocol.errors import ErrorInfo, RequestError, UnavailableError
from octavo.protocol.messages.adapters import AdapterNames, ListAdapters, LoadAdapter, UnloadAdapter, Upload
from octavo.protocol.messages.control import AskStatus, Status
from octavo.protocol.messages.pooling import Pool, Pooled
from octavo.protocol.messages.requests import (
    Abort,
    CountFailures,
    Detokenize,
    Detokenized,
    Encoding,
    Failed,
    Finished,
    Generate,
    ModelInfo,
    Options,
    ShareOptions,
    Tokenize,
    Tokenized,
    Transcribe,
    Update,
    Updates,
)
from octavo.protocol.messages.speech import Transcribed
from octavo.protocol.time_slices import TimeSlice
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import ClientSocket, Lost

_Request = Generate | Pool | Tokenize | Detokenize | AskStatus | LoadAdapter | UnloadAdapter | ListAdapters
_checker = codec.Decoder(_Request | Transcribe)

T = TypeVar("T")
_ENDINGS = {Finished, Pooled, Transcribed, Failed, Status, AdapterNames, Tokenized, Detokenized}


class Receiver(Protocol):
    """Where the updates of some requests go."""

    open_ids: set[int]

    def deliver(self, update: Update, from_tokenizer: bool = False) -> None: ...


@dataclass
class _Answer:
    """Receives the one update that answers a question."""

    future: asyncio.Future[Update]
    open_ids: set[int] = field(default_factory=set)

    def deliver(self, update: Update, from_tokenizer: bool = False) -> None:
        if not self.future.done():
            self.future.set_result(update)


class Connection:
    """One socket to a tokenizer, which any number of requests share."""

    def __init__(self, address: str, name: str, on_change: Callable[[], None] = lambda: None) -> None:
        self.info: ModelInfo | None = None
        # How many tokens of a stream may lie unread before it is ended.
        self.max_unread_tokens = math.inf
        # While this is set, new requests are refused and open ones go on.
        self.draining = False
        self._closed_because = ""
        self._on_change = on_change
        self.loop = asyncio.get_running_loop()
        try:
            self._socket = ClientSocket(address, name, ModelInfo | Updates)
        except zmq.ZMQError as error:
            raise UnavailableError(f"cannot open a connection: {error}. Close the clients not in use") from None
        self._driver = SocketDriver(self._socket, self._receive)
        self._ids = itertools.count()
        self._groups: dict[int, Receiver] = {}
        self._served = asyncio.Event()
        self._uncounted_failures: Counter[str] = Counter()

    async def wait_until_serving(self, timeout_s: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._served.wait()
        return self._served.is_set()

    def require_serving(self) -> ModelInfo:
        if asyncio.get_running_loop() is not self.loop:
            raise UnavailableError("a client works only on the event loop that made it; connect again on this one")
        if self.info is None:
            trouble = "the model is still loading" if self._socket.up else self._socket.trouble
            raise UnavailableError(self._closed_because or f"the deployment is not serving: {trouble}")
        return self.info

    @property
    def idle(self) -> bool:
        return not self._groups

    async def status(self, with_metrics: bool = False) -> Status:
        return await self._ask(AskStatus(0, with_metrics), Status)

    async def load_adapter(self, name: str, upload: Upload, replace: bool) -> None:
        await self._ask(LoadAdapter(0, name, upload, replace), AdapterNames)

    async def unload_adapter(self, name: str) -> None:
        await self._ask(UnloadAdapter(0, name), AdapterNames)

    async def adapters(self) -> list[str]:
        return (await self._ask(ListAdapters(0), AdapterNames)).names

    async def tokenize(self, texts: list[str], add_special_tokens: bool, **more: Any) -> list[Encoding]:
        """Encodes the texts. `more` holds the other fields of `Tokenize`."""
        answer = await self._ask(Tokenize(0, texts, add_special_tokens, **more), Tokenized)
        encodings, time_slice = [], TimeSlice()
        for parts in answer.encodings:
            encodings.append(encoding := Encoding([], [], []))
            for part in parts:
                encoding.add_part(part)
                await time_slice.renew()
        return encodings

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return (await self._ask(Detokenize(0, token_ids, skip_special_tokens), Detokenized)).text

    async def _ask(self, request: _Request, expected: type[T]) -> T:
        answer = _Answer(self.loop.create_future())
        request_id = self.open(answer, request)
        try:
            update = await answer.future
        finally:
            self.abort(request_id)
        if isinstance(update, Failed):
            raise update.error.exception()
        assert isinstance(update, expected)
        return update

    def close(self, reason: str = "the client was closed") -> None:
        if not self._closed_because:
            self._closed_because = reason
            self._driver.close()
            self._lose(reason)

    def open(self, group: Receiver, request: _Request) -> int:
        """Gives the request its id and sends it. Its updates go to `group`."""
        self.require_serving()
        request.id = request_id = next(self._ids)
        try:
            frame = codec.encode(request)
            _checker.decode(frame)  # the tokenizer drops what it cannot decode, and could not tell us
        except codec.FrameError as error:
            raise RequestError(f"the request cannot be sent: {error}") from None
        self._groups[request_id] = group
        group.open_ids.add(request_id)
        self._socket.send_frame(frame)
        self._driver.poke()
        return request_id

    def share(self, options: Options) -> int:
        """Sends options once, and returns the id by which requests can refer to them until `unshare`."""
        self.require_serving()
        self._socket.send(ShareOptions(shared_id := next(self._ids), options))
        return shared_id

    def unshare(self, shared_id: int) -> None:
        if self.info:
            self._socket.send(ShareOptions(shared_id, None))
            self._driver.poke()

    def abort(self, request_id: int, error: ErrorInfo | None = None) -> None:
        if self._groups.pop(request_id, None):
            self._socket.send(Abort(request_id, error))
            self._driver.poke()

    def count_failure(self, kind: str) -> None:
        """Adds a failure that the tokenizer did not see to its totals, as soon as it is serving."""
        self._uncounted_failures[kind] += 1
        self._send_failure_counts()

    def _send_failure_counts(self) -> None:
        if self.info and self._uncounted_failures:
            self._socket.send(CountFailures(dict(self._uncounted_failures)))
            self._uncounted_failures.clear()
            self._driver.poke()

    def _receive(self) -> None:
        time_slice = TimeSlice()
        for message in self._socket.receive():
            if isinstance(message, Updates):
                self._route(message.updates, from_tokenizer=True)
                if time_slice.spent:
                    return  # the driver calls again, once other tasks have run
            elif isinstance(message, ModelInfo):
                self.info = message
                self._served.set()
                self._send_failure_counts()
                self._on_change()
            elif isinstance(message, Lost):
                self._lose(f"the deployment stopped or failed: {message.reason}")

    def _route(self, updates: list[Update], from_tokenizer: bool) -> None:
        groups = self._groups
        for update in updates:
            if group := groups.get(update.id):
                if type(update) in _ENDINGS:
                    del groups[update.id]
                    group.open_ids.remove(update.id)
                group.deliver(update, from_tokenizer)

    def _lose(self, reason: str) -> None:
        self.info = None
        self._served.clear()
        error = ErrorInfo("unavailable", reason)
        self._route([Failed(request_id, error) for request_id in self._groups], from_tokenizer=False)
        self._on_change()
