"""A frame is the msgpack array `[version, message]`, where a message is a tagged, typed struct."""

from array import array
from collections.abc import Iterable
from typing import Any

import msgspec

from octavo.protocol import limits

VERSION = 3
_HEADER = b"\x92" + msgspec.msgpack.encode(VERSION)
_encoder = msgspec.msgpack.Encoder()


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    """The base of every message. Fields go by position: append new ones with defaults, or else raise VERSION."""


class FrameError(ValueError):
    """Not a frame of this protocol, or not one that the receiver takes."""


class VersionError(FrameError):
    pass


def encode(message: Message) -> bytes:
    try:
        frame = _HEADER + _encoder.encode(message)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise FrameError(str(error)) from None
    if len(frame) > limits.FRAME_BYTES:
        raise FrameError(f"the message is {len(frame)} bytes, and the limit is {limits.FRAME_BYTES}")
    return frame


class Decoder:
    """Decodes the message types in the union `accepts`, and nothing else."""

    def __init__(self, accepts: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(accepts)

    def decode(self, frame: bytes) -> Message:
        if not frame.startswith(_HEADER):
            if len(frame) > 2 and frame[0] == _HEADER[0] and frame[1] < 0x80:
                raise VersionError(f"the peer speaks protocol version {frame[1]}, and this process speaks {VERSION}")
            raise FrameError("the frame has no version header")
        try:
            message: Message = self._decoder.decode(memoryview(frame)[len(_HEADER) :])
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise FrameError(str(error)) from None
        return message


def pack(numbers: Iterable[int]) -> bytes:
    """Packs 32-bit integers, which a worker views as an array without parsing."""
    return array("i", numbers).tobytes()


def unpack(packed: bytes) -> "array[int]":
    return array("i", packed)
