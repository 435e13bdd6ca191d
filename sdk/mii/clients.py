"""MII's client and its pipeline. Both are an Octavo client under other names."""

import asyncio
import queue
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from octavo.client import Client
from octavo.mii.launched import Peers
from octavo.protocol.actor import RunFolder
from octavo.protocol.client.connection import Connection
from octavo.protocol.client.mii import Call, Response, Responses
from octavo.protocol.errors import ServingError

T = TypeVar("T")


class MIIClient:
    """MII's client, which threads may share. Get it from `mii.serve` or `mii.client`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._rules = RunFolder(Path(client._inner._deployment.folder)).read_settings().mii
        self.deployment_name, self.url = client.name, client.url

    async def _run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        async with self._client._inner._hold() as model:
            return await work(model.connection)

    def generate(
        self, prompts: str | list[str], streaming_fn: Callable[[list[Response]], object] | None = None, **keywords: Any
    ) -> Responses | None:
        call = Call(prompts, keywords, self._rules)
        if streaming_fn is None:
            return self._client._call(self._run(call.generate))
        if len(call.prompts) != 1:
            raise RuntimeError("MII client streaming only supports a single prompt input.")
        # The callback runs on the caller's thread, so that a slow one holds up no other request.
        arrivals: queue.SimpleQueue[list[Response] | None] = queue.SimpleQueue()
        future = self._client._start(self._run(lambda connection: call.stream(connection, arrivals.put)))
        future.add_done_callback(lambda _: arrivals.put(None))
        try:
            while (responses := arrivals.get()) is not None:
                for response in responses:
                    streaming_fn([response])
            return future.result()
        finally:
            future.cancel()

    __call__ = generate

    def terminate_server(self) -> None:
        """Returns once the deployment's processes are gone."""
        self._client.stop()

    async def terminate_async(self) -> None:
        await asyncio.to_thread(self.terminate_server)


class MIIPipeline:
    """MII's pipeline, from `mii.pipeline`. Its deployment ends with `destroy`, or with this process."""

    def __init__(self, client: Client | None, peers: Peers | None) -> None:
        """Under a launcher only rank 0 has a client, and `peers` carry its answers if the others want them."""
        self._client, self._peers = MIIClient(client) if client else None, peers
        self._destroyed = False

    def __call__(self, prompts: str | list[str], **keywords: Any) -> Responses:
        if self._destroyed:
            raise RuntimeError("the pipeline has been destroyed, and cannot be used again")
        if self._client is None:
            return self._peers.receive() if self._peers else Responses()
        try:
            responses = self._client.generate(prompts, None, **keywords)
        except ServingError as error:
            if self._peers:
                self._peers.send(error.info())
            raise
        assert responses is not None
        if self._peers:
            self._peers.send(responses)
        return responses

    def destroy(self) -> None:
        if self._client and not self._destroyed:
            self._client.terminate_server()
        self._destroyed = True
