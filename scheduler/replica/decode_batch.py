"""The sequences that decode a token in every step. Their rows are kept from one step to the next."""

from array import array
from collections.abc import Iterable

from octavo.scheduler.sequence.sequence import BY_ARRIVAL, Sequence, SequenceGroup


class DecodeBatch:
    """A group in the batch needs the scheduler's attention only when its pages run out.

    `running` is the replica's own list. Each of those groups is either in the batch or outside it.
    """

    def __init__(self, running: list[SequenceGroup]) -> None:
        # A group's rows are adjacent, and in the order of its sequences.
        self.seqs: list[Sequence] = []
        self.slots, self.epochs = array("i"), array("i")
        self._running, self._step = running, 0
        self._outside: dict[SequenceGroup, None] = {}
        # For each group in the batch, the step for which it has no pages yet. And the groups by that step.
        self._due_step: dict[SequenceGroup, int] = {}
        self._due: dict[int, dict[SequenceGroup, None]] = {}

    def begin_step(self, groups: Iterable[SequenceGroup]) -> Iterable[SequenceGroup]:
        """Takes the groups that may run in a step. Yields, oldest first, those that are not sure of their rows."""
        self._step += 1
        if groups is self._running:
            due = sorted([*self._outside, *self._due.pop(self._step, ())], key=BY_ARRIVAL)
            return (group for group in due if group.is_running)  # an older one may preempt it meanwhile
        self._outside |= dict.fromkeys(self._due_step)
        self._due_step, self._due = {}, {}
        self.seqs, self.slots, self.epochs = [], array("i"), array("i")
        return groups

    def keep(self, group: SequenceGroup) -> None:
        """Gives a group rows from this step on, for as long as its pages last."""
        if group in self._outside:
            del self._outside[group]
            for seq in group.seqs:
                self.seqs.append(seq)
                self.slots.append(seq.slot)
                self.epochs.append(seq.epoch)
        self._set_due(group, self._step + min([seq.allocated - seq.scheduled for seq in group.seqs]))

    def review_next_step(self, group: SequenceGroup) -> None:
        """Call it when a group has taken more of its pages than one token each."""
        if group in self._due_step:
            self._set_due(group, self._step + 1)

    def leave_out(self, group: SequenceGroup) -> None:
        """Puts a running group outside the batch. Call it before the group's list of sequences changes."""
        if group in self._due_step:
            self._due.get(self._due_step.pop(group), {}).pop(group, None)
            first = self.slots.index(group.seqs[0].slot)
            rows = slice(first, first + len(group.seqs))
            del self.seqs[rows], self.slots[rows], self.epochs[rows]
        self._outside[group] = None

    def forget(self, group: SequenceGroup) -> None:
        self.leave_out(group)
        del self._outside[group]

    def _set_due(self, group: SequenceGroup, step: int) -> None:
        if earlier := self._due.get(self._due_step.get(group, 0)):
            del earlier[group]
        self._due_step[group] = step
        self._due.setdefault(step, {})[group] = None
