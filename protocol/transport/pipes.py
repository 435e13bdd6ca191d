"""Length-prefixed msgpack, between an actor and a child process of its own."""

from typing import IO, Any

import msgspec


def write_frame(pipe: IO[bytes], content: object) -> None:
    packed = msgspec.msgpack.encode(content)
    pipe.write(len(packed).to_bytes(4, "little"))
    pipe.write(packed)
    pipe.flush()


def read_frame(pipe: IO[bytes], kind: Any) -> Any:
    """Reads one message, or returns None once the other end has gone."""
    size = int.from_bytes(pipe.read(4), "little")
    return msgspec.msgpack.decode(packed, type=kind) if size and len(packed := pipe.read(size)) == size else None
