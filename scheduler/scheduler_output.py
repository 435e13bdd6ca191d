"""What the scheduler has decided for one step. It is kept until the step's result comes."""

from array import array

from octavo.protocol.messages.images import ImageWork
from octavo.protocol.messages.steps import Admission, Step
from octavo.protocol.transport import codec
from octavo.scheduler.sequence.sequence import Sequence, SequenceGroup

_ONE = array("i", [1])


class SchedulerOutput:
    def __init__(self, budget_tokens: int) -> None:
        self.budget_tokens = budget_tokens
        self.admissions: list[Admission] = []
        self.admitted_tokens = self.encoder_tokens = 0
        self.adapter_loads: dict[int, str] = {}
        self.new_pages = array("i")
        self.encoder_chunks: dict[int, int] = {}
        # The images that it encodes, the budget that they take, and all those that it needs.
        self.image_work: dict[bytes, ImageWork] = {}
        self.image_tokens = 0
        self.used_images: set[bytes] = set()
        # For each row, its sequence, that sequence's slot and epoch, and how many tokens it computes.
        self.seqs: list[Sequence] = []
        self.slots, self.epochs, self.counts = array("i"), array("i"), array("i")
        self.decode_rows = 0
        # Whether the step had room for draft tokens, and by row, how many the worker may add to its count.
        self.may_draft = False
        self.spare_tokens: dict[int, int] = {}
        # The first sequence, and its epoch, of each group that the step admits or encodes. It may have no row.
        self._prepared: list[tuple[Sequence, int]] = []

    @property
    def is_empty(self) -> bool:
        return not (self.seqs or self._prepared)

    @property
    def involved(self) -> list[tuple[Sequence, int]]:
        """The sequences that could be the cause if the step fails, with their epochs."""
        return [*zip(self.seqs, self.epochs, strict=True), *self._prepared]

    def add_admission(self, group: SequenceGroup, admission: Admission) -> None:
        self.admissions.append(admission)
        self._prepared.append((group.seqs[0], group.seqs[0].epoch))

    def add_encoding(self, group: SequenceGroup, tokens: int) -> None:
        self.encoder_chunks[group.seqs[0].slot] = tokens
        self._prepared.append((group.seqs[0], group.seqs[0].epoch))

    def add_image_work(self, group: SequenceGroup, work: ImageWork) -> None:
        self.image_work[work.key] = work
        self._prepared.append((group.seqs[0], group.seqs[0].epoch))

    def add_row(self, seq: Sequence, count: int) -> None:
        self.seqs.append(seq)
        self.slots.append(seq.slot)
        self.counts.append(count)
        self.epochs.append(seq.epoch)
        self.budget_tokens -= count
        seq.scheduled += count

    def add_single_rows(self, seqs: list[Sequence], slots: "array[int]", epochs: "array[int]") -> None:
        """Adds a row of one token for each sequence."""
        self.seqs += seqs
        self.slots += slots
        self.epochs += epochs
        self.counts += _ONE * len(seqs)
        self.budget_tokens -= len(seqs)
        for seq in seqs:
            seq.scheduled += 1

    def widen_row(self, row: int, tokens: int, spare: int) -> None:
        """Adds draft tokens to a decoding row. The worker need not compute the last `spare` of them."""
        self.counts[row] += tokens - spare
        self.budget_tokens -= tokens
        self.seqs[row].scheduled += tokens
        if spare:
            self.spare_tokens[row] = spare

    def to_step(self, step_id: int, freed_slots: list[int]) -> Step:
        changes = codec.pack(freed_slots), self.admissions, self.new_pages.tobytes()
        rows = self.slots.tobytes(), self.counts.tobytes(), self.decode_rows
        step = Step(step_id, *changes, *rows, self.adapter_loads, self.encoder_chunks, spare_tokens=self.spare_tokens)
        step.image_work = list(self.image_work.values())
        return step
