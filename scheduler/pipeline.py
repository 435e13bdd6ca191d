"""The scheduler of a replica whose layers are divided into stages. It cuts the work into micro-batches.

A sequence's next token needs its last one, which has to pass through every stage. So the decoding sequences take turns,
in as many steps as there are stages, and no more, since each step reads all the weights. A prompt's chunks do not wait
for one another. The workers give the same tokens for any steps, so all of this is only for speed.
"""

from collections.abc import Iterable
from typing import Any

from octavo.protocol.messages.steps import Step
from octavo.protocol.transport.codec import Message
from octavo.scheduler.replica.replica import Replica
from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.scheduler_output import SchedulerOutput
from octavo.scheduler.sequence.sequence import SequenceGroup

# Stages idle while the first step fills the pipeline and the last one drains it. So the prompts that are still to be
# computed are spread over this many steps for each stage.
_PREFILL_STEPS_PER_STAGE = 8
# A small step is bound by reading the weights. So one full step's prompts take at most this many for each stage.
_SMALLEST_STEPS_PER_STAGE = 2


class PipelineScheduler(Scheduler):
    def __init__(self, replica: Replica, *shared: Any) -> None:
        super().__init__(replica, *shared)
        self._stages, self._steps_sent = replica.capacity.stages, 0
        # The part of the budget that the step being scheduled may not use.
        self._withheld_tokens = 0
        # For each running group, the last step in which it sampled. Steps are counted from 1.
        self._sampled_in: dict[SequenceGroup, int] = {}
        self._runs_ahead = False

    def schedule(self) -> SchedulerOutput:
        """With nothing else to do, it sends a step that must wait for its tokens, so that it is there when they are."""
        self._sampled_in = {group: self._sampled_in.get(group, 0) for group in self.replica.running}
        self._withheld_tokens = 0
        output = super().schedule()
        if output.is_empty and len(self._in_flight) < 2 * len(self.replica.running):
            self._runs_ahead = True
            output = super().schedule()
            self._runs_ahead = False
        if not output.is_empty:
            self._steps_sent += 1
            output.budget_tokens += self._withheld_tokens  # the metrics count what it has used
            for seq in output.seqs:
                if seq.scheduled >= seq.prefill_end:
                    self._sampled_in[seq.group] = self._steps_sent
        return output

    def _schedule_running(self, groups: Iterable[SequenceGroup], output: SchedulerOutput) -> list[SequenceGroup]:
        due = self._micro_batch(list(groups))
        prefilling = super()._schedule_running((group for group in due if group.is_running), output)
        if prefilling or self.waiting:  # otherwise the rest is for draft tokens
            self._withheld_tokens = max(output.budget_tokens - self._prefill_budget(prefilling), 0)
            output.budget_tokens -= self._withheld_tokens
        return prefilling

    def _micro_batch(self, groups: list[SequenceGroup]) -> list[SequenceGroup]:
        """All that prefill, and one stage's share of those that decode, by who has waited longest. Oldest first."""
        chosen = {group for group in groups if group.tokens_to_prefill}
        decoding = [group for group in groups if group not in chosen and group.seqs[0].scheduled < group.max_length - 1]
        room = -(-sum(len(group.seqs) for group in decoding) // self._stages)
        # The last step whose tokens are known by the time that the first stage is free for this one.
        known = self._steps_sent - (0 if self._runs_ahead else min(len(self._in_flight), self._stages - 1))
        for group in sorted(decoding, key=self._sampled_in.__getitem__):
            if room <= 0 or self._sampled_in[group] > known:
                break
            chosen.add(group)
            room -= len(group.decode_counts())
        return [group for group in groups if group in chosen]

    def _prefill_budget(self, prefilling: list[SequenceGroup]) -> int:
        capacity = self.replica.capacity
        if capacity.images and capacity.images.whole_spans and any(one.images for one in self.replica.running):
            return capacity.step_tokens  # one step must hold a whole image
        tokens = sum(group.tokens_to_prefill for group in prefilling)
        if self.waiting:
            tokens += self.waiting.tokens * min(self.replica.free_slots, len(self.waiting)) // len(self.waiting)
        smallest = max(capacity.step_tokens // (_SMALLEST_STEPS_PER_STAGE * self._stages), 1)
        return max(tokens // (_PREFILL_STEPS_PER_STAGE * self._stages), smallest)

    def _broadcast(self, message: Message) -> None:
        if isinstance(message, Step):
            message.unanswered_steps = len(self._in_flight)
        super()._broadcast(message)
