"""The asyncio client. The blocking client runs one of these on a thread."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from octavo.protocol.actor import RunFolder
from octavo.protocol.client import keywords as arguments
from octavo.protocol.client import pooling_keywords as pooling
from octavo.protocol.client import speech
from octavo.protocol.client.images.local import with_local_images
from octavo.protocol.client.keywords import Keywords, Prompt, ScoreKeywords
from octavo.protocol.client.model import STATUS_TIMEOUT_S, ModelClient
from octavo.protocol.client.models import ModelSet, describe_model
from octavo.protocol.client.pooling_keywords import ClassifyKeywords, EmbedKeywords, Input, RerankKeywords
from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.client.speech import Audio, TranscribeKeywords, Transcript
from octavo.protocol.client.uploads import Weights, stage_weights, staged
from octavo.protocol.config import deployments
from octavo.protocol.config.deployments import Deployment
from octavo.protocol.config.file import resolve_paths, without_paths
from octavo.protocol.errors import RequestError, UnavailableError, field_names, indexed_field_names
from octavo.protocol.messages.adapters import Upload
from octavo.protocol.messages.control import Status
from octavo.protocol.messages.models import LoadModel, UnloadModel
from octavo.protocol.messages.pooling import PoolingInfo, Task, wrong_task
from octavo.protocol.messages.requests import Delta, ModelInfo
from octavo.protocol.storage.audio_uploads import audio_upload
from octavo.results import (
    Classification,
    Piece,
    Ranking,
    Result,
    Score,
    make_classifications,
    make_piece,
    make_rankings,
    make_result,
    make_score,
)

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_CONNECT_TIMEOUT_S = 30
_POLL_S = 0.1


def _close_soon(loop: asyncio.AbstractEventLoop, models: ModelSet[ModelClient]) -> None:
    """Closes a client that was garbage-collected, from any thread. Its loop would keep its sockets for ever."""
    with contextlib.suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(models.close)


def _has_files(folder: RunFolder) -> bool:
    """Whether a deployment that is starting has written down which models it has."""
    if folder.models_file.exists():
        return True
    return folder.settings_file.exists() and not (folder.read_settings().models or folder.read_settings().on_demand)


def _check_types(**arguments: tuple[object, type]) -> None:
    for field, (value, wanted) in arguments.items():
        if not isinstance(value, wanted):
            raise RequestError(f"must be a {wanted.__name__}, not {type(value).__name__}", field)


class AsyncClient:
    """A client for one event loop. Get it from `octavo.serve_async` or `octavo.connect_async`."""

    def __init__(self, deployment: Deployment, stops_on_exit: bool, model: str | None) -> None:
        self.name, self.url, self.grpc_address = deployment.name, deployment.url, deployment.grpc_address
        self._deployment, self._stops_on_exit = deployment, stops_on_exit
        shared_folder = Path(deployment.shared_folder) if deployment.shared_folder else None
        self._models = models = ModelSet(ModelClient, Path(deployment.folder), shared_folder, "sdk")
        if (
            own := next(iter(models.models), None) if model is None else models.get(model)
        ) is None and model is not None:
            raise models.unknown(model)
        self.model = own.name if own else ""
        self._info: ModelInfo | None = None
        weakref.finalize(self, _close_soon, asyncio.get_running_loop(), models).atexit = False

    # These four are known once the model has loaded.
    @property
    def max_length(self) -> int:
        return self._info.max_length if self._info else 0

    @property
    def vocab_size(self) -> int:
        return self._info.vocab_size if self._info else 0

    @property
    def has_chat_template(self) -> bool:
        return self._info is not None and self._info.has_chat_template

    @property
    def takes_images(self) -> bool:
        return self._info is not None and self._info.takes_images

    @classmethod
    async def _open(
        cls, deployment: Deployment, stops_on_exit: bool, model: str | None = None, wait: bool = True
    ) -> Self:
        while not _has_files(RunFolder(Path(deployment.folder))):
            await asyncio.sleep(_POLL_S)
            deployment = await asyncio.to_thread(deployments.find_deployment, deployment.name)
        client = cls(deployment, stops_on_exit, model)
        # Unless it was named, a model that is not running must not keep the client from the deployment's others.
        own = client._models.get(client.model)
        try:
            if wait and own and (model is not None or own.entry.state in ("loading", "ready")):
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
            group.submit(
                await with_local_images(arguments.make_prompt(prompt, keywords), group.info), options, True, upload
            )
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

    async def embed(self, inputs: Input | Sequence[Input], **keywords: Unpack[EmbedKeywords]) -> "NDArray[np.float32]":
        """Returns a matrix with a row for each input, which is a text or a list of token ids."""
        import numpy as np

        values, info = await self._pool("embed", inputs, keywords, "inputs")
        return np.frombuffer(values, np.float32).reshape(-1, int(keywords.get("dimensions") or info.width))

    async def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, **keywords: Unpack[RerankKeywords]
    ) -> list[Ranking]:
        """Scores each document against the query, and returns the best `top_n`, or all of them, best first."""
        _check_types(query=(query, str))
        if not isinstance(listed := arguments.plain(documents), list | tuple):
            raise RequestError("must be a list of strings", "documents")
        _check_types(**{f"documents[{index}]": (one, str) for index, one in enumerate(listed)})
        if top_n is not None and not (type(top_n := arguments.plain(top_n)) is int and top_n > 0):
            raise RequestError("must be a positive integer", "top_n")
        values, _ = await self._pool("score", listed, keywords, "documents", str(query))
        return make_rankings(values, listed)[:top_n]

    async def classify(
        self, inputs: Input | Sequence[Input | tuple[str, str]], **keywords: Unpack[ClassifyKeywords]
    ) -> list[Classification]:
        """Labels each input, which is a text, a pair of texts or a list of token ids."""
        values, info = await self._pool("classify", inputs, keywords, "inputs")
        return make_classifications(values, info.labels)

    async def transcribe(self, audio: Audio, **keywords: Unpack[TranscribeKeywords]) -> Transcript:
        """Writes down the speech in a sound file, which is given by its path, as bytes, or open."""
        request = speech.make_request(keywords)
        with field_names({"file": "audio"}), audio_upload(self._models.shared_folder) as upload:
            await speech.copy_audio(audio, upload)
            async with self._hold() as model:
                with speech.transcribe(model.connection, request, upload) as group:
                    return await speech.whole_transcript(group)

    async def load_adapter(self, name: str, weights: Weights, *, replace: bool = False) -> None:
        """Loads a LoRA adapter, and returns once it is ready. Running requests keep the weights that they have."""
        _check_types(name=(name, str), replace=(replace, bool))
        async with self._hold() as model:
            model.connection.require_serving()
            async with staged(model.store, partial(stage_weights, weights=weights)) as upload:
                await model.connection.load_adapter(name, upload, replace)

    async def unload_adapter(self, name: str) -> None:
        _check_types(name=(name, str))
        async with self._hold() as model:
            await model.connection.unload_adapter(name)

    async def adapters(self) -> list[str]:
        async with self._hold() as model:
            return await model.connection.adapters()

    async def load_model(self, /, model: str | os.PathLike[str], **settings: Any) -> None:
        """Adds a model to the deployment, and returns once it is ready, or with `lazy` once it has been found."""
        given = without_paths(settings | {"model": model})
        name = given.pop("served_model_name", None) or given["model"]
        _check_types(model=(given["model"], str), served_model_name=(name, str))
        given = {key: resolve_paths(key, value, Path.cwd()) for key, value in given.items()}
        if given["model"] == name:  # it may be the name of a table, which has the model's source
            del given["model"]
        await self._models.change(LoadModel(0, name, given))

    async def unload_model(self, name: str, *, drain: bool = True) -> None:
        """Removes a model, once its open requests have ended, and returns when its processes are gone."""
        _check_types(name=(name, str), drain=(drain, bool))
        await self._models.change(UnloadModel(0, name, drain))

    async def models(self) -> list[dict[str, Any]]:
        """Returns the state and the load of each model in the deployment."""
        return [describe_model(*pair) for pair in await self._statuses()]

    async def status(self) -> dict[str, Any]:
        """Returns what the `/status` route does."""
        self._models.refresh()
        if not self._models.is_single:
            return self._models.describe(await self._statuses())
        await self._models.default.wait_for_handshake()
        return (await self._models.default.connection.status()).as_json()

    async def close(self) -> None:
        """Aborts this client's requests, and leaves the deployment running."""
        self._models.close()

    async def stop(self, *, drain: bool = True) -> None:
        """Stops the deployment, once other clients' requests have ended, and returns when its processes are gone."""
        await self.close()
        await asyncio.to_thread(deployments.stop_deployment, self._deployment, drain)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await (self.stop() if self._stops_on_exit else self.close())

    async def _statuses(self) -> list[tuple[ModelClient, Status]]:
        if not await asyncio.to_thread(deployments.is_running, self._deployment):
            raise UnavailableError(f"the deployment {self.name!r} has stopped")
        self._models.refresh()
        if not self._models.is_listed:  # only its tokenizer can say how it is
            await self._models.default.connection.wait_until_serving(STATUS_TIMEOUT_S)
            self._models.default.connection.require_serving()
        return await self._models.statuses()

    async def _wait_until_serving(self) -> None:
        """Waits for as long as the deployment is loading, and for a short while after it reports ready."""
        waited_s = 0
        async with self._hold() as model:
            while model.entry.state in ("loading", "ready") and not await model.connection.wait_until_serving(1):
                now = await asyncio.to_thread(deployments.find_deployment, self.name)
                self._models.refresh()
                waited_s += now.ready and (model.entry.state == "ready" or not self._models.is_listed)
                if now.folder != self._deployment.folder or waited_s > _CONNECT_TIMEOUT_S or model.is_removed:
                    break
            self._info = model.info

    @contextlib.asynccontextmanager
    async def _hold(self) -> AsyncIterator[ModelClient]:
        """Gives this client's model, and keeps it loaded during the block."""
        if not ((model := self._models.get(self.model)) and model.connection.info and model.entry.state == "ready"):
            self._models.refresh()  # it may have been unloaded, or loaded again
            if (model := self._models.get(self.model)) is None:
                raise self._models.unknown(self.model)
        async with model.hold():
            self._info = model.connection.info or self._info
            yield model

    async def _pool(
        self, task: Task, inputs: object, keywords: Mapping[str, Any], argument: str, query: str | None = None
    ) -> tuple[bytearray, PoolingInfo]:
        """Returns all the rows, as float32. `argument` is the caller's name for the inputs."""
        async with self._hold() as model:
            info, values = model.info.pooling, bytearray()
            if reason := wrong_task(task, model.info.abilities):
                advice = "" if self._models.is_single else ". Choose another with `connect(name, model=...)`"
                raise RequestError(reason + advice, "model")
            with indexed_field_names({"input": argument}):
                listed, options = pooling.make_inputs(inputs, task), pooling.make_options(task, keywords)
                async for pooled in pooling.pool_in_parts(model.connection, task, listed, options, query):
                    values += pooled.values
        assert info
        return values, info

    @contextlib.asynccontextmanager
    async def _group(
        self, keywords: Keywords | ScoreKeywords, prompts: int = 1
    ) -> AsyncIterator[tuple[RequestGroup, Upload | None]]:
        weights = keywords.get("adapter_weights")
        stage = None if weights is None else partial(stage_weights, weights=weights)
        with field_names({"weights": "adapter_weights"}):
            async with (
                self._hold() as model,
                staged(model.store, stage) if stage else contextlib.nullcontext() as upload,
            ):
                with RequestGroup(model.connection, prompts) as group:
                    yield group, upload
