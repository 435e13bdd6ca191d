"""A replica's KV pages: reference counts, and the prefix cache's index, which finds a full page by its key."""

import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable

from octavo.protocol.messages.steps import SCRATCH_PAGE

_FEWEST_KEPT_PAGES, _FEWEST_KEPT_STATES = 128, 16

# The pages that one holder has, each with its number of references to it.
References = dict[int, int]


class PagePool:
    """Every operation takes constant time for each page that it is given.

    With `spares_memory`, an idle page is evicted before a new one is touched, once more are idle than were ever in use.
    """

    def __init__(self, pages: int, spares_memory: bool = False, state_pages: int = 0) -> None:
        self.pages, self._spares_memory = pages, spares_memory
        self._touched, self._most_in_use = 0, _FEWEST_KEPT_PAGES + _FEWEST_KEPT_STATES * state_pages
        self._references = [0] * (pages + 1)
        # A stack, so that the same pages are used again and the rest of a CPU's cache is never made resident.
        self._blank = list(range(pages, SCRATCH_PAGE, -1))
        # Cached pages that nobody holds, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self.cached: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        # The pages of recurrent states, which share a key and are evicted together.
        self._together: dict[bytes, list[int]] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.pages - self.available

    def allocate(self, count: int, holder: References) -> list[int]:
        pages = []
        for _number in range(count):
            if self._blank and not (self._spares_memory and self._has_enough_idle()):
                page = self._blank.pop()
            else:
                page, _ = self._idle.popitem(False)
                del self.cached[key := self._keys.pop(page)]
                if key in self._together:
                    self._forget(one for one in self._together.pop(key) if one != page)
            self._references[page] = holder[page] = 1
            pages.append(page)
        return pages

    def _has_enough_idle(self) -> bool:
        self._most_in_use = max(self._most_in_use, self.in_use + 1)
        is_untouched = self._blank[-1] > self._touched  # untouched pages lie at the bottom of the stack, in order
        if is_untouched and len(self._idle) > self._most_in_use:
            return True
        self._touched = max(self._touched, self._blank[-1])
        return False

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of `keys`, up to the first that is not cached. It takes no reference."""
        return [self.cached[key] for key in itertools.takewhile(self.cached.__contains__, keys)]

    def find_together(self, key: bytes) -> list[int]:
        return self._together[key]

    def count_idle(self, pages: Iterable[int]) -> int:
        """How much holding these pages would take from `available`."""
        return len(self._idle.keys() & pages)

    def count_exclusive(self, holder: References, but: Container[int]) -> int:
        """How many pages would be freed if the holder released all except those in `but`."""
        return sum(self._references[page] == count and page not in but for page, count in holder.items())

    def hold(self, pages: Iterable[int], holder: References) -> None:
        for page in pages:
            self._references[page] += 1
            holder[page] = holder.get(page, 0) + 1
            self._idle.pop(page, None)

    def release(self, pages: list[int], holder: References) -> None:
        """The last page is the first to be evicted, since the end of a prefix is useless without its beginning."""
        references = self._references
        for page in reversed(pages):
            if (held := holder.pop(page)) > 1:
                holder[page] = held - 1
            references[page] -= 1
            if not references[page]:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Enters a page in the index. It replaces an idle copy, which could be evicted while this one is in use."""
        if key in self.cached:
            if self.cached[key] not in self._idle:
                return
            self.unpublish([key])
        self.cached[key], self._keys[page] = page, key

    def publish_together(self, pages: list[int], key: bytes) -> None:
        """Enters pages that are always held and released together, and are of no use apart."""
        self.publish(pages[0], key)
        if self.cached[key] == pages[0]:
            self._together[key] = pages
            self._keys.update(dict.fromkeys(pages, key))

    def unpublish(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (page := self.cached.pop(key, None)) is not None:
                self._forget(self._together.pop(key, (page,)))

    def _forget(self, pages: Iterable[int]) -> None:
        for page in pages:
            del self._keys[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
