"""Starts one stage. These phases add to the ones in `startup/startup.py`."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.pooling.config import PoolingConfig
from octavo.worker.distributed import StageRanks
from octavo.worker.input_batch import InputBatch
from octavo.worker.kv_cache import KVCache, LayerCounts
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Stage
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.model_runner import ModelRunner
from octavo.worker.pipeline.encoder_decoder import FirstStageExecutor, LaterStageExecutor
from octavo.worker.pipeline.images import ImageFollower, NoWeights
from octavo.worker.pipeline.partition import choose_stage
from octavo.worker.pipeline.pooling import PoolingStageRunner
from octavo.worker.pipeline.runner import EarlierStageRunner, LastStageRunner
from octavo.worker.startup.pooling import PoolingStartup
from octavo.worker.startup.startup import Startup
from octavo.worker.startup.vision import Vision, load_vision

log = logging.getLogger(__name__)


def choose_phases(settings: Settings, pooling: PoolingConfig | None) -> Callable[..., Startup]:
    """What to give `start_runner`."""
    has_stages = settings.pipeline_parallel > 1
    if pooling:
        return partial(PoolingStageStartup if has_stages else PoolingStartup, pooling)
    return StageStartup if has_stages else Startup


class StageStartup(Startup):
    ranks: StageRanks

    def choose_stage(self, rank: int) -> Stage:
        stage = choose_stage(self.settings, self.config, rank)
        log.info("the %d stages have %s layers", len(stage.partition), ", ".join(map(str, stage.partition)))
        if self.config.encoder_activations:
            self.executor_class = FirstStageExecutor if stage.is_first else LaterStageExecutor
        return stage

    def load_weights(self) -> None:
        super().load_weights()
        if not self.loader.divided:
            raise StartupError("--pipeline-parallel cannot divide this family, which does not use `Loader.layers`")
        if self.vision and (needed := self.vision.tower.streams - 1) > self.stage.partition[0]:
            cause = f"images are added to the first {needed} layers, so the first stage must have them all"
            raise StartupError(f"{cause}. Set --pipeline-partition, or --language-model-only")
        names = self.ranks.gather(list(self.loader.lora_targets), list[str])
        self.loader.other_lora_targets = {name for own in names for name in own} - self.loader.lora_targets.keys()

    def load_vision(self) -> tuple[Vision | None, str]:
        """The first stage decides whether the model takes images."""
        vision, why_not = super().load_vision() if self.stage.is_first else (None, "")
        has_tower, why_not = self.ranks.gather((vision is not None, why_not), tuple[bool, str])[0]
        if self.stage.is_first or not has_tower:
            return vision, why_not
        layout = Layout(torch.device("meta"), self.layout.dtype)
        loader = Loader(NoWeights(layout.device, layout.dtype), self.ranks.shard, layout, None)
        vision, why_not = load_vision(self.settings, self.source, lambda: loader)
        if not vision:
            raise StartupError(f"a later stage cannot follow the model's images: {why_not}")
        vision.encoder_class, vision.embedding_width = ImageFollower, 0
        return vision, ""

    def count_layers(self, own: LayerCounts) -> LayerCounts:
        """All stages must have the same KV cache groups, which are made for the stage that has most of each spec."""
        return [one for counts in self.ranks.gather(own, LayerCounts) for one in counts]

    def make_runner(self, executor: ModelExecutor, input_batch: InputBatch, kv_cache: KVCache) -> ModelRunner:
        if not self.stage.is_first:
            shape = (self.step_tokens, self.config.stage_width)
            executor.received = torch.zeros(shape, dtype=self.layout.dtype, device=self.device)
        return super().make_runner(executor, input_batch, kv_cache)

    def runner_class(self) -> Callable[..., ModelRunner]:
        return partial(LastStageRunner if self.stage.is_last else EarlierStageRunner, width=self.config.stage_width)

    def open_page_store(self) -> None:
        super().open_page_store()
        if (store := self.runner.page_store) and isinstance(self.runner, EarlierStageRunner):
            store.finish_steps = self.runner.finish_states

    def _room_bytes(self) -> int:
        """The hidden states of each step in flight are kept until it is answered."""
        sent_values = 0 if self.stage.is_last else 2 * self.ranks.stages * self.step_tokens * self.config.stage_width
        return super()._room_bytes() - sent_values * self.layout.dtype.itemsize

    def _describe(self, pages: int) -> Capacity:
        """Every rank reports the first stage's, which knows of images and drafts, with all stages' layers."""
        capacities = self.ranks.gather(super()._describe(pages), Capacity)
        capacity = capacities[0]
        capacity.layer_shapes = {name: shape for one in capacities for name, shape in one.layer_shapes.items()}
        capacity.use_stages(self.ranks.stages)
        return capacity


class PoolingStageStartup(StageStartup, PoolingStartup):
    def runner_class(self) -> Callable[..., ModelRunner]:
        return PoolingStageRunner
