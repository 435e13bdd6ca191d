"""A model's totals over all its tokenizers, which any one of them can report."""

from octavo.protocol.messages.control import Status
from octavo.protocol.messages.metrics import RequestMetrics
from octavo.protocol.shared_memory import SharedMemory, Totals


class RequestTotals(Totals[RequestMetrics]):
    def __init__(self) -> None:
        super().__init__(RequestMetrics())
        self.dropped_frames = 0

    def share(self, memory: SharedMemory) -> None:
        super().share(memory)
        # These count open requests, and those of this number's last process have ended or moved.
        self.own.waiting_adapters.clear()
        self.own.running_adapters.clear()

    def publish(self) -> None:
        super().publish()
        if self.memory:
            self.memory.gauge("dropped_frames")[self.memory.number] = self.dropped_frames

    def report(self, status: Status, with_metrics: bool) -> None:
        self.publish()
        status.metrics = self.sum() if with_metrics else None
        status.load.dropped_frames += sum(self.memory.gauge("dropped_frames")) if self.memory else self.dropped_frames
