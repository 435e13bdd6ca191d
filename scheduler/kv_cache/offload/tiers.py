"""What the scheduler knows of the two places that hold pages beyond the device."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from octavo.protocol.messages.offload import CancelWrites, EvictPages, KeyedPages, ResetWrites, WritePages
from octavo.protocol.transport import codec
from octavo.protocol.transport.codec import Message
from octavo.scheduler.kv_cache.page_pool import PagePool, References

# Forgetting that the folder has a key costs only a look-up.
_MOST_KNOWN_FILES = 1 << 18
# This keeps a message well inside a frame.
_KEYS_PER_MESSAGE = 1 << 16


def pages_under(pool: PagePool, first: int) -> list[int]:
    """The pages that a cached page stands for: itself, or a whole recurrent state."""
    return pool.states.get(first) or [first]


def allocate_entry(pool: PagePool, is_state: bool, holder: References) -> int:
    return pool.allocate_state(holder) if is_state else pool.allocate(1, holder)[0]


def hold_entry(pool: PagePool, first: int, holder: References) -> None:
    if first in pool.states:
        pool.hold_state(first, holder)
    else:
        pool.hold([first], holder)


def release_entry(pool: PagePool, first: int, holder: References) -> None:
    if first in pool.states:
        pool.release_state(first, holder)
    else:
        pool.release([first], holder)


class HostTier:
    """Host memory, as a pool of its own. It takes pages as the device evicts them, so the two hold different ones."""

    def __init__(self, pages: int, state_pages: int, device: PagePool) -> None:
        self.pool, self._device = PagePool(pages, state_pages=state_pages), device
        self._holder = References()
        # For each host page, the device's page to copy there.
        self._copies: dict[int, int] = {}

    def keep(self, key: bytes, first: int) -> None:
        """Takes a page or a state that the device is evicting, in place of the least recently used."""
        pool, pages = self.pool, pages_under(self._device, first)
        if key in pool.cached or len(pages) > pool.available:
            return
        own = allocate_entry(pool, first in self._device.states, self._holder)
        self._copies.update(zip(pages_under(pool, own), pages, strict=True))
        pool.publish(own, key)
        release_entry(pool, own, self._holder)

    def clear(self) -> None:
        self.pool.unpublish(list(self.pool.cached))
        self._copies.clear()

    def take_messages(self) -> Iterator[Message]:
        if self._copies:
            copies, self._copies = self._copies, {}
            yield EvictPages(codec.pack(list(copies.values())), codec.pack(list(copies)))


class FolderTier:
    """The folder. Workers write a page while it is still on the device, and are told if it leaves before they have."""

    def __init__(self, device: PagePool) -> None:
        self._device = device
        # Keys that were lately written or found. Any of them may have gone since, and then its load fails.
        self.known: OrderedDict[bytes, int] = OrderedDict()
        self._writes: dict[bytes, list[int]] = {}
        self._cancelled: list[bytes] = []
        self._deleted: list[bytes] = []
        self._was_reset = False

    def note(self, keys: Iterable[bytes]) -> None:
        known = self.known
        for key in keys:
            known[key] = 0
            known.move_to_end(key)
        while len(known) > _MOST_KNOWN_FILES:
            known.popitem(last=False)

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self.known.pop(key, None)

    def write(self, keys: Iterable[bytes]) -> None:
        """Has those written that the device still has."""
        cached = self._device.cached
        writes = {key: pages_under(self._device, cached[key]) for key in keys if key in cached}
        self._writes |= writes
        self.note(writes)

    def cancel(self, key: bytes) -> None:
        self._writes.pop(key, None)
        self._cancelled.append(key)

    def delete(self, keys: list[bytes]) -> None:
        self.forget(keys)
        self._deleted += keys

    def reset(self) -> None:
        self._writes.clear()
        self._cancelled.clear()
        self._was_reset = True

    def take_messages(self) -> Iterator[Message]:
        if self._was_reset:
            self._was_reset = False
            yield ResetWrites()
        for keys, delete in ((self._cancelled, False), (self._deleted, True)):
            for start in range(0, len(keys), _KEYS_PER_MESSAGE):
                yield CancelWrites(keys[start : start + _KEYS_PER_MESSAGE], delete)
            keys.clear()
        entries = itertools.starmap(KeyedPages, self._writes.items())
        while some := list(itertools.islice(entries, _KEYS_PER_MESSAGE)):
            yield WritePages(some)
        self._writes.clear()
