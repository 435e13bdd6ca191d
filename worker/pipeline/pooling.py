"""A pooling decoder in a pipeline. Only the last stage pools, and nothing goes back."""

import torch
from torch import Tensor

from octavo.protocol.messages.steps import Step
from octavo.worker.device import DeviceEvent
from octavo.worker.distributed import StageRanks
from octavo.worker.input_batch import ints
from octavo.worker.kernels.interface import Ints
from octavo.worker.layers import Batch
from octavo.worker.pipeline.runner import PassedStep
from octavo.worker.pooling.runner import PendingRows, PoolingRunner


class PoolingStageRunner(PoolingRunner):
    @property
    def _ranks(self) -> StageRanks:
        assert isinstance(self.executor.ranks, StageRanks)
        return self.executor.ranks

    @torch.inference_mode()
    def launch(self, step: Step) -> PendingRows | PassedStep:  # type: ignore[override]
        self._ranks.begin_step(step.unanswered_steps)
        if self._ranks.is_last_stage:
            launched: PendingRows = super().launch(step)
            return launched
        self._admit(step)
        self._ranks.send_on(self._run(step)[-1].clone(memory_format=torch.contiguous_format))
        return PassedStep(step.id, DeviceEvent(self.device))

    def forget_sequences(self) -> None:
        self._ranks.begin_step(0)
        super().forget_sequences()

    def _run(self, step: Step) -> tuple[Ints, Ints, Ints, Ints, Batch, Tensor]:
        if (received := self.executor.received) is not None:
            self._ranks.receive_into(received[: int(ints(step.counts).sum())])
        return super()._run(step)
