"""One replica's scheduler. It decides each step in `schedule`, and applies the results in `update`.

Several steps are in flight, so results come late: a sequence may have ended or been preempted in the meantime.
"""

from collections import deque
from collections.abc import Iterable

from octavo.protocol import limits
from octavo.protocol.errors import ErrorInfo
from octavo.protocol.messages.control import Load
from octavo.protocol.messages.grammars import GrammarCompiled
from octavo.protocol.messages.metrics import Histogram
from octavo.protocol.messages.sequences import PromptScores, Started
from octavo.protocol.messages.steps import ChunkScores, StepFailed, StepResult
from octavo.protocol.transport import codec
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Peer
from octavo.scheduler.fairness import FairShare
from octavo.scheduler.kv_cache.manager import Prefix
from octavo.scheduler.recovery import EndGroup, blame_failed_step, blame_lost_replica, runs_alone
from octavo.scheduler.replica.grammars import MaskThrottle
from octavo.scheduler.replica.replica import Replica
from octavo.scheduler.scheduler_output import SchedulerOutput
from octavo.scheduler.send_queue import SendQueue
from octavo.scheduler.sequence.sequence import Sequence, SequenceGroup
from octavo.scheduler.speculation import schedule_drafts, settle_drafts
from octavo.scheduler.waiting import WaitingQueue

# Cache hits cost no budget, so these are what keep a step of many long, cached prompts inside one frame.
_MOST_ADMITTED_TOKENS = limits.FRAME_BYTES // 64
_MOST_ADMISSIONS = 512


class Scheduler:
    def __init__(
        self, replica: Replica, ranks: list[Peer], out: SendQueue, end: EndGroup, totals: Load, step_tokens: Histogram
    ) -> None:
        self._step_tokens = step_tokens
        self.replica, self.ranks, self._out, self._end, self._totals = replica, ranks, out, end, totals
        self.waiting = WaitingQueue(replica.capacity, replica.calls, replica.offloader)
        self.mask_throttle = MaskThrottle()
        self._fair_share = FairShare(replica, self.waiting, self._preempt_for_room)
        self._in_flight: deque[tuple[int, SchedulerOutput]] = deque()
        self._last_step_encoded_alone = False
        # Whether the last step left requests waiting that another replica could take.
        self.left_some_waiting = False

    def schedule(self) -> SchedulerOutput:
        """Spends one step's token budget: running requests first, preempting if pages run out, and then new ones."""
        replica, output = self.replica, SchedulerOutput(self.replica.capacity.step_tokens)
        replica.kv_cache.free_passed_pages()
        if self._schedule_isolated(output):
            return output
        preemptions = self._totals.preemptions
        small_calls = self._fair_share.make_room()
        prefilling = self._schedule_running(self.mask_throttle.due(replica.running), output)
        # After a preemption, a newcomer would only take the room that was just made.
        may_admit = self._totals.preemptions == preemptions and bool(self.waiting)

        for group, num_seqs in small_calls.items():  # they go first, into the room that large calls gave up
            prefix = replica.kv_cache.find_prefix(group, num_seqs)
            if num_seqs <= replica.free_slots and prefix.taken_pages <= replica.kv_cache.spare_pages:
                self._admit(group, prefix, output)
        if may_admit and sum(group.tokens_to_prefill for group in prefilling) >= output.budget_tokens:
            # A long prompt would take the whole step, so short ones get up to half of it first.
            self._admit_waiting(output, keep_tokens=(output.budget_tokens + 1) // 2)
        for group in prefilling:
            self._prefill(group, output)
        if may_admit:
            self._admit_waiting(output)
        if replica.encoding.unfinished:
            replica.encoding.schedule(output)
        schedule_drafts(replica, output)
        return output

    def _schedule_running(self, groups: Iterable[SequenceGroup], output: SchedulerOutput) -> list[SequenceGroup]:
        """Gives each group its pages, and each decoding sequence its row. Returns the groups that are prefilling."""
        replica, batch, prefilling = self.replica, self.replica.decode_batch, []
        for group in batch.begin_step(groups):
            if group in replica.encoding.unfinished:
                continue
            if not self._allocate(group, counts := group.decode_counts(), output):
                break
            if len(counts) == len(group.seqs):
                batch.keep(group)
                continue
            batch.leave_out(group)
            for seq, count in counts.items():
                output.add_row(seq, count)
            if group.tokens_to_prefill:
                prefilling.append(group)
        output.add_single_rows(batch.seqs, batch.slots, batch.epochs)
        output.decode_rows = len(output.seqs)
        return prefilling

    def _allocate(self, group: SequenceGroup, counts: dict[Sequence, int], output: SchedulerOutput) -> bool:
        """Preempts the youngest groups until this one has its pages. Returns whether it is still running.

        Groups come here oldest first, so none that already has a part in the step is preempted.
        """
        lengths, ahead = {}, self.replica.tokens_to_preallocate
        for seq in group.seqs:
            if (length := seq.scheduled + counts[seq] if seq in counts else len(seq.tokens)) > seq.allocated:
                lengths[seq] = min(length + ahead, seq.reach) if seq in counts else length
        while lengths and group.is_running and not self.replica.kv_cache.allocate(lengths, output.new_pages):
            youngest = self.replica.running[-1]
            self._preempt_for_room(youngest, len(youngest.seqs))
        return group.is_running

    def _prefill(self, group: SequenceGroup, output: SchedulerOutput) -> None:
        kv_cache = self.replica.kv_cache
        ends = kv_cache.prefill_ends(group, output.budget_tokens)
        if group.images:
            ends = self.replica.images.limit_prefill(group, ends, output)
        # In order, so that no sequence runs before the first has written the pages that they share.
        for seq, end in zip(group.seqs, ends, strict=True):
            if (count := min(min(end, seq.allocated) - seq.scheduled, output.budget_tokens)) > 0:
                output.add_row(seq, count)
                kv_cache.note_prefill(seq, count)

    def _admit_waiting(self, output: SchedulerOutput, keep_tokens: int = 0) -> None:
        """With `keep_tokens`, takes only groups that can finish their prefill and leave that much budget."""
        for group in self.waiting.candidates():
            has_room = self.replica.free_slots and output.budget_tokens > keep_tokens and not _is_full(output)
            if not has_room or runs_alone(group):
                return
            self._admit_if_it_fits(group, output, keep_tokens)

    def _admit_if_it_fits(self, group: SequenceGroup, output: SchedulerOutput, keep_tokens: int = 0) -> None:
        replica = self.replica
        if not (is_ready := replica.grammars.is_ready(group)) or replica.calls.of(group).running:
            group.overtaken = 0  # it is not short of room, or its call is being served, so nobody need wait for it
        num_seqs = self._fair_share.seqs_to_start(group) if group is next(iter(self.waiting)) else len(group.seqs)
        if not is_ready or num_seqs > replica.free_slots:
            return
        prefix = replica.kv_cache.find_prefix(group, num_seqs)
        if not replica.has_stored_pages_for(group, prefix):
            group.overtaken = 0  # it waits for a copy, and nobody else should
            return
        if not replica.encoding.has_room(prefix.uncached_encoder_tokens):
            group.overtaken = 0  # it waits only for other long inputs, so short ones need not wait for it
        is_short_enough = not keep_tokens or prefix.uncached_tokens <= output.budget_tokens - keep_tokens
        if is_short_enough and prefix.taken_pages <= replica.admissible_pages:
            self._admit(group, prefix, output)

    def _admit(self, group: SequenceGroup, prefix: Prefix, output: SchedulerOutput) -> None:
        """Starts the sequences that `prefix` is for, if slots and pages were all that they lacked. The rest wait on."""
        replica, encoder_tokens = self.replica, prefix.uncached_encoder_tokens
        step_has_room = not _is_full(output) and replica.encoding.fits(encoder_tokens, output)
        if not (step_has_room and replica.is_ready_for(group, prefix)):
            return
        if replica.offloader and not group.has_started:
            replica.offloader.count(group, prefix, self._totals)
        self.waiting.remove(group)
        if left_out := len(group.seqs) - len(prefix.starts):
            self.waiting.add(group.split(left_out))
        replica.add(group, prefix, output)
        if not group.has_started:
            group.has_started = True
            cached = group.encoder_tokens - encoder_tokens if group.encoder_input else prefix.starts[0]
            self._out.send_event(group.owner, Started(group.id, cached))
        if group not in replica.encoding.unfinished:
            self._prefill(group, output)

    def _schedule_isolated(self, output: SchedulerOutput) -> bool:
        """Runs a request alone, to learn whether it caused a failure. Returns whether the step is for such a one."""
        encoding = self.replica.encoding
        # An encoder's input may be long, so the other requests get every second step.
        self._last_step_encoded_alone = not self._last_step_encoded_alone and encoding.schedule_isolated(output)
        if self._last_step_encoded_alone:
            return True
        for group in self.replica.isolated:
            if runs_alone(group) and group not in encoding.unfinished:
                if self._schedule_running([group], output):
                    self._prefill(group, output)
                return group.is_running
        if self.waiting and runs_alone(first := self.waiting.first()):
            self._admit_if_it_fits(first, output)
        return not output.is_empty

    def _preempt(self, group: SequenceGroup, will_resume: bool = False) -> None:
        """Sends a group back to the queue. Its tokens in flight are dropped, and later sampled again, the same."""
        self.replica.remove(group, will_resume)
        self.waiting.add(group)
        self._totals.preemptions += 1

    def _preempt_for_room(self, group: SequenceGroup, num_seqs: int) -> None:
        """Preempts the group's last `num_seqs` sequences. Their KV stays in the cache while it can."""
        if num_seqs == len(group.seqs):
            self._preempt(group, will_resume=True)
            return
        for seq in group.seqs[-num_seqs:]:
            self.replica.remove_seq(seq)
        self.waiting.add(group.split(num_seqs))
        self._totals.preemptions += 1

    def send_steps(self) -> None:
        """Schedules until the replica has all the steps in flight that it may, or there is nothing to do."""
        replica = self.replica
        while len(self._in_flight) < replica.capacity.steps_in_flight:
            preemptions, output = self._totals.preemptions, self.schedule()
            self.left_some_waiting = len(self.waiting) > len(replica.grammars.unfinished)
            self._send_offloading()
            if not output.is_empty:
                step = output.to_step(next(replica.ids), replica.freed_slots)
                step.state_updates = replica.kv_cache.take_state_updates()
                step.kept_images = replica.images.take_kept()
                self._broadcast(step)
                self._step_tokens.add(replica.capacity.step_tokens - output.budget_tokens)
                self._in_flight.append((step.id, output))
                replica.freed_slots.clear()
            elif self._totals.preemptions == preemptions:  # otherwise the preempted may fit again, with no result due
                break
        self._send_offloading()
        for messages in (replica.adapters.messages, replica.grammars.messages):
            for message in messages:
                self._broadcast(message)
            messages.clear()

    def _send_offloading(self) -> None:
        for message in self.replica.offloader.take_messages() if self.replica.offloader else ():
            self._broadcast(message)

    def _broadcast(self, message: Message) -> None:
        for rank in self.ranks:
            self._out.send(rank, message)

    def update(self, reply: StepResult | StepFailed) -> None:
        """Applies the reply to the oldest step in flight."""
        if not self._in_flight or reply.id != self._in_flight[0][0]:
            return  # it is for a step sent before a failure, or before this replica last joined
        _, output = self._in_flight.popleft()
        if isinstance(reply, StepFailed):
            blame_failed_step(output, reply.reason, self._end)
            self._reset()
            return
        self.mask_throttle.note(output.seqs, reply.slow_masks_s)
        for key, fault in reply.image_faults.items():
            self._fail_image(key, fault)
        for row, fault in reply.grammar_faults.items():
            if (seq := output.seqs[row]).epoch == output.epochs[row]:
                self._fail_grammar(seq.group, fault)
        for row, chunk in reply.prompt_scores.items():
            if (seq := output.seqs[row]).epoch == output.epochs[row]:
                self._send_prompt_scores(seq.group, chunk)
        gains = codec.unpack(reply.counts).tolist()
        if output.may_draft or 0 in gains[: output.decode_rows]:
            settle_drafts(self.replica, output, reply, gains, self._totals)
        self._append_tokens(output, reply)

    def _append_tokens(self, output: SchedulerOutput, result: StepResult) -> None:
        plain_tokens, other_rows = self.replica.slot_table.take_tokens(output.slots, result)
        for owner, tokens in plain_tokens:
            self._out.send_plain_tokens(owner, tokens)
        for row, token_ids in other_rows.items():
            if (seq := output.seqs[row]).epoch == output.epochs[row]:  # an earlier row may have ended its request
                self._append(seq, token_ids, result, row)

    def _append(self, seq: Sequence, token_ids: list[int], result: StepResult, row: int) -> None:
        group, kv_cache = seq.group, self.replica.kv_cache
        self.replica.slot_table.close_fast_path(seq)
        length = len(seq.tokens)
        group.failures, status = 0, group.append(seq, token_ids, result, row, self._out)
        kv_cache.advance(seq, len(seq.tokens) - 1)  # the newest token has no KV yet
        self.replica.slot_table.open_fast_path(seq)
        if self.replica.offloader and status != "not_finite":
            self.replica.offloader.write_gain(seq, length)
        if status == "not_finite":
            kv_cache.invalidate(seq)
            if not self._retry_apart(group):
                self._end(group, ErrorInfo("failed", f"{group.why_no_result}, for which a wider --dtype may help"))
        elif status == "finished" and (group.in_lockstep or len(group.seqs) == 1):
            self._end(group, None)
        elif status == "finished":
            self.stop_seq(seq)
        elif len(seq.tokens) > group.rescale_past:
            self._rescale_if_due(group)

    def _retry_apart(self, group: SequenceGroup) -> bool:
        """Restarts a group that has met NaN, once, if it has read cached pages. Returns whether it did.

        Kernels give a masked value a weight of zero, so another request's NaN can spoil the pages before its token.
        """
        if may_retry := group.has_read_cache and not group.has_own_keys:
            self._preempt(group)
            group.stop_sharing()
        return may_retry

    def _send_prompt_scores(self, group: SequenceGroup, chunk: ChunkScores) -> None:
        if limits.LOWEST_LOGPROB in chunk.logprobs and self._retry_apart(group):  # it stands for NaN too
            return
        known = group.next_scored - chunk.first_position
        if fresh := chunk.logprobs[known:]:
            group.next_scored += len(fresh)
            scores = PromptScores(group.id, fresh, chunk.top_ids[known:], chunk.top_logprobs[known:])
            self._out.send_event(group.owner, scores)

    def _rescale_if_due(self, group: SequenceGroup) -> None:
        """Restarts a group whose sequences have all passed `rescale_past`. They share pages, so none goes alone."""
        if all(len(seq.tokens) > group.rescale_past for seq in group.seqs):
            self._preempt(group)
            group.rescale()

    def stop_seq(self, seq: Sequence) -> None:
        """Ends one sequence of a running group that has others."""
        group = seq.group
        if seq.scheduled < group.prompt_tokens or group in self.replica.encoding.unfinished:
            # It may not have written the pages that the other sequences share, so one of them must start over.
            self._preempt(group)
            group.seqs.remove(seq)
        else:
            self.replica.remove_seq(seq)
            group.seqs.remove(seq)
            self._rescale_if_due(group)

    def remove(self, group: SequenceGroup) -> None:
        """Takes a running or waiting group away from this replica."""
        if group.is_running:
            self.replica.remove(group)
        else:
            self.waiting.remove(group)
            self.replica.grammars.drop(group)

    def note_grammar(self, reply: GrammarCompiled) -> None:
        if (group := self.replica.grammars.unfinished.pop(reply.key, None)) and reply.fault:
            self._fail_grammar(group, reply.fault)

    def _fail_grammar(self, group: SequenceGroup, fault: str) -> None:
        self._end(group, ErrorInfo("invalid", f"the output cannot be kept to its schema or grammar: {fault}"))

    def _fail_image(self, key: bytes, fault: str) -> None:
        """Ends the running requests that have this image, and forgets all that was computed from it."""
        for group in [one for one in self.replica.running if any(image.key == key for image in one.images)]:
            if group.is_running:  # it may have ended with another group of its request
                self.replica.kv_cache.invalidate(group.seqs[0])
                self._end(group, ErrorInfo("failed", f"the vision tower failed on an image: {fault}"))
        self.replica.images.drop(key)

    def abandon(self) -> list[SequenceGroup]:
        """Gives up a replica that was lost, and returns its groups."""
        blame_lost_replica((output for _, output in self._in_flight), self._end)
        self._reset()
        # These break the cycles. A full collection is rare, and until then each lost replica would keep megabytes.
        del self._fair_share
        self.replica.kv_cache.detach_offloader()
        return list(self.waiting)

    def _reset(self) -> None:
        """Preempts everything, after a failure that leaves nothing on the device to be trusted."""
        self._in_flight.clear()
        while self.replica.running:
            self._preempt(self.replica.running[-1])
        self.replica.kv_cache.reset_prefix_cache()
        self.replica.adapters.forget_slots()
        self.replica.images.forget()


def _is_full(output: SchedulerOutput) -> bool:
    return output.admitted_tokens > _MOST_ADMITTED_TOKENS or len(output.admissions) > _MOST_ADMISSIONS
