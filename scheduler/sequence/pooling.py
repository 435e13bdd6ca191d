"""The sequence group of one input to a pooling model. It only prefills, and a row of numbers is its one result."""

from octavo.protocol.messages.sequences import PooledRow, Submit
from octavo.protocol.messages.steps import NO_TOKEN, Admission, StepResult
from octavo.protocol.transport.sockets import Peer
from octavo.scheduler.send_queue import SendQueue
from octavo.scheduler.sequence.sequence import Sequence, SequenceGroup, SequenceStatus


class PoolingGroup(SequenceGroup):
    why_no_result = "the model's output was not finite"
    __slots__ = ("_params",)

    def __init__(self, owner: Peer, request: Submit, arrival: int, rescale_past: int | None) -> None:
        super().__init__(owner, request, arrival, rescale_past)
        assert request.pooling
        self._params = request.pooling
        if not request.pooling.reuses_prefix:
            self.public_tokens = 0

    def admit(self) -> Admission:
        admission = super().admit()
        admission.pooling = self._params
        return admission

    def append(
        self, seq: Sequence, token_ids: list[int], result: StepResult, row: int, out: SendQueue
    ) -> SequenceStatus:
        if NO_TOKEN in token_ids:
            return "not_finite"
        out.send_event(self.owner, PooledRow(self.id, result.pooled[row]))
        return "finished"
