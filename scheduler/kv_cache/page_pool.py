"""A replica's KV pages: reference counts, and the prefix cache's index, which finds a full page by its key."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable

from octavo.protocol.messages.steps import SCRATCH_PAGE

_FEWEST_KEPT_PAGES, _FEWEST_KEPT_STATES = 128, 16


class References(dict[int, int]):
    """The pages that one holder has, each with its number of references to it."""

    # The pages of its recurrent states, other than the first of each.
    unlisted = 0

    @property
    def total(self) -> int:
        return len(self) + self.unlisted


class PagePool:
    """Every operation takes constant time for each page that it is given.

    With `spares_memory`, an idle page is evicted before a new one is touched, once more are idle than were ever in use.

    A recurrent state may take hundreds of pages, so its first page stands for all of them, here and in `References`.
    Hold and release it only with the methods for states.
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
        # Each recurrent state's pages, by the first. And how many pages of idle states `_idle` does not list.
        self.states: dict[int, list[int]] = {}
        self._state_pages, self._unlisted_idle = state_pages, 0
        # For offloading. They are called while the page, or the state that it stands for, is still whole.
        self.on_evict: Callable[[bytes, int], None] | None = None
        self.on_unpublish: Callable[[bytes], None] | None = None

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle) + self._unlisted_idle

    @property
    def in_use(self) -> int:
        return self.pages - self.available

    def allocate(self, count: int, holder: References) -> list[int]:
        pages = []
        for _number in range(count):
            if self._blank and not (self._spares_memory and self._has_enough_idle(1)):
                page = self._blank.pop()
            else:
                page, _ = self._idle.popitem(False)
                if self.on_evict:
                    self.on_evict(self._keys[page], page)
                del self.cached[self._keys.pop(page)]
                if page in self.states:
                    self._drop_idle_state(page)
            self._references[page] = holder[page] = 1
            pages.append(page)
        return pages

    def allocate_state(self, holder: References) -> int:
        size = self._state_pages
        while len(self._blank) < size or (self._spares_memory and self._has_enough_idle(size)):
            key = self._keys[oldest := next(iter(self._idle))]
            if self.on_evict:
                self.on_evict(key, oldest)
            self.unpublish([key])
        first = self._blank[-1]
        self.states[first] = self._blank[-size:][::-1]
        del self._blank[-size:]
        self.hold_state(first, holder)
        return first

    def _has_enough_idle(self, count: int) -> bool:
        """Whether to evict, so that the next `count` blank pages need not include one that was never touched."""
        self._most_in_use = max(self._most_in_use, self.in_use + count)
        is_untouched = self._blank[-count] > self._touched  # untouched pages lie at the bottom of the stack, in order
        if is_untouched and len(self._idle) + self._unlisted_idle > self._most_in_use:
            return True
        self._touched = max(self._touched, self._blank[-count])
        return False

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of `keys`, up to the first that is not cached. It takes no reference."""
        return [self.cached[key] for key in itertools.takewhile(self.cached.__contains__, keys)]

    def count(self, pages: set[int]) -> int:
        """How many pages these stand for."""
        return len(pages) + len(self.states.keys() & pages) * (self._state_pages - 1)

    def count_idle(self, pages: Iterable[int]) -> int:
        """How much holding these pages would take from `available`."""
        return self.count(self._idle.keys() & pages)

    def count_exclusive(self, holder: References, but: Container[int]) -> int:
        """How many pages would be freed if the holder released all except those in `but`."""
        references = self._references
        return self.count({page for page, held in holder.items() if references[page] == held and page not in but})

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

    def hold_state(self, first: int, holder: References) -> None:
        if first in self._idle:
            self._unlisted_idle -= self._state_pages - 1
        if first not in holder:
            holder.unlisted += self._state_pages - 1
        self.hold([first], holder)

    def release_state(self, first: int, holder: References) -> None:
        self.release([first], holder)
        if first not in holder:
            holder.unlisted -= self._state_pages - 1
        if not self._references[first]:
            self._unlisted_idle += self._state_pages - 1
            if first not in self._idle:
                self._drop_idle_state(first)

    def _drop_idle_state(self, first: int) -> None:
        """Frees its pages other than the first."""
        self._blank += self.states.pop(first)[:0:-1]
        self._unlisted_idle -= self._state_pages - 1

    def publish(self, page: int, key: bytes) -> None:
        """Enters a page in the index. It replaces an idle copy, which could be evicted while this one is in use."""
        if key in self.cached:
            if self.cached[key] not in self._idle:
                return
            self.unpublish([key])
        self.cached[key], self._keys[page] = page, key

    def unpublish(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (page := self.cached.pop(key, None)) is not None:
                del self._keys[page]
                if self.on_unpublish:
                    self.on_unpublish(key)
                if page in self._idle:
                    del self._idle[page]
                    if page in self.states:
                        self._drop_idle_state(page)
                    self._blank.append(page)
