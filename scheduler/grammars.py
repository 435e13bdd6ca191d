"""The grammars that a replica has been sent. A request starts once its own is compiled, so no step waits for one."""

import itertools

from octavo.protocol.codec import Message
from octavo.protocol.grammars import CompileGrammar, DropGrammar, Spellings
from octavo.scheduler.groups import Group


class Compilations:
    """Each admission has its own. Matchers that shared one would also share its faults, and its lock."""

    def __init__(self) -> None:
        # For all the ranks, in order with the steps.
        self.messages: list[Message] = []
        self.unfinished: dict[int, Group] = {}
        self._keys: dict[Group, int] = {}
        self._new_keys = itertools.count()
        self._spellings: Spellings | None = None

    def is_compiling(self, group: Group) -> bool:
        return self._keys.get(group) in self.unfinished

    def is_ready(self, group: Group) -> bool:
        """If it is not, it is sent for."""
        if group.grammar and group not in self._keys:
            if group.spellings and group.spellings is not self._spellings:
                self._spellings = group.spellings
                self.messages.append(group.spellings)
            self._keys[group] = key = next(self._new_keys)
            self.unfinished[key] = group
            self.messages.append(CompileGrammar(key, group.grammar))
        return not self.is_compiling(group)

    def take(self, group: Group) -> int | None:
        return self._keys.pop(group, None)

    def drop(self, group: Group) -> None:
        """For a group that leaves the queue and does not start."""
        if (key := self.take(group)) is not None:
            self.unfinished.pop(key, None)
            self.messages.append(DropGrammar(key))
