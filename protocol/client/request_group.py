"""The requests of one API call, which share a `Connection` with those of other calls."""

import asyncio
import itertools
import secrets
from array import array
from collections import deque
from collections.abc import Awaitable, Iterable, Sequence
from typing import Self, TypeAlias

from msgspec.structs import replace

from octavo.protocol.client.connection import Connection
from octavo.protocol.client.images.local import with_local_images
from octavo.protocol.client.long_prompts import without_middle
from octavo.protocol.client.tokenizers.open_request import SharedOptions
from octavo.protocol.errors import STOPPING, ErrorInfo, UnavailableError, check_integer
from octavo.protocol.logs import TRACE, Trace, loggable_reason
from octavo.protocol.messages.adapters import Upload
from octavo.protocol.messages.pooling import Pool
from octavo.protocol.messages.requests import (
    Accepted,
    Chat,
    Delta,
    Failed,
    Finished,
    Generate,
    ModelInfo,
    Options,
    Transcribe,
    Update,
)
from octavo.protocol.time_slices import TimeSlice
from octavo.protocol.tracing import current_span

# Enough to keep a tokenizer full. A longer list of prompts is fed in, and its images are read, as answers come back.
_MAX_OPEN_PROMPTS, _MAX_OPEN_IMAGE_PROMPTS = 1024, 128

Prompt: TypeAlias = "str | list[int] | array[int] | Chat"


class RequestGroup:
    """The requests of one API call, and the updates that they receive. Read those with `async for`.

    Leaving the block aborts the open requests. If the call has several `prompts`, an error gives the prompt's index.
    """

    def __init__(self, connection: Connection, prompts: int = 1, reply_id: str = "") -> None:
        self._trace = TRACE.get(Trace(""))
        self._trace.request_id = self._trace.request_id or secrets.token_hex(16)
        self._trace.reply_id, self._call_id = reply_id, secrets.randbits(63)
        self._parent_span = current_span()
        self.open_ids: set[int] = set()
        self._connection = connection
        self._updates: list[Update] = []
        self._info: ModelInfo | None = None
        self._several = prompts > 1
        self.indices: dict[int, int] = {}  # each request's position in the call, by its id
        self._failure: ErrorInfo | None = None
        self._streams = self._waiting = False
        self._unread_tokens = self._accepted = 0
        # Set while the reader waits for an update.
        self._arrival: asyncio.Future[None] | None = None
        self._last_options: Options | None = None
        self._shared: SharedOptions | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.abort_all(self)
        self._unshare()

    def _unshare(self) -> None:
        if self._shared is not None:
            self._connection.unshare(self._shared)
        self._last_options = self._shared = None

    @property
    def info(self) -> ModelInfo:
        """A call that has open requests goes on while they wait for a tokenizer."""
        if not (self._info and self.open_ids):
            self._info = self._connection.require_serving()
        return self._info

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
        elif self._shared is None:
            self._shared = self._connection.share(options)
        sent, shared_id = (Options(), self._shared.id) if self._shared else (options, None)
        kept, omitted_tokens = without_middle(prompt, self.info.max_length)
        request = Generate(0, kept, sent, stream, upload, self._trace.request_id, shared_options=shared_id)
        request.reply_id, request.omitted_tokens, request.call_id = self._trace.reply_id, omitted_tokens, self._call_id
        self._streams, request.parent_span = stream, self._parent_span
        request_id = self._connection.open(self, request, self._shared)
        self._last_options = options
        self.indices[request_id] = len(self.indices)
        return request_id

    def submit_whole(self, request: Pool | Transcribe) -> None:
        request.label, request.reply_id = self._trace.request_id, self._trace.reply_id
        request.parent_span = self._parent_span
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
            if self._streams and not self._waiting:  # a reader that is waiting for its turn has not fallen behind
                self._count_unread(update)
            self._updates.append(update)
        elif isinstance(update, Failed):
            self._fail(update, counted=from_tokenizer)
        else:
            self._accepted += type(update) is Accepted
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
            self._connection.abort_all(self, error)
            self._fail(Failed(delta.id, error), counted=True)

    async def gather(
        self, prompts: Sequence[Prompt], options: Options | list[Options], upload: Upload | None = None
    ) -> list[tuple[list[Delta], Finished]]:
        """Submits any number of prompts, with options for all or for each, and returns their whole choices in order."""
        window = min(_MAX_OPEN_PROMPTS * self._connection.tokenizers, self.info.max_waiting)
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
