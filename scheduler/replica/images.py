"""Which images a replica's workers encode in each step, and whose embeddings they keep.

The scheduler decides both, so all ranks agree, and pixels are sent only for an image that they lack. An image is
encoded when a prefill reaches it, so one that lies in a cached prefix is not encoded at all.
"""

from collections import OrderedDict
from dataclasses import dataclass

from octavo.protocol import limits
from octavo.protocol.messages.capacity import Capacity, ImageCapacity
from octavo.protocol.messages.images import ImageWork
from octavo.scheduler.recovery import runs_alone
from octavo.scheduler.scheduler_output import SchedulerOutput
from octavo.scheduler.sequence.images import Image, overlapping
from octavo.scheduler.sequence.sequence import SequenceGroup

# A smaller image counts as this many tokens of the cache, which keeps the list of its keys short.
_FEWEST_TOKENS = 64
# A step takes more pixels only while it stays under this size.
_STEP_BYTES = limits.FRAME_BYTES // 8


@dataclass(slots=True)
class _Entry:
    tokens: int
    # In the work of so many prompt tokens.
    cost: int
    done: int = 0


class ImageCache:
    """A group holds only the image at which its prefill stands. So whoever holds one can always go on."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self._budget = capacity.images or ImageCapacity(0, 0), capacity.step_tokens
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently used first
        self._unfinished: dict[bytes, _Entry] = {}
        self._held: dict[SequenceGroup, bytes] = {}
        # The oldest group that found no room. Younger ones begin no image until it has some.
        self._first_in_line: SequenceGroup | None = None
        # The workers may still have the images of an earlier session.
        self._has_dropped = capacity.images is not None

    def limit_prefill(self, group: SequenceGroup, ends: list[int], output: SchedulerOutput) -> list[int]:
        """Encodes what these sequences need next, and returns how far each can then get in this step."""
        budget_tokens, limited, is_stopped = output.budget_tokens, [], False
        for seq, end in zip(group.seqs, ends, strict=True):
            reached = seq.scheduled
            if end > reached and not is_stopped:  # a sequence reads the pages that the first one writes
                wanted = max(min(end, seq.allocated, reached + budget_tokens), reached)
                reached = self._reach(group, reached, wanted, output)
                budget_tokens, is_stopped = budget_tokens - (reached - seq.scheduled), reached < end
            limited.append(reached)
        if is_stopped:  # beams take their last tokens together or not at all
            return [min(end, seq.prefill_end) for seq, end in zip(group.seqs, limited, strict=True)]
        return limited

    def _reach(self, group: SequenceGroup, start: int, end: int, output: SchedulerOutput) -> int:
        if self._first_in_line is group:
            self._first_in_line = None
        for image in overlapping(group.images, start, end + 1):
            if not self._encode(group, image, output) or (end < image.end and self._capacity.whole_spans):
                return max(image.start, start)
            if end < image.end:
                return end
        self._let_go(group)
        return end

    def _encode(self, group: SequenceGroup, image: Image, output: SchedulerOutput) -> bool:
        """Gives the image its share of the step's budget. Returns whether the step's rows can use it."""
        key = image.key
        if self._held.get(group) != key:
            self._let_go(group)
        if (is_new := key not in self._entries) and not self._begin(group, image, output):
            return False
        self._held[group] = key
        self._entries.move_to_end(key)
        output.used_images.add(key)
        if (entry := self._unfinished.get(key)) and key not in output.image_work:
            share = min(self._budget // len(self._unfinished), self._budget - output.image_tokens)
            tokens = min(max(share, 1), entry.cost - entry.done)
            entry.done, output.image_tokens = entry.done + tokens, output.image_tokens + tokens
            work = ImageWork(key, image.placeholders, entry.done / entry.cost, image.inputs if is_new else {})
            output.add_image_work(group, work)
            if entry.done == entry.cost:
                del self._unfinished[key]
        return key not in self._unfinished

    def _begin(self, group: SequenceGroup, image: Image, output: SchedulerOutput) -> bool:
        """Makes an entry for the image, if there is room for it.

        It may join unfinished images only if it is at most half as costly as each. So it does not wait for a far
        larger one, and the activations that workers hold stay under twice the largest image's.
        """
        if runs_alone(group):  # the others get no steps in which to finish with theirs
            for other in [*self._held, *filter(None, [self._first_in_line])]:
                self.release(other)
        entry = _Entry(max(image.placeholders, _FEWEST_TOKENS), self._capacity.cost(image.placeholders))
        if any(2 * entry.cost > other.cost for other in self._unfinished.values()):
            return False
        if self._first_in_line and self._first_in_line < group:
            return False
        sent_bytes = 4 * output.admitted_tokens
        fits_in_step = not sent_bytes or sent_bytes + image.size_bytes <= _STEP_BYTES
        if not (fits_in_step and self._make_room(entry.tokens, output)):
            self._first_in_line = group
            return False
        self._entries[image.key] = self._unfinished[image.key] = entry
        output.admitted_tokens += image.size_bytes // 4
        return True

    def _make_room(self, tokens: int, output: SchedulerOutput) -> bool:
        room = max(self._capacity.cache_tokens, _FEWEST_TOKENS)
        lacking = sum(entry.tokens for entry in self._entries.values()) + tokens - room
        needed, victims = output.used_images.union(self._held.values()), []
        for key, entry in self._entries.items():
            if lacking > 0 and key not in needed:
                victims.append(key)
                lacking -= entry.tokens
        for key in victims if lacking <= 0 else ():
            self.drop(key)
        return lacking <= 0

    def _let_go(self, group: SequenceGroup) -> None:
        if (key := self._held.pop(group, None)) in self._unfinished and key not in self._held.values():
            self.drop(key)

    def release(self, group: SequenceGroup) -> None:
        """Takes a group that has stopped running. An image that only it was waiting for is given up."""
        self._let_go(group)
        if self._first_in_line is group:
            self._first_in_line = None

    def drop(self, key: bytes) -> None:
        self._entries.pop(key, None)
        self._unfinished.pop(key, None)
        self._has_dropped = True

    def forget(self) -> None:
        """Empties the cache after a failed step. No group may be running."""
        for key in list(self._entries):
            self.drop(key)

    def take_kept(self) -> list[bytes] | None:
        """For `Step.kept_images`."""
        has_dropped, self._has_dropped = self._has_dropped, False
        return list(self._entries) if has_dropped else None
