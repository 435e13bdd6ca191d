"""What a worker's process runs: the real engine, or the fake one."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from octavo.protocol.sequences import Capacity
from octavo.protocol.settings import Settings
from octavo.worker import host
from octavo.worker.instant import InstantRunner, fake_capacity
from octavo.worker.loop import StepRunner

if TYPE_CHECKING:
    from octavo.worker.adapters.cache import HostCache

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    runner: StepRunner
    capacity: Capacity
    weight_bytes: int = 0
    adapters: "HostCache | None" = None
    peak_device_bytes: Callable[[], int | None] = lambda: None


def start_engine(settings: Settings, rank: int, run_folder: Path) -> Engine:
    if settings.fake_workers:
        log.warning("the workers are fake, so answers are made up")
        capacity = fake_capacity(settings)
        return Engine(InstantRunner(capacity.vocab_size, settings.fake_step_ms / 1000), capacity)
    began_s = time.monotonic()
    host.limit_threads(settings.tensor_parallel)
    from octavo.worker.memory import peak_device_bytes
    from octavo.worker.startup import start_runner

    log.info("importing torch took %.2f s", time.monotonic() - began_s)
    runner, capacity, weight_bytes = start_runner(settings, rank, run_folder)
    peak = partial(peak_device_bytes, runner.device)
    return Engine(runner, capacity, weight_bytes, runner.network.adapters.cache, peak)
