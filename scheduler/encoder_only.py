"""The scheduler of a replica whose model is an encoder alone, and so keeps no KV between steps."""

from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.scheduler_output import SchedulerOutput
from octavo.scheduler.sequence.sequence import SequenceGroup


class EncoderOnlyScheduler(Scheduler):
    def _prefill(self, group: SequenceGroup, output: SchedulerOutput) -> None:
        """Every token attends to all the others, so an input runs whole. A step's last one may pass its budget."""
        if not (seq := group.seqs[0]).scheduled:
            output.add_row(seq, len(seq.tokens))
