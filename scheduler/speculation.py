"""The scheduler's part in speculative decoding. Draft tokens take only the budget and pages that a step has left.

Where the worker can see what is worth drafting, as in prompt lookup on a CPU or under a grammar, a row gets spare
tokens, of which the worker uses as many as it likes. Otherwise `DraftLength` says how many it must draft.
"""

from octavo.protocol.messages.control import Load
from octavo.protocol.messages.steps import StepResult
from octavo.scheduler.replica.replica import Replica
from octavo.scheduler.scheduler_output import SchedulerOutput
from octavo.scheduler.sequence.sequence import Sequence


def schedule_drafts(replica: Replica, output: SchedulerOutput) -> None:
    """Widens the decoding rows of a step that is otherwise complete."""
    capacity = replica.capacity
    if capacity.decode_tokens == 1 or not (rows := output.decode_rows):
        return
    most = min(capacity.decode_tokens - 1, capacity.draft_step_tokens // rows - 1, output.budget_tokens // rows)
    output.may_draft = most > 0
    for row, seq in enumerate(output.seqs[:rows] if output.may_draft else ()):
        if (group := seq.group).in_lockstep:  # beams have no single next token
            continue
        fixed = 0 if capacity.sets_draft_length else min(seq.draft_length.decode_tokens - 1, most)
        # Spare tokens mostly go unused, so they leave the last position, which keeps the next step in flight.
        wanted = min(most, seq.reach - seq.scheduled - 1) if capacity.sets_draft_length or group.grammar else 0
        if (room := _make_room(replica, seq, max(fixed, wanted), output)) > 0:
            output.widen_row(row, room, spare=max(room - fixed, 0))
            replica.decode_batch.review_next_step(group)


def _make_room(replica: Replica, seq: Sequence, tokens: int, output: SchedulerOutput) -> int:
    """Returns for how many of these tokens it has pages. It takes none that a running sequence needs next."""
    if (length := min(seq.scheduled + tokens, seq.reach)) > seq.allocated:
        lengths = {seq: length}
        if replica.kv_cache.pages_needed(lengths) <= replica.admissible_pages:
            replica.kv_cache.allocate(lengths, output.new_pages)
    return min(tokens, seq.allocated - seq.scheduled)


def settle_drafts(replica: Replica, output: SchedulerOutput, result: StepResult, gains: list[int], load: Load) -> None:
    """Rolls back the tokens that decoding rows were scheduled for and did not gain."""
    adapts = output.may_draft and not replica.capacity.sets_draft_length
    for row in range(output.decode_rows):
        seq, count, gained = output.seqs[row], output.counts[row], gains[row]
        if seq.epoch == output.epochs[row]:
            replica.kv_cache.roll_back(seq, count + output.spare_tokens.get(row, 0) - gained)
            load.guessed_tokens += count + result.used_spare_tokens.get(row, 0) - 1
            load.accepted_tokens += max(gained - 1, 0)
            if adapts:
                seq.draft_length.update(count, min(gained, count))
