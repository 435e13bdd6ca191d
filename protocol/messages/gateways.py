"""Messages between several gateways and their supervisor, which keeps what they must all see."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from octavo.protocol.transport.codec import Message


class Record(NamedTuple):
    """One stored response, in pieces of JSON. It holds its own turn alone, and names the response that it follows."""

    previous_id: str | None
    input: tuple[bytes, ...]
    output: tuple[bytes, ...]
    # The response's other fields, by name.
    fields: dict[str, bytes]

    def pieces(self) -> Iterator[bytes]:
        return itertools.chain(self.input, self.output, self.fields.values())


class PutRecord(Message):
    """Stores a response. Like the next two messages, it is answered by `RecordReply`."""

    id: int
    key: str
    record: Record


class GetRecord(Message):
    id: int
    key: str
    # These parts may be large, and few readers need both.
    with_input: bool
    with_fields: bool


class DeleteRecord(Message):
    id: int
    key: str


class RecordReply(Message):
    id: int
    # Whether the record was stored, found or deleted.
    done: bool
    record: Record | None = None


class StopRequests(Message):
    """Triton's `stop` input, which the supervisor passes on to the other gateways."""

    model: str
    request_id: str
    # On the host's monotonic clock. It spares a later request with the same id.
    asked_at_s: float
