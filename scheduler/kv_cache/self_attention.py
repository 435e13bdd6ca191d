"""What differs between the kinds of self-attention: which pages a sequence needs, and which prefixes can be resumed."""

from octavo.protocol.messages.capacity import Capacity, CrossAttentionSpec, FullAttentionSpec, SlidingWindowSpec
from octavo.scheduler.kv_cache.page_pool import PagePool


class FullAttention:
    """One KV cache group whose layers read every earlier position."""

    frees_pages = False

    def __init__(self, index: int, capacity: Capacity, pool: PagePool) -> None:
        self.index, self.page_tokens, self._capacity, self._pool = index, capacity.page_tokens, capacity, pool
        spec = capacity.kv_cache_groups[index]
        self.most_pages = spec.most_pages(capacity.max_length, capacity.step_tokens, capacity.page_tokens)
        # Added to a page's key, since the groups keep different layers' KV for the same tokens.
        self.key_suffix = index.to_bytes(2, "little") if index else b""

    def first_page(self, computed: int) -> int:
        """The index of the first page that a sequence with this many computed tokens must keep."""
        return 0

    def keys(self, keys: list[bytes], start: int, end: int) -> list[bytes]:
        """This group's keys for the pages from index `start` to `end`, given the sequence's."""
        return [key + self.key_suffix for key in keys[start:end]] if self.key_suffix else keys[start:end]

    def find(self, keys: list[bytes], start: int, end: int) -> list[int]:
        """The pages from index `start` to `end`, as far as they are cached."""
        return self._pool.find(self.keys(keys, start, end))

    def longest_prefix(self, keys: list[bytes], known_pages: int, tokens: int) -> int:
        """The longest prefix, of at most `tokens`, from which this group's cached pages let a sequence go on.

        The caller has already found a prefix of at least `known_pages` that does.
        """
        pages = known_pages + len(self.find(keys, known_pages, self._capacity.pages_for(tokens)))
        return min(tokens, pages * self.page_tokens)


class SlidingWindow(FullAttention):
    """One KV cache group whose layers read only the last positions."""

    frees_pages = True

    def __init__(self, index: int, capacity: Capacity, pool: PagePool) -> None:
        super().__init__(index, capacity, pool)
        spec = capacity.kv_cache_groups[index]
        assert isinstance(spec, SlidingWindowSpec)
        self._window_pages = capacity.pages_for(spec.window - 1)

    def first_page(self, computed: int) -> int:
        """It keeps the window before its last full page's end, where a preempted sequence or a next turn resumes."""
        return max(computed // self.page_tokens - self._window_pages, 0)

    def longest_prefix(self, keys: list[bytes], known_pages: int, tokens: int) -> int:
        index = self._capacity.pages_for(tokens)
        while (index := index - 1) >= self.first_page(tokens):
            if keys[index] + self.key_suffix not in self._pool.cached:
                tokens = index * self.page_tokens
        return tokens


_KIND_BY_SPEC: dict[type, type[FullAttention]] = {FullAttentionSpec: FullAttention, SlidingWindowSpec: SlidingWindow}


def self_attention_kinds(capacity: Capacity, pool: PagePool) -> list[FullAttention]:
    return [
        _KIND_BY_SPEC[type(spec)](index, capacity, pool)
        for index, spec in enumerate(capacity.kv_cache_groups)
        if not isinstance(spec, CrossAttentionSpec)
    ]
