"""Where stored responses are kept: the interface, and a store in the gateway's own memory."""

import asyncio
import math
from typing import Protocol

from octavo.protocol.messages.gateways import Record
from octavo.services.serving.responses.records import Records


class ResponseStore(Protocol):
    async def put(self, key: str, record: Record) -> bool:
        """Keeps a record under a new key, and returns whether it could."""

    async def get(self, key: str, with_input: bool = True, with_fields: bool = True) -> Record | None:
        """Finds a record, and renews its lifetime. A part that is not asked for is empty."""

    async def delete(self, key: str) -> bool:
        """Forgets a record, and returns whether there was one."""


class MemoryStore:
    def __init__(self, max_bytes: int, lifetime_s: float) -> None:
        self._records = Records(max_bytes, lifetime_s)
        self._timer: asyncio.TimerHandle | None = None

    @property
    def size_bytes(self) -> int:
        return self._records.size_bytes

    async def put(self, key: str, record: Record) -> bool:
        is_kept = self._records.put(key, record)
        self._expire()
        return is_kept

    async def get(self, key: str, with_input: bool = True, with_fields: bool = True) -> Record | None:
        return self._records.get(key, with_input, with_fields)

    async def delete(self, key: str) -> bool:
        return self._records.delete(key)

    def _expire(self) -> None:
        """Sets a timer for the next record that is due, so that an idle server forgets it too."""
        if self._timer:
            self._timer.cancel()
        if (wait_s := self._records.expire()) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._expire)
