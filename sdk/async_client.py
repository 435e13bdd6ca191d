"""The asyncio client. The blocking client runs one of these on a thread."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from octavo.protocol.actor import RunFolder
from octavo.protocol.client import keywords as arguments
from octavo.protocol.client.connection import Connection, RequestGroup
from octavo.protocol.client.keywords import Keywords, Prompt, ScoreKeywords
from octavo.protocol.client.uploads import Weights, stage_weights, staged
from octavo.protocol.config import deployments
from octavo.protocol.config.deployments import Deployment
from octavo.protocol.errors import RequestError, field_names
from octavo.protocol.messages.adapters import Upload
from octavo.protocol.messages.requests import Delta
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.results import Piece, Result, Score, make_piece, make_result, make_score

_CONNECT_TIMEOUT_S = 30


def _close_soon(connection: Connection) -> None:
    """Closes a client that was garbage-collected, from any thread. Its loop would keep its sockets for ever."""
    with contextlib.suppress(RuntimeError):  # the loop is closed
        connection.loop.call_soon_threadsafe(connection.close)


def _check_types(**arguments: tuple[object, type]) -> None:
    for field, (value, wanted) in arguments.items():
        if not isinstance(value, wanted):
            raise RequestError(f"must be a {wanted.__name__}, not {type(value).__name__}", field)


class AsyncClient:
    """A client for one event loop. Get it from `octavo.serve_async` or `octavo.connect_async`."""

    def __init__(self, deployment: Deployment, stops_on_exit: bool) -> None:
        self.name, self.url, self.grpc_address = deployment.name, deployment.url, deployment.grpc_address
        self._deployment, self._stops_on_exit = deployment, stops_on_exit
        shared_folder = RunFolder(Path(deployment.shared_folder or deployment.folder))
        self._connection = Connection(shared_folder.address("tokenizer"), "sdk")
        self._store = AdapterStore(shared_folder.path)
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
        """Generates `num_return_sequences` results for each prompt, and returns them in the prompts' order."""
        options, listed = arguments.make_options(keywords), arguments.make_prompts(prompts, keywords)
        async with self._group(keywords, len(listed)) as (group, upload):
            answers = await group.gather(listed, options, upload)
        return [make_result(delta, finished) for choices, finished in answers for delta in choices]

    async def stream(self, prompt: Prompt, **keywords: Unpack[Keywords]) -> AsyncGenerator[Piece, None]:
        """Yields the answer in pieces. Closing the generator, or cancelling its task, aborts the request."""
        options = arguments.make_options(keywords)
        if options.prompt_logprobs:
            raise RequestError("is available from generate, and not in a stream", "prompt_logprobs")
        async with self._group(keywords) as (group, upload):
            group.submit(arguments.make_prompt(prompt, keywords), options, True, upload)
            async for updates in group:
                for update in updates:
                    if isinstance(update, Delta):
                        yield make_piece(update)

    async def score(
        self, prompt: Prompt, continuations: str | Sequence[str | Sequence[int]], **keywords: Unpack[ScoreKeywords]
    ) -> list[Score]:
        """Scores each continuation of the prompt, in order. They share the prompt's KV cache."""
        each = arguments.make_score_options(continuations, keywords)
        async with self._group(keywords, len(each)) as (group, upload):
            answers = await group.gather([arguments.make_prompt(prompt, keywords)] * len(each), each, upload)
        return [make_score(delta, finished) for [delta], finished in answers]

    async def load_adapter(self, name: str, weights: Weights, *, replace: bool = False) -> None:
        """Loads a LoRA adapter, and returns once it is ready. Running requests keep the weights that they have."""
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
        """Returns what the `/status` route does."""
        return (await self._connection.status()).as_json()

    async def close(self) -> None:
        """Aborts this client's requests, and leaves the deployment running."""
        self._connection.close()

    async def stop(self, *, drain: bool = True) -> None:
        """Stops the deployment, once other clients' requests have ended, and returns when its processes are gone."""
        await self.close()
        await asyncio.to_thread(deployments.stop_deployment, self._deployment, drain)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await (self.stop() if self._stops_on_exit else self.close())

    async def _wait_until_serving(self) -> None:
        """Waits for as long as the deployment is loading, and for a short while after it reports ready."""
        waited_s = 0
        while not await self._connection.wait_until_serving(1):
            now = await asyncio.to_thread(deployments.find_deployment, self.name)
            waited_s += now.ready
            if now.folder != self._deployment.folder or waited_s > _CONNECT_TIMEOUT_S:
                self._connection.require_serving()
        info = self._connection.require_serving()
        self.model, self.max_length = info.model, info.max_length
        self.vocab_size, self.has_chat_template = info.vocab_size, info.has_chat_template

    @contextlib.asynccontextmanager
    async def _group(
        self, keywords: Keywords | ScoreKeywords, prompts: int = 1
    ) -> AsyncIterator[tuple[RequestGroup, Upload | None]]:
        weights = keywords.get("adapter_weights")
        stage = None if weights is None else partial(stage_weights, weights=weights)
        with field_names({"weights": "adapter_weights"}):
            async with staged(self._store, stage) if stage else contextlib.nullcontext() as upload:
                with RequestGroup(self._connection, prompts) as group:
                    yield group, upload
