"""Stored responses in one process's memory, within a size and a lifetime."""

import itertools
import math
import time
from collections import OrderedDict
from dataclasses import dataclass

from octavo.protocol.messages.gateways import Record

# About what Python needs for a record, for a piece that none held before, and for each use of a piece.
_RECORD_BYTES, _PIECE_BYTES, _USE_BYTES = 2048, 200, 8


@dataclass(slots=True)
class _Shared:
    piece: bytes
    uses: int = 0


class Records:
    """Forgets a record that is unused for `lifetime_s`, and the least recently used ones when it is full.

    Equal pieces are held once, since most agents send their whole history and all their tools with every turn.
    """

    def __init__(self, max_bytes: int, lifetime_s: float) -> None:
        self.size_bytes = 0
        self._max_bytes, self._lifetime_s = max_bytes, lifetime_s
        # Each record has the time at which it expires, and the first to expire comes first.
        self._records: OrderedDict[str, tuple[Record, float]] = OrderedDict()
        self._pieces: dict[bytes, _Shared] = {}

    def put(self, key: str, record: Record) -> bool:
        if _RECORD_BYTES + sum(len(piece) + _PIECE_BYTES + _USE_BYTES for piece in record.pieces()) > self._max_bytes:
            return False
        own_input, output = tuple(map(self._share, record.input)), tuple(map(self._share, record.output))
        fields = {name: self._share(piece) for name, piece in record.fields.items()}
        self._records[key] = Record(record.previous_id, own_input, output, fields), time.monotonic() + self._lifetime_s
        self.size_bytes += _RECORD_BYTES
        while self.size_bytes > self._max_bytes:
            self._forget(next(iter(self._records)))
        return True

    def get(self, key: str, with_input: bool, with_fields: bool) -> Record | None:
        if key not in self._records:
            return None
        record, _ = self._records.pop(key)
        self._records[key] = record, time.monotonic() + self._lifetime_s
        return record._replace(input=record.input if with_input else (), fields=record.fields if with_fields else {})

    def delete(self, key: str) -> bool:
        if is_kept := key in self._records:
            self._forget(key)
        return is_kept

    def expire(self) -> float:
        """Forgets the oldest record if it is due, and returns how long the next call can wait."""
        for key, (_, expires_s) in itertools.islice(self._records.items(), 1):
            if (wait_s := expires_s - time.monotonic()) <= 0:
                self._forget(key)
            return max(wait_s, 0)
        return math.inf

    def _share(self, piece: bytes) -> bytes:
        if (shared := self._pieces.get(piece)) is None:
            shared = self._pieces[piece] = _Shared(piece)
            self.size_bytes += len(piece) + _PIECE_BYTES
        shared.uses += 1
        self.size_bytes += _USE_BYTES
        return shared.piece

    def _forget(self, key: str) -> None:
        record, _ = self._records.pop(key)
        self.size_bytes -= _RECORD_BYTES
        for piece in record.pieces():
            shared = self._pieces[piece]
            shared.uses -= 1
            self.size_bytes -= _USE_BYTES
            if not shared.uses:
                del self._pieces[piece]
                self.size_bytes -= len(piece) + _PIECE_BYTES
