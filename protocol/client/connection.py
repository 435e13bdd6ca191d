"""A client's connection to all of a model's tokenizers, which the requests on one event loop share."""

import asyncio
import contextlib
import itertools
import math
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from octavo.protocol.actor import RunFolder
from octavo.protocol.client.tokenizers.link import TokenizerLink
from octavo.protocol.client.tokenizers.open_request import OpenRequest, Receiver, Request, SharedOptions, open_request
from octavo.protocol.client.tokenizers.recovery import Recovery
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import STOPPING, ErrorInfo, RequestError, UnavailableError, UnknownModelError
from octavo.protocol.messages.adapters import AdapterNames, ListAdapters, LoadAdapter, UnloadAdapter, Upload
from octavo.protocol.messages.control import AskStatus, Status
from octavo.protocol.messages.pooling import Pooled
from octavo.protocol.messages.requests import (
    Abort,
    CountFailures,
    Detokenize,
    Detokenized,
    Encoding,
    Failed,
    Finished,
    ModelInfo,
    Options,
    Tokenize,
    Tokenized,
    Transcribe,
    Update,
)
from octavo.protocol.messages.speech import Transcribed
from octavo.protocol.time_slices import TimeSlice
from octavo.protocol.transport import codec

_checker = codec.Decoder(Request | Transcribe)

T = TypeVar("T")
_ENDINGS = {Finished, Pooled, Transcribed, Failed, Status, AdapterNames, Tokenized, Detokenized}
# Once one tokenizer has answered, the others get this long, so that a first large call does not go to one alone.
_OTHERS_WAIT_S = 0.05
# A tokenizer that has not given its status by now may be frozen.
_STATUS_WAIT_S = 0.05


@dataclass
class _Answer:
    """Receives the one update that answers a question."""

    future: asyncio.Future[Update]
    open_ids: set[int] = field(default_factory=set)

    def deliver(self, update: Update, from_tokenizer: bool = False) -> None:
        if not self.future.done():
            self.future.set_result(update)

    async def result(self, expected: type[T]) -> T:
        if isinstance(update := await self.future, Failed):
            raise update.error.exception()
        assert isinstance(update, expected)
        return update


class Connection:
    """Gives each request to the tokenizer on which this client has the fewest open. It serves while any one does."""

    def __init__(
        self, folder: RunFolder, settings: Settings, name: str, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.info: ModelInfo | None = None
        # How many tokens of a stream may lie unread before it is ended.
        self.max_unread_tokens = math.inf
        self._closed_because = ""
        self._on_change = on_change
        self.loop = asyncio.get_running_loop()
        self._ids, self._losses = itertools.count(), 0
        self._requests: dict[int, OpenRequest] = {}
        self._served = asyncio.Event()
        self._uncounted_failures: Counter[str] = Counter()
        self._links: list[TokenizerLink] = []
        with contextlib.ExitStack() as undo:
            for address in map(folder.tokenizer_address, range(settings.tokenizers)):
                self._links.append(link := TokenizerLink(address, name, self._route, self._note_info, self._note_loss))
                undo.callback(link.close)
            undo.pop_all()
        # Ties go round, from a place of each client's own.
        self._turn = secrets.randbelow(settings.tokenizers)
        self._recovery = Recovery(self._links, self._choose, self._fail, settings, folder.address("scheduler"))

    @property
    def draining(self) -> bool:
        """While this is set, new requests are refused and open ones go on."""
        return self._recovery.draining

    @draining.setter
    def draining(self, draining: bool) -> None:
        self._recovery.draining = draining

    @property
    def tokenizers(self) -> int:
        return len(self._links)

    async def wait_until_serving(self, timeout_s: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._served.wait()
        return self.info is not None

    def require_serving(self) -> ModelInfo:
        if asyncio.get_running_loop() is not self.loop:
            raise UnavailableError("a client works only on the event loop that made it; connect again on this one")
        if self.info is None:
            raise UnavailableError(self._closed_because or f"the deployment is not serving: {self._links[0].trouble}")
        return self.info

    @property
    def idle(self) -> bool:
        return not self._requests

    async def status(self, with_metrics: bool = False) -> Status:
        """Any tokenizer answers for all. If one is slow, the next is asked too, so that a frozen one fails no check."""
        self.require_serving()
        answer, first = _Answer(self.loop.create_future()), self._choose()
        try:
            for link in (first, *(other for other in self._links if other is not first)):
                if link.info and not answer.future.done():
                    self.open(answer, AskStatus(0, with_metrics), link=link)
                    await asyncio.wait([answer.future], timeout=_STATUS_WAIT_S)
            return await answer.result(Status)
        finally:
            self.abort_all(answer)

    async def load_adapter(self, name: str, upload: Upload, replace: bool) -> None:
        await self._ask(LoadAdapter(0, name, upload, replace), AdapterNames)

    async def unload_adapter(self, name: str) -> None:
        losses = self._losses
        try:
            await self._ask(UnloadAdapter(0, name), AdapterNames)
        except UnknownModelError:
            if self._losses == losses:  # otherwise it may have been asked again after it was done
                raise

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

    async def _ask(self, request: Request, expected: type[T]) -> T:
        self.open(answer := _Answer(self.loop.create_future()), request)
        try:
            return await answer.result(expected)
        finally:
            self.abort_all(answer)

    def close(self, reason: str = "the client was closed") -> None:
        if not self._closed_because:
            self._closed_because = reason
            for link in self._links:
                link.close()
            for request in list(self._requests.values()):
                self._fail(request, ErrorInfo("unavailable", reason))
            self._note_loss([], reason)

    def open(
        self,
        receiver: Receiver,
        message: Request,
        shared: SharedOptions | None = None,
        link: TokenizerLink | None = None,
    ) -> int:
        """Gives the request its id and sends it. Its updates go to `receiver`."""
        if not receiver.open_ids:  # a call that has begun can wait for a tokenizer
            self.require_serving()
        message.id = request_id = next(self._ids)
        request = open_request(message, receiver, shared)
        try:
            frame = codec.encode(message)
            _checker.decode(frame)  # the tokenizer drops what it cannot decode, and could not tell us
        except codec.FrameError as error:
            raise RequestError(f"the request cannot be sent: {error}") from None
        if self.info:
            (link or self._choose()).open(request, frame)
        else:
            self._recovery.add(request, f"the deployment is not serving: {self._links[0].trouble}")
        request.compact()
        self._requests[request_id] = request
        receiver.open_ids.add(request_id)
        if shared:
            shared.users += 1
        return request_id

    def share(self, options: Options) -> SharedOptions:
        """Lets requests refer to options, which may be far larger than a prompt. Call `unshare` after the last."""
        return SharedOptions(next(self._ids), options)

    def unshare(self, shared: SharedOptions) -> None:
        shared.users -= 1
        if not shared.users:
            for link in self._links:
                link.unshare(shared)

    def abort_all(self, receiver: Receiver, error: ErrorInfo | None = None) -> None:
        for request_id in list(receiver.open_ids):
            for link in self._links:
                if link.requests.pop(request_id, None):
                    link.send(Abort(request_id, error))
            self._forget(self._requests[request_id])

    def count_failure(self, kind: str) -> None:
        """Adds a failure that no tokenizer saw to the totals of one, as soon as one is serving."""
        self._uncounted_failures[kind] += 1
        self._send_failure_counts()

    def _send_failure_counts(self) -> None:
        if self.info and self._uncounted_failures:
            self._choose().send(CountFailures(dict(self._uncounted_failures)))
            self._uncounted_failures.clear()

    def _choose(self) -> TokenizerLink:
        """A frozen tokenizer ends no request, so it soon has the most, and gets no more."""
        if len(links := self._links) == 1:
            return links[0]
        self._turn = turn = (self._turn + 1) % len(links)
        return min(links[turn:] + links[:turn], key=lambda link: (not link.info, link.draining, len(link.requests)))

    def _route(self, link: TokenizerLink, updates: list[Update]) -> None:
        requests = link.requests
        for update in updates:
            if request := requests.get(update.id):
                if type(update) in _ENDINGS:
                    del requests[update.id]
                    if isinstance(update, Failed) and self._try_another(request, link, update.error):
                        continue
                    self._forget(request)
                request.take(update)

    def _try_another(self, request: OpenRequest, link: TokenizerLink, error: ErrorInfo) -> bool:
        """Moves a request that a stopping tokenizer has refused, unless all are stopping."""
        if error.reason != STOPPING:
            return False
        link.draining = True
        if (other := self._choose()).draining or not other.info:
            return False
        self._recovery.add(request, STOPPING)
        return True

    def _forget(self, request: OpenRequest) -> None:
        del self._requests[request.id]
        self._recovery.remove(request)
        request.receiver.open_ids.discard(request.id)
        if request.shared:
            self.unshare(request.shared)

    def _fail(self, request: OpenRequest, error: ErrorInfo) -> None:
        self._forget(request)
        request.receiver.deliver(Failed(request.id, error))

    def _note_info(self, info: ModelInfo) -> None:
        if all(link.info for link in self._links):
            self._served.set()
        elif self.info is None:
            self.loop.call_later(_OTHERS_WAIT_S, lambda: self._served.set() if self.info else None)
        self.info = info
        self._recovery.note_ready()
        self._send_failure_counts()
        self._on_change()

    def _note_loss(self, requests: list[OpenRequest], reason: str) -> None:
        self._losses += 1
        if not any(link.info for link in self._links):
            self.info = None
            self._served.clear()
        for request in requests:
            self._recovery.note_loss(request, reason)
        self._on_change()
