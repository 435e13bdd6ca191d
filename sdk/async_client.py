"""The asyncio client. The blocking client runs one of these on a thread."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from octavo.connection import Connection, Exchange
from octavo.keywords import SPELLING, Keywords, Prompt, make_options, make_prompt, make_prompts
from octavo.protocol import deployments
from octavo.protocol.actor import RunFolder
from octavo.protocol.adapter_store import AdapterStore
from octavo.protocol.adapters import Upload
from octavo.protocol.deployments import Deployment
from octavo.protocol.errors import RequestError, ServingError
from octavo.protocol.requests import Delta, Finished
from octavo.results import Piece, Result, make_piece, make_result
from octavo.uploads import Weights, stage_weights, staged

# Enough to keep the engine full. A longer list of prompts is fed in as answers come back.
_MOST_OPEN_PROMPTS = 1024
_CONNECT_TIMEOUT_S = 30


def _close_soon(connection: Connection) -> None:
    """For a client that was dropped unclosed, on whichever thread. Its loop would keep its sockets for ever."""
    with contextlib.suppress(RuntimeError):  # the loop is closed
        connection.loop.call_soon_threadsafe(connection.close)


def _check_types(**arguments: tuple[object, type]) -> None:
    for field, (value, wanted) in arguments.items():
        if not isinstance(value, wanted):
            raise RequestError(f"must be a {wanted.__name__}, not {type(value).__name__}", field)


class AsyncClient:
    """Get one from `octavo.serve_async` or `octavo.connect_async`. It belongs to the loop that made it."""

    def __init__(self, deployment: Deployment, stops_on_exit: bool) -> None:
        self.name, self.url, self.grpc_address = deployment.name, deployment.url, deployment.grpc_address
        self._deployment, self._stops_on_exit = deployment, stops_on_exit
        self._connection = Connection(RunFolder(Path(deployment.folder)).address("tokenizer"), "sdk")
        self._store = AdapterStore(Path(deployment.folder))
        self.model = ""
        self.max_length = self.vocab_size = 0
        self.has_chat_template = False
        weakref.finalize(self, _close_soon, self._connection).atexit = False

    @classmethod
    async def _open(cls, deployment: Deployment, stops_on_exit: bool) -> Self:
        client = cls(deployment, stops_on_exit)
        try:
            await client._wait_until_serving()
        except BaseException:
            await client.__aexit__()
            raise
        return client

    async def generate(self, prompts: Prompt | Sequence[Prompt], **keywords: Unpack[Keywords]) -> list[Result]:
        """Results come in prompt order, `num_return_sequences` of them for each prompt."""
        options, unsent = make_options(keywords), make_prompts(prompts)[::-1]
        window = min(_MOST_OPEN_PROMPTS, self._connection.require_serving().max_waiting)
        deltas: dict[int, list[Delta]] = {}
        endings: dict[int, Finished] = {}
        async with self._exchange(keywords, len(unsent)) as (exchange, upload):
            while unsent or not exchange.over:
                while unsent and len(exchange.open_ids) < window:
                    deltas[exchange.submit(unsent.pop(), options, False, upload)] = []
                for update in await exchange.receive():
                    if isinstance(update, Delta):
                        deltas[update.id].append(update)
                    elif isinstance(update, Finished):
                        endings[update.id] = update
        return [
            make_result(delta, endings[request_id])
            for request_id, choices in deltas.items()
            for delta in sorted(choices, key=lambda delta: delta.choice)
        ]

    async def stream(self, prompt: Prompt, **keywords: Unpack[Keywords]) -> AsyncGenerator[Piece, None]:
        """Closing the generator, or cancelling its task, aborts the request."""
        options = make_options(keywords)
        if options.prompt_logprobs:
            raise RequestError("is available from generate, and not in a stream", "prompt_logprobs")
        async with self._exchange(keywords) as (exchange, upload):
            exchange.submit(make_prompt(prompt), options, True, upload)
            while not exchange.over:
                for update in await exchange.receive():
                    if isinstance(update, Delta):
                        yield make_piece(update)

    async def load_adapter(self, name: str, weights: Weights, *, replace: bool = False) -> None:
        """Returns once the adapter is checked and ready. Requests that are running keep the weights that they have."""
        _check_types(name=(name, str), replace=(replace, bool))
        self._connection.require_serving()
        async with staged(self._store, partial(stage_weights, weights=weights)) as upload:
            await self._connection.load_adapter(name, upload, replace)

    async def unload_adapter(self, name: str) -> None:
        _check_types(name=(name, str))
        await self._connection.unload_adapter(name)

    async def adapters(self) -> list[str]:
        return await self._connection.adapters()

    async def status(self) -> dict[str, Any]:
        """The same as the `/status` route."""
        return (await self._connection.status()).as_json()

    async def close(self) -> None:
        """Aborts this client's requests, and leaves the deployment running."""
        self._connection.close()

    async def stop(self) -> None:
        """Stops the deployment, and returns once its processes are gone."""
        await self.close()
        await asyncio.to_thread(deployments.stop_deployment, self._deployment)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await (self.stop() if self._stops_on_exit else self.close())

    async def _wait_until_serving(self) -> None:
        """For as long as the deployment is loading, and for a short while once it says that it is ready."""
        waited_s = 0
        while not await self._connection.wait_until_serving(1):
            now = await asyncio.to_thread(deployments.find_deployment, self.name)
            waited_s += now.ready
            if now.folder != self._deployment.folder or waited_s > _CONNECT_TIMEOUT_S:
                self._connection.require_serving()
        serving = self._connection.require_serving()
        self.model, self.max_length = serving.model, serving.max_length
        self.vocab_size, self.has_chat_template = serving.vocab_size, serving.has_chat_template

    @contextlib.asynccontextmanager
    async def _exchange(self, keywords: Keywords, prompts: int = 1) -> AsyncIterator[tuple[Exchange, Upload | None]]:
        weights = keywords.get("adapter_weights")
        staging = (
            contextlib.nullcontext()
            if weights is None
            else staged(self._store, partial(stage_weights, weights=weights))
        )
        try:
            async with staging as upload:
                with Exchange(self._connection, prompts) as exchange:
                    yield exchange, upload
        except ServingError as error:
            raise error.respelled(SPELLING) from None
