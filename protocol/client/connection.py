"""A client's connection to a tokenizer, and the groups of requests that share it on one event loop."""

import asyncio
import contextlib
import itertools
import math
import secrets
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import zmq
from msgspec.structs import replace

from octavo.protocol.client.deltas import EarlyParts, echo_deltas
from octavo.protocol.client.images.local import with_local_images
from octavo.protocol.client.long_prompts import without_middle
from octavo.protocol.client.socket_driver import SocketDriver
from octavo.protocol.errors import STOPPING, ErrorInfo, RequestError, UnavailableError, check_integer
from octavo.protocol.logs import TRACE, Trace, loggable_reason
from octavo.protocol.messages.adapters import AdapterNames, ListAdapters, LoadAdapter, UnloadAdapter, Upload
from octavo.protocol.messages.control import AskStatus, Status
from octavo.protocol.messages.pooling import Pool, Pooled
from octavo.protocol.messages.requests import (
    Abort,
    Accepted,
    Chat,
    CountFailures,
    Delta,
    Detokenize,
    Detokenized,
    EarlyLogprobs,
    Echoed,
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

# Enough to keep the engine full. A longer list of prompts is fed in, and its images are read, as answers come back.
_MAX_OPEN_PROMPTS, _MAX_OPEN_IMAGE_PROMPTS = 1024, 128
_Request = Generate | Pool | Tokenize | Detokenize | AskStatus | LoadAdapter | UnloadAdapter | ListAdapters
_checker = codec.Decoder(_Request | Transcribe)

Prompt: TypeAlias = "str | list[int] | array[int] | Chat"
T = TypeVar("T")
_ENDINGS = {Finished, Pooled, Transcribed, Failed, Status, AdapterNames, Tokenized, Detokenized}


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
        self._groups: dict[int, RequestGroup] = {}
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
        with RequestGroup(self) as group:
            self.open(group, request)
            [answer] = await group.receive()
        assert isinstance(answer, expected)
        return answer

    def close(self, reason: str = "the client was closed") -> None:
        if not self._closed_because:
            self._closed_because = reason
            self._driver.close()
            self._lose(reason)

    def open(self, group: "RequestGroup", request: _Request) -> int:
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


class RequestGroup:
    """The requests of one API call, and the updates that they receive. Read those with `async for`.

    Leaving the block aborts the open requests. If the call has several `prompts`, an error gives the prompt's index.
    """

    def __init__(self, connection: Connection, prompts: int = 1, reply_id: str = "") -> None:
        self._trace = TRACE.get(Trace(""))
        self._trace.request_id = self._trace.request_id or secrets.token_hex(16)
        self._trace.reply_id, self._call_id = reply_id, secrets.randbits(63)
        self.open_ids: set[int] = set()
        self._connection = connection
        self._updates: list[Update] = []
        self._early: defaultdict[int, EarlyParts] = defaultdict(EarlyParts)
        self._several = prompts > 1
        self.indices: dict[int, int] = {}  # each request's position in the call, by its id
        self._failure: ErrorInfo | None = None
        self._streams = self._waiting = False
        self._unread_tokens = self._accepted = 0
        # Set while the reader waits for an update.
        self._arrival: asyncio.Future[None] | None = None
        self._last_options: Options | None = None
        self._shared_id: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abort()
        self._unshare()

    def _unshare(self) -> None:
        if self._shared_id is not None:
            self._connection.unshare(self._shared_id)
        self._last_options = self._shared_id = None

    def _abort(self, error: ErrorInfo | None = None) -> None:
        while self.open_ids:
            self._connection.abort(self.open_ids.pop(), error)

    @property
    def info(self) -> ModelInfo:
        return self._connection.require_serving()

    @property
    def over(self) -> bool:
        return not (self.open_ids or self._updates or self._failure)

    def submit(self, prompt: Prompt, options: Options, stream: bool, upload: Upload | None = None) -> int:
        """Sends one prompt. Consecutive prompts with the same `options` object share it, so do not modify it."""
        if self._connection.draining:
            raise UnavailableError(STOPPING)
        if options is not self._last_options:
            self._unshare()
            check_integer(options.seed or 0, "seed")
            for token_id in options.logit_bias:
                check_integer(token_id, "logit_bias")
        elif self._shared_id is None:
            self._shared_id = self._connection.share(options)
        sent = options if self._shared_id is None else Options()
        kept, omitted_tokens = without_middle(prompt, self.info.max_length)
        request = Generate(0, kept, sent, stream, upload, self._trace.request_id, shared_options=self._shared_id)
        request.reply_id, request.omitted_tokens, request.call_id = self._trace.reply_id, omitted_tokens, self._call_id
        self._streams = stream
        request_id = self._connection.open(self, request)
        self._last_options = options
        self.indices[request_id] = len(self.indices)
        return request_id

    def submit_whole(self, request: Pool | Transcribe) -> None:
        request.label, request.reply_id = self._trace.request_id, self._trace.reply_id
        self.indices[self._connection.open(self, request)] = 0

    async def submit_all(
        self, prompts: Iterable[Prompt], options: Options, stream: bool, upload: Upload | None = None
    ) -> None:
        """Sends each prompt, yielding to other tasks between time slices. It stops early if one has failed."""
        time_slice = TimeSlice()
        for prompt in prompts:
            self.submit(prompt, options, stream, upload)
            await self.pause(time_slice)
            if self._failure:
                return

    async def pause(self, time_slice: TimeSlice) -> None:
        """Renews the time slice. Tokens that arrive meanwhile do not count as unread."""
        self._waiting = True
        try:
            await time_slice.renew()
        finally:
            self._waiting = False

    def deliver(self, update: Update, from_tokenizer: bool = False) -> None:
        if self._failure:
            return
        if type(update) is Delta:
            if self._streams:
                if not self._waiting:  # a reader that is waiting for its turn has not fallen behind
                    self._count_unread(update)
            elif update.id in self._early:
                self._early[update.id].complete(update)
            self._updates.append(update)
        elif isinstance(update, Failed):
            self._fail(update, counted=from_tokenizer)
        elif isinstance(update, Echoed) and self._streams:
            self._updates += echo_deltas(update)
        elif isinstance(update, Echoed | EarlyLogprobs):
            self._early[update.id].add(update)
            return
        else:
            self._accepted += type(update) is Accepted
            self._early.pop(update.id, None)
            self._updates.append(update)
        if arrival := self._arrival:
            self._arrival = None
            if not arrival.cancelled():
                arrival.set_result(None)

    def _fail(self, failed: Failed, counted: bool) -> None:
        error = failed.error
        if error.field in ("prompt", "continuation") and self._several:
            error = replace(error, field=f"{error.field}[{self.indices[failed.id]}]")
        if failed.id in self.indices:
            self._trace.fail(error.kind, loggable_reason(error), counted)
        self._failure = error

    def _count_unread(self, delta: Delta) -> None:
        entries = delta.logprobs.latest
        self._unread_tokens += len(delta.token_ids) * (1 + len(entries[0].top) if entries else 1)
        if self._unread_tokens > (limit := self._connection.max_unread_tokens):
            error = ErrorInfo("overloaded", f"the client left over {limit} tokens unread (--max-unread-tokens)")
            self._abort(error)
            self._fail(Failed(delta.id, error), counted=True)

    async def gather(
        self, prompts: Sequence[Prompt], options: Options | list[Options], upload: Upload | None = None
    ) -> list[tuple[list[Delta], Finished]]:
        """Submits any number of prompts, with options for all or for each, and returns their whole choices in order."""
        window = min(_MAX_OPEN_PROMPTS, self.info.max_waiting)
        each = options if isinstance(options, list) else itertools.repeat(options)
        unsent = deque(zip(prompts, each, strict=False))
        deltas: dict[int, list[Delta]] = {}
        endings: dict[int, Finished] = {}
        while unsent or not self.over:
            while unsent and len(self.open_ids) < window and not self._failure:
                prompt, own_options = unsent.popleft()
                if isinstance(prompt := await with_local_images(prompt, self.info), Chat) and prompt.images:
                    window = min(window, _MAX_OPEN_IMAGE_PROMPTS)
                deltas[self.submit(prompt, own_options, False, upload)] = []
            for update in await self.receive():
                if isinstance(update, Delta):
                    deltas[update.id].append(update)
                elif isinstance(update, Finished):
                    endings[update.id] = update
        return [(sorted(own, key=lambda delta: delta.choice), endings[key]) for key, own in deltas.items()]

    async def wait_until_accepted(self) -> None:
        """Waits until every request has passed its checks, and raises if one is refused."""
        while self._accepted < len(self.indices):
            await self._wait()

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[list[Update]]:
        if not (self._updates or self.open_ids or self._failure):
            raise StopAsyncIteration
        return self.receive()

    async def _wait(self) -> None:
        if self._failure:
            raise self._failure.exception()
        self._arrival, self._waiting = self._connection.loop.create_future(), True
        try:
            await self._arrival
        finally:
            self._waiting = False

    async def receive(self) -> list[Update]:
        """Returns all that has come since the last call. A failure is raised once all before it has been read."""
        while not self._updates:
            await self._wait()
        updates, self._updates, self._unread_tokens = self._updates, [], 0
        return updates
