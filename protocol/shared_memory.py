"""Memory in which the gateways, or one model's tokenizers, show each other their load and their running totals.

The supervisor owns it, so it outlives any one of them. Each writes only its own region and takes no lock, so one that
dies or freezes holds up no other.
"""

import mmap
import os
import struct
import tempfile
import weakref
import zlib
from typing import Any, Generic, Literal, TypeVar, get_args

import msgspec

Gauge = Literal["http_connections", "grpc_connections", "tgi_requests", "dropped_frames"]
T = TypeVar("T", bound=msgspec.Struct)

# A region has the gauges, a count of the records written so far, and two slots that take the records by turns.
# Its pages take memory only once they are used.
_REGION_BYTES, _HEAD_BYTES = 1 << 22, 4096
_SLOT_BYTES = (_REGION_BYTES - _HEAD_BYTES) // 2
_GAUGES = get_args(Gauge)
# A record's length and checksum.
_RECORD_HEAD = struct.Struct("II")


class SharedFile:
    """The supervisor's hold on the memory. It has no name, so nothing can delete it or is left behind."""

    def __init__(self, processes: int) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("octavo")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, processes * _REGION_BYTES)


class SharedMemory:
    """One process's view of the memory. Without a descriptor, the process is alone in it."""

    def __init__(self, descriptor: int | None = None, number: int = 0) -> None:
        self._bytes = mmap.mmap(-1, _REGION_BYTES) if descriptor is None else mmap.mmap(descriptor, 0)
        self.number, self.processes = number, len(self._bytes) // _REGION_BYTES
        self._gauges = {name: self._column(index) for index, name in enumerate(_GAUGES)}
        self._written = self._column(len(_GAUGES))

    def gauge(self, name: Gauge) -> memoryview:
        """An integer for each process, by its number."""
        return self._gauges[name]

    def write(self, record: bytes) -> None:
        if _RECORD_HEAD.size + len(record) > _SLOT_BYTES:
            raise ValueError(f"the totals take {len(record)} bytes, and there is room for {_SLOT_BYTES}")
        written = self._written[self.number] + 1
        start, whole = _slot(self.number, written), _RECORD_HEAD.pack(len(record), zlib.crc32(record)) + record
        self._bytes[start : start + len(whole)] = whole
        self._written[self.number] = written

    def read(self, number: int) -> bytes:
        """The last whole record that a process wrote, or nothing."""
        while True:
            start = _slot(number, written := self._written[number])
            length, checksum = _RECORD_HEAD.unpack_from(self._bytes, start)
            start += _RECORD_HEAD.size
            record = self._bytes[start : start + min(length, _SLOT_BYTES)]
            # The checksum is for processors, such as Arm's, that let another core see writes out of order.
            if written == self._written[number] and zlib.crc32(record) == checksum:
                return record

    def _column(self, index: int) -> memoryview:
        return memoryview(self._bytes).cast("q")[index :: _REGION_BYTES // 8]


def _slot(number: int, written: int) -> int:
    return number * _REGION_BYTES + _HEAD_BYTES + written % 2 * _SLOT_BYTES


class Totals(Generic[T]):
    """Counters that several processes keep, each in its `own`. Their sum does not fall when one of them restarts."""

    def __init__(self, own: T) -> None:
        self.own = own
        self.memory: SharedMemory | None = None
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(type(own))

    def share(self, memory: SharedMemory) -> None:
        """Joins the others, and goes on from where this number's last process stopped."""
        self.memory = memory
        if earlier := memory.read(memory.number):
            add_totals(self.own, self._decoder.decode(earlier))

    def publish(self) -> None:
        if self.memory:
            self.memory.write(self._encoder.encode(self.own))

    def sum(self) -> T:
        """Adds up all that has been published. It publishes first, so that no other process then gives less."""
        if self.memory is None:
            return self.own
        self.publish()
        records = filter(None, map(self.memory.read, range(self.memory.processes)))
        whole: T
        whole, *rest = map(self._decoder.decode, records)
        for part in rest:
            add_totals(whole, part)
        return whole


def add_totals(whole: Any, part: Any) -> Any:
    """Adds `part` to `whole`, in place where it can, and returns the sum. Tuples and texts are labels, and stay."""
    if whole is None:
        return part
    match part:
        case int() | float():
            return whole + part
        case list():
            whole[:] = [add_totals(*pair) for pair in zip(whole, part, strict=True)]
        case dict():
            whole |= {key: add_totals(whole.get(key), value) for key, value in part.items()}
        case msgspec.Struct():
            for name in part.__struct_fields__:
                setattr(whole, name, add_totals(getattr(whole, name), getattr(part, name)))
    return whole
