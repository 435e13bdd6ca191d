"""Finds the prefixes that a request could resume from, if all that is stored beyond the device were brought back."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, MutableMapping
from typing import cast

from octavo.protocol.messages.capacity import Capacity
from octavo.scheduler.kv_cache.cross_attention import CrossAttention
from octavo.scheduler.kv_cache.manager import KVCacheManager
from octavo.scheduler.kv_cache.page_pool import PagePool
from octavo.scheduler.kv_cache.recurrent import RecurrentStates
from octavo.scheduler.kv_cache.self_attention import FullAttention, self_attention_kinds
from octavo.scheduler.sequence.sequence import UNLIMITED, Sequence, SequenceGroup


class _AllTiers:
    """All that the kinds of cache need of a pool to find a prefix."""

    def __init__(self, indexes: list[MutableMapping[bytes, int]]) -> None:
        self.cached = ChainMap(*indexes)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        return [0 for _ in itertools.takewhile(self.cached.__contains__, keys)]


class StoredPrefixes:
    """Each kind of cache applies its own rule, as it does on the device, to the keys of all tiers together."""

    def __init__(self, capacity: Capacity, manager: KVCacheManager, tiers: list[MutableMapping[bytes, int]]) -> None:
        self._capacity, self._page_tokens, self._manager = capacity, capacity.page_tokens, manager
        pool = cast(PagePool, _AllTiers([manager.pool.cached, *tiers]))
        self._kinds = self_attention_kinds(capacity, pool)
        self._states = RecurrentStates(capacity, pool) if capacity.state_pages else None
        self._caches: list[FullAttention | RecurrentStates] = [*self._kinds, *filter(None, [self._states])]
        self._cross_attention = CrossAttention(capacity, pool)

    def tokens(self, group: SequenceGroup) -> int:
        """How much of the group's input some tier has."""
        if group.encoder_input:
            return group.encoder_tokens if self._cross_attention.find(group) else 0
        return self._longest(group.seqs[0])

    def unknown_tokens(self, group: SequenceGroup) -> int:
        """How many more tokens could come from a cache than any tier is known to have."""
        unknown = sum(group.reusable_tokens(seq, self._page_tokens) - self._longest(seq) for seq in _distinct(group))
        return unknown + (0 if self._cross_attention.find(group) else group.encoder_tokens)

    def possible_keys(self, group: SequenceGroup) -> list[bytes]:
        """Every key from which the group could gain."""
        keys: dict[bytes, None] = {}
        for seq in _distinct(group):
            keys |= dict.fromkeys(self.keys_of(seq, 0, group.reusable_tokens(seq, self._page_tokens)))
        return list(keys)

    def keys_of(self, seq: Sequence, start_tokens: int, end_tokens: int) -> list[bytes]:
        """The keys of a sequence's full pages between these positions, in order of position.

        From the start, they include the encoder's pages and the recurrent layers' checkpoints.
        """
        group, start = seq.group, start_tokens // self._page_tokens
        end = min(end_tokens, group.public_tokens) // self._page_tokens
        chain = group.page_keys(seq, end, self._page_tokens)
        caches = self._caches[: len(self._kinds)] if start_tokens else self._caches
        by_cache = [cache.keys(chain, start, end) for cache in caches]
        encoder_keys = () if start_tokens else self._cross_attention.keys(group)
        return [*encoder_keys, *itertools.chain.from_iterable(zip(*by_cache, strict=True))]

    def plan(self, group: SequenceGroup) -> tuple[int, dict[bytes, bool]]:
        """How many tokens loading would gain, and all keys that must then be on the device, with which are states'."""
        gained, keys = 0, dict[bytes, bool]()
        if group.encoder_input and self._cross_attention.find(group):
            keys |= dict.fromkeys(self._cross_attention.keys(group), False)
            gained += 0 if self._manager.cross_attention.find(group) else group.encoder_tokens
        for seq in _distinct(group):
            tokens = self._longest(seq)
            gained += tokens - self._manager.longest_prefix(seq, 0, UNLIMITED)
            chain = group.page_keys(seq, end := self._capacity.pages_for(tokens), self._page_tokens)
            for kind in self._kinds:
                keys |= dict.fromkeys(kind.keys(chain, kind.first_page(tokens), end), False)
            if self._states and tokens:
                keys |= dict.fromkeys(self._states.keys(chain, end - 1, end), True)
        return gained, keys

    def _longest(self, seq: Sequence) -> int:
        return self._manager.longest_prefix(seq, 0, UNLIMITED, self._caches)


def _distinct(group: SequenceGroup) -> list[Sequence]:
    """Its first sequence, and any other that has more than the prompt."""
    return group.seqs[:1] + [seq for seq in group.seqs[1:] if len(seq.tokens) > group.prompt_tokens]
