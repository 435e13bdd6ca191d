"""Speculative decoding in a pipeline. The first stage proposes draft tokens, and the last one verifies them."""

from dataclasses import dataclass

from torch import Tensor

from octavo.protocol.messages.steps import Step
from octavo.worker.device import upload
from octavo.worker.distributed import StageRanks
from octavo.worker.kernels.interface import Ints
from octavo.worker.spec_decode.verifier import Speculation


@dataclass(frozen=True)
class StageSpeculation(Speculation):
    """Grammars are followed in the last stage, so the text that they force is not offered as drafts."""

    ranks: StageRanks

    def share(self, values: Tensor) -> None:
        if self.ranks.is_first_stage:
            self.ranks.broadcast(values)
        self.ranks.relay(values)

    def _use_spare_tokens(
        self, step: Step, slots: Ints, starts: Ints, counts: Ints
    ) -> tuple[dict[int, list[int]], Ints]:
        if not (lengths := self.input_batch.tables.lengths).is_cpu:  # only a CPU's prompt lookup would use them
            return {}, counts
        known, widths = self._extend(step, slots, starts, counts)
        self.share(shared := upload(widths, lengths.device))
        return known, shared.numpy()
