"""One model of a deployment, as a client sees it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from octavo.protocol.actor import RunFolder
from octavo.protocol.client.connection import Connection
from octavo.protocol.client.supervisor import SupervisorClient
from octavo.protocol.errors import STOPPING, ErrorInfo, OverloadedError, UnavailableError
from octavo.protocol.messages.control import Load, Status
from octavo.protocol.messages.models import HoldModel, ModelEntry
from octavo.protocol.messages.requests import ModelInfo
from octavo.protocol.storage.adapter_store import AdapterStore

STATUS_TIMEOUT_S = 5
# How long a new connection to a model that is ready may take to open.
_HANDSHAKE_TIMEOUT_S = 5
# A model's last answers may still be on their way when the news of its end arrives.
_LAST_ANSWERS_S = 2


@dataclass
class ClientContext:
    """What the connections of one client have in common."""

    name: str
    supervisor: Callable[[], SupervisorClient]
    on_change: Callable[[], None]
    max_unread_tokens: float
    # The folder of the sockets and the adapters, where each part is a service of its own.
    shared_folder: Path | None
    draining: bool = False
    closed_because: str = ""


class ModelClient:
    """A base model and its LoRA adapters, behind a connection to the model's own tokenizers. Use it inside `hold`."""

    def __init__(self, entry: ModelEntry, context: ClientContext) -> None:
        self.name, self.entry, self._context = entry.name, entry, context
        self.settings = RunFolder(Path(entry.folder)).read_settings()
        self._folder = RunFolder(context.shared_folder or Path(entry.folder))
        self.store = AdapterStore(self._folder.path)
        # It outlasts the model's processes.
        self.last_info: ModelInfo | None = None
        self._connection: Connection | None = None
        self._is_new, self.is_removed = True, False
        # All of this client's open requests share one hold.
        self._hold: tuple[HoldModel, asyncio.Future[ErrorInfo | None]] | None = None
        self._holders = 0

    @property
    def connection(self) -> Connection:
        """The connection to the tokenizers. It is opened on first use, and anew each time that the model loads."""
        if self._connection is None:
            context, self._is_new = self._context, True
            self._connection = Connection(self._folder, self.settings, context.name, self._note_change)
            self._connection.max_unread_tokens, self._connection.draining = context.max_unread_tokens, context.draining
            if reason := context.closed_because or self._why_no_processes():
                self._connection.close(reason)
        return self._connection

    @property
    def info(self) -> ModelInfo:
        """The model's limits and abilities. It raises `UnavailableError` unless the model is serving."""
        return self.connection.require_serving()

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        """Keeps the model loaded during the block, and first loads it if it loads on demand."""
        if self.entry.state == "draining":
            raise UnavailableError(f"{self.name!r} is being unloaded")
        self._holders += 1
        try:
            if self.settings.on_demand:
                await self._wait_until_held()
            await self.wait_for_handshake()
            yield
        finally:
            self._holders -= 1
            if not self._holders and self._hold:
                self._context.supervisor().release(self._hold[0])
                self._hold = None

    async def wait_for_handshake(self) -> None:
        connection = self.connection
        if self._is_new and self.entry.state == "ready":
            await connection.wait_until_serving(_HANDSHAKE_TIMEOUT_S)
            self._is_new &= connection is not self._connection

    async def status(self, with_metrics: bool = False) -> Status:
        """Asks the tokenizer and the scheduler. If either fails to answer, the status shows no replicas."""
        try:
            async with asyncio.timeout(STATUS_TIMEOUT_S):
                await self.wait_for_handshake()
                return await self.connection.status(with_metrics)
        except (UnavailableError, TimeoutError):
            return Status(0, Load())

    def update(self, entry: ModelEntry) -> None:
        before, self.entry = (self.entry.loads, self._why_no_processes()), entry
        if before != (entry.loads, self._why_no_processes()):
            self._drop_connection()

    def remove(self) -> None:
        self.is_removed = True
        self._drop_connection()

    def close(self) -> None:
        if self._connection:
            self._connection.close(self._context.closed_because)

    async def _wait_until_held(self) -> None:
        if self._context.draining or self._context.closed_because:
            raise UnavailableError(self._context.closed_because or STOPPING)
        if self.entry.state != "ready" and self._holders > (limit := self.settings.max_waiting):
            raise OverloadedError(f"{limit} requests are waiting for {self.name!r} to load (--max-waiting)")
        supervisor, earlier = self._context.supervisor(), self._hold
        # A hold that was refused, or whose model has since failed, is no hold.
        if earlier is None or (earlier[1].done() and (earlier[1].result() or self.entry.state != "ready")):
            self._hold = (hold := HoldModel(0, self.name)), supervisor.send(hold)
            if earlier:
                supervisor.release(earlier[0])
        assert self._hold
        if not (reply := self._hold[1]).done():
            await asyncio.wait([reply], timeout=self.settings.recovery_timeout_s)
        if not reply.done():
            wait = f"{self.settings.recovery_timeout_s:g} s (--recovery-timeout-s)"
            raise UnavailableError(f"{self.name!r} has not loaded within {wait}")
        if error := reply.result():
            raise error.exception()

    def _why_no_processes(self) -> str:
        if self.is_removed:
            return f"{self.name!r} was unloaded"
        if self.entry.state == "failed":
            return f"{self.name!r} is not running: {self.entry.error}"
        return f"{self.name!r} is not loaded" if self.entry.state == "unloaded" else ""

    def _drop_connection(self) -> None:
        if (old := self._connection) is None:
            return
        self._connection, reason = None, self._why_no_processes() or f"{self.name!r} was loaded again"
        if old.idle:
            old.close(reason)
        else:
            old.loop.call_later(_LAST_ANSWERS_S, old.close, reason)

    def _note_change(self) -> None:
        if self._connection and self._connection.info:
            self.last_info, self._is_new = self._connection.info, False
        self._context.on_change()
