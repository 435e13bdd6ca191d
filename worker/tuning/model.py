"""Starts a model with given trials and tiles, which puts them through the start-up checks, and times its steps."""

import signal
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from octavo.protocol.config.tuning import Shape, TileSizes, Tuning
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.diagnosis import ModelTimes, TimeModel
from octavo.protocol.messages.steps import Step
from octavo.protocol.storage.model_files import ModelFiles
from octavo.protocol.transport import codec
from octavo.worker.device import choose_device
from octavo.worker.distributed import TensorParallel
from octavo.worker.kernels import cards
from octavo.worker.kernels.tuned import TunedTiles, step_size
from octavo.worker.loader.sharding import Shard, Stage
from octavo.worker.model_runner import ModelRunner
from octavo.worker.pipeline.partition import choose_stage
from octavo.worker.startup.gpu.dummy_requests import DummyRequests
from octavo.worker.startup.gpu.paths import GpuOptions
from octavo.worker.startup.startup import Startup, start_runner
from octavo.worker.tuning import timing

DECODE_ROWS, PROMPT_TOKENS, DECODE_STEPS = (1, 16, 64), (128, 2048), 16
_LIMIT_S = 1200


class _FirstRank(TensorParallel):
    """One rank's share of a model, run alone. Collectives take no time, and no trial or tile changes them."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> None:
        pass

    def gather_columns(self, x: Tensor) -> Tensor:
        return x if self.is_single else x.repeat(1, self.shard.ranks)

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        return value


class _FirstStage(Startup):
    """A model that needs a pipeline may not fit on one card. It is timed with the layers of its first stage alone."""

    def choose_stage(self, rank: int) -> Stage:
        return Stage(0, choose_stage(self.settings, self.config, rank).partition[:1])


class _WatchedTiles(TunedTiles):
    """Notes each layer and size of step that a kernel asks about."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning.tiles)
        self.asked: dict[Shape, set[int]] = defaultdict(set)

    def find(self, shape: Shape, tokens: int) -> TileSizes | None:
        self.asked[shape].add(step_size(tokens))
        return super().find(shape, tokens)


def time_model(question: TimeModel) -> ModelTimes:
    settings, tiles = question.settings, _WatchedTiles(question.tuning)
    signal.alarm(_LIMIT_S)
    if cards.capability(choose_device(settings, 0)) < cards.AMPERE:
        raise StartupError("there is nothing to tune without an Ampere or newer GPU")
    # A GGUF file has a type for each tensor, which decides the layers' shapes. Random weights would all have one.
    if gguf := ModelFiles(settings.model, settings.revision).gguf:
        signal.alarm(0)
        gguf.download()
        signal.alarm(_LIMIT_S)
    settings = replace(settings, random_weights=not gguf)
    ranks, options = _FirstRank(Shard(0, settings.tensor_parallel)), GpuOptions(tuning=(question.tuning.trials, tiles))
    with tempfile.TemporaryDirectory() as folder:
        runner, capacity, _, paths = start_runner(settings, 0, Path(folder), ranks, options, _FirstStage)
        step_ms = _time_steps(runner, capacity)
    from octavo.worker.tuning.candidates import list_candidates

    assert paths.target
    candidates = list_candidates(tiles.asked, capacity.dtype, overlap="overlap" in question.tuning.trials)
    return ModelTimes(paths.target, paths.obstacles, step_ms, candidates)


def _time_steps(runner: ModelRunner, capacity: Capacity) -> dict[str, float]:
    dummies, step_ms = DummyRequests(runner, capacity, scored=False), {}
    for batch in dummies.batches(capacity.step_tokens):
        dummies.run(batch, decode=False)
    with dummies.adapter_choices() as choices:
        for rows in sorted({min(rows, len(dummies.prompts)) for rows in DECODE_ROWS}):
            first = dummies.step(dummies.prompts[:rows], decode=True, adapted=choices[-1])
            room = capacity.max_length - len(dummies.prompts[0].token_ids)
            later = Step(0, b"", [], b"", first.slots, codec.pack([1] * rows), rows)
            steps = [first] + [later] * (min(DECODE_STEPS, room) - 1)
            step_ms[f"decode {rows}"] = 1000 * timing.least_seconds(partial(_run, runner, steps)) / len(steps)
        for tokens in sorted({min(tokens, capacity.step_tokens, capacity.max_length - 1) for tokens in PROMPT_TOKENS}):
            step = dummies.step([dummies.uncached_prompt(tokens)], decode=False, adapted=choices[-1])
            step_ms[f"prefill {tokens}"] = 1000 * timing.least_seconds(partial(_run, runner, [step]))
    return step_ms


def _run(runner: ModelRunner, steps: list[Step]) -> None:
    """Launches each step without waiting for the last, as when serving."""
    for step in steps:
        runner.launch(step)
