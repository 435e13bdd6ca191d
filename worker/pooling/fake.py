"""`--fake-workers` for a pooling model. A row is made up from a hash of the input, so a mixed-up one shows."""

import random
from array import array

from octavo.protocol.config.nested import with_text_defaults
from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.steps import Step, StepResult
from octavo.protocol.pooling.config import PoolingConfig
from octavo.protocol.pooling.reader import ENCODER_TYPES
from octavo.protocol.storage.model_files import ModelFiles
from octavo.protocol.transport import codec
from octavo.worker.fake_runner import InstantRunner, fake_capacity
from octavo.worker.step_loop import FinishedStep


def fake_pooling_capacity(settings: Settings, files: ModelFiles, pooling: PoolingConfig) -> Capacity:
    config, capacity = with_text_defaults(files.read_json("config.json")), fake_capacity(settings, files)
    capacity.pooled_width = pooling.width(config.get("hidden_size") or config.get("dim") or 768)
    capacity.max_length = 1 + (settings.max_length or min(capacity.max_length, pooling.max_length or 2**31))
    capacity.pages += 1
    if config.get("model_type") in ENCODER_TYPES:
        capacity.pages, capacity.kv_cache_groups = 0, ()
    return capacity


class InstantPoolingRunner(InstantRunner):
    def __init__(self, capacity: Capacity, step_s: float) -> None:
        super().__init__(capacity.vocab_size, step_s)
        self._width = capacity.pooled_width

    def launch(self, step: Step) -> FinishedStep:
        finished = super().launch(step)
        result = finished.result
        assert isinstance(result, StepResult)
        for row, (slot, count) in enumerate(zip(codec.unpack(step.slots), codec.unpack(result.counts), strict=True)):
            if count:
                draws = random.Random(self._slots[slot].state).randbytes(self._width)
                result.pooled[row] = array("f", [(draw - 127.5) / 64 for draw in draws]).tobytes()
        return finished
