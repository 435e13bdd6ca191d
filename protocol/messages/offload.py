"""Messages about KV beyond the device. Every rank gets them in order with the steps, for its own part of a page.

Host memory is a second pool of pages, which the scheduler hands out. The folder is shared with other processes, so only
the ranks can tell what it holds.
"""

import msgspec

from octavo.protocol.transport.codec import Message


class KeyedPages(msgspec.Struct, array_like=True, gc=False):
    """One page on the device, or all those of a recurrent state, with its key in the prefix cache."""

    key: bytes
    pages: list[int]


class EvictPages(Message):
    """Copies pages to host memory, before later steps overwrite them. Both fields are packed 32-bit integers."""

    pages: bytes
    host_pages: bytes


class WritePages(Message):
    """Writes pages to the folder in the background, or marks their files as used. Earlier ones are kept longer."""

    entries: list[KeyedPages]


class CancelWrites(Message):
    """These keys have left the device's prefix cache, so later steps may overwrite their pages."""

    keys: list[bytes]
    # Their content may be wrong, so their files must go too.
    delete: bool = False


class ResetWrites(Message):
    """The scheduler has emptied the prefix cache after a failed step. No write that it asked for since then counts."""


class LookUpPages(Message):
    """Asks which of these keys the folder has."""

    id: int
    keys: list[bytes]


class LoadPages(Message):
    """Fills pages on the device in the background. The scheduler holds them until every rank has answered."""

    id: int
    # Packed 32-bit integers.
    pages: bytes
    host_pages: bytes
    from_folder: list[KeyedPages]


class MissingPages(Message):
    """Answers `LookUpPages` or `LoadPages`."""

    id: int
    # Places in the list of keys, or in `from_folder`.
    places: list[int]


OffloadMessage = EvictPages | WritePages | CancelWrites | ResetWrites | LookUpPages | LoadPages
