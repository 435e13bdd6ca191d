"""The blocking client. Any number of threads may share one."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from octavo.async_client import AsyncClient
from octavo.protocol.client.keywords import Keywords, Prompt
from octavo.protocol.errors import UnavailableError
from octavo.results import Piece

P = ParamSpec("P")
T = TypeVar("T")
Call = Coroutine[Any, Any, T]


@functools.cache
def _background_loop(pid: int) -> asyncio.AbstractEventLoop:
    """The loop that runs all of a process's clients. A forked child inherits no thread, so it gets its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="octavo-client", daemon=True).start()
    return loop


async def _next_piece(pieces: AsyncGenerator[Piece, None]) -> Piece | None:
    return await anext(pieces, None)


def _blocking(method: Callable[Concatenate[AsyncClient, P], Call[T]]) -> Callable[Concatenate["Client", P], T]:
    """The blocking form of a method of `AsyncClient`, with its signature and its docstring."""

    @functools.wraps(method)
    def call(self: "Client", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return self._call(method(self._inner, *arguments, **keywords))

    return call


class Client:
    """A blocking client with the methods of `AsyncClient`. Get it from `octavo.serve` or `octavo.connect`."""

    def __init__(self, opening: Call[AsyncClient]) -> None:
        self._pid = os.getpid()
        self._loop = _background_loop(self._pid)
        self._inner = inner = self._call(opening)
        self.name, self.url, self.model = inner.name, inner.url, inner.model
        self.grpc_address = inner.grpc_address

    @property
    def max_length(self) -> int:
        return self._inner.max_length

    @property
    def vocab_size(self) -> int:
        return self._inner.vocab_size

    @property
    def has_chat_template(self) -> bool:
        return self._inner.has_chat_template

    @property
    def takes_images(self) -> bool:
        return self._inner.takes_images

    generate = _blocking(AsyncClient.generate)
    score = _blocking(AsyncClient.score)
    embed = _blocking(AsyncClient.embed)
    rerank = _blocking(AsyncClient.rerank)
    classify = _blocking(AsyncClient.classify)
    transcribe = _blocking(AsyncClient.transcribe)
    load_adapter = _blocking(AsyncClient.load_adapter)
    unload_adapter = _blocking(AsyncClient.unload_adapter)
    adapters = _blocking(AsyncClient.adapters)
    load_model = _blocking(AsyncClient.load_model)
    unload_model = _blocking(AsyncClient.unload_model)
    models = _blocking(AsyncClient.models)
    status = _blocking(AsyncClient.status)
    close = _blocking(AsyncClient.close)
    stop = _blocking(AsyncClient.stop)

    def stream(self, prompt: Prompt, **keywords: Unpack[Keywords]) -> Generator[Piece, None, None]:
        """Yields the answer in pieces. Closing the generator, or dropping it, aborts the request."""
        # An async generator that is dropped is closed by the loop that ran it, which is what aborts the request.
        pieces = self._inner.stream(prompt, **keywords)
        while piece := self._call(_next_piece(pieces)):
            yield piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._call(self._inner.__aexit__())

    def _start(self, coroutine: Call[T]) -> Future[T]:
        if os.getpid() != self._pid:
            coroutine.close()
            raise UnavailableError(f"a client does not survive a fork; call octavo.connect({self.name!r}) in the child")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _call(self, coroutine: Call[T]) -> T:
        future = self._start(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the request
