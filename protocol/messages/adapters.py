"""Messages about adapters. Weights lie in the store, under their digest, and never travel with requests or steps."""

from typing import Annotated, Literal

import msgspec

from octavo.protocol.errors import ErrorInfo
from octavo.protocol.transport.codec import Message

Hex = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32,64}\Z")]
AdapterFile = Literal["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]


class Upload(msgspec.Struct, array_like=True, frozen=True):
    """Files that a client has staged in the store."""

    staging: Hex
    digest: Hex


class LoadAdapter(Message):
    """Loads an adapter under a name. Like the next two messages, it is answered by `AdapterNames` or `Failed`."""

    id: int
    name: str
    upload: Upload
    replace: bool


class UnloadAdapter(Message):
    id: int
    name: str


class ListAdapters(Message):
    id: int


# A tokenizer passes these on to the scheduler, under ids of its own.
AdapterCommand = LoadAdapter | UnloadAdapter | ListAdapters


class AdapterNames(Message):
    id: int
    # Only for `ListAdapters`.
    names: list[str] = []


class HoldAdapter(Message):
    """Asks the scheduler for a request's adapter, whose files then stay until `ReleaseAdapter`."""

    id: int
    name: str
    upload: Upload | None = None
    # For a request that began on another tokenizer: the adapter that it had there, whatever the name means now.
    digest: str | None = None


class ReleaseAdapter(Message):
    id: int


class AdapterAnswer(Message):
    """The scheduler's one answer to a `HoldAdapter` or an `AdapterCommand`."""

    id: int
    error: ErrorInfo | None = None
    digest: str | None = None
    names: list[str] = []


class FetchAdapter(Message):
    """Loads an adapter into a rank's host memory, which also checks it."""

    digest: Hex


class AdapterFetched(Message):
    digest: Hex
    size_bytes: int
    # Why it cannot be used.
    fault: str | None = None
    # Set if the host is at fault, as with a full disk, so that the same adapter may load later.
    unavailable: bool = False
    # It has weights for the vision tower too. Those are not applied, so it can serve only text.
    changes_tower: bool = False


class DropAdapter(Message):
    """Frees an adapter from a rank's host memory."""

    digest: Hex


class ReadAdapter(Message):
    """Asks for part of an adapter's file. A rank on another host sends it, over a connection of its own."""

    digest: Hex
    file: AdapterFile
    offset_bytes: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class AdapterPiece(Message):
    # Empty at the end of the file, and None if there is no such file.
    content: bytes | None
