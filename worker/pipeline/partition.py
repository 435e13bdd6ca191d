"""Divides a model's layers among the stages."""

import functools
import itertools
import math

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.worker.loader.sharding import Stage
from octavo.worker.models.config import ModelConfig

# A layer has about this many times its width squared in weights that a token uses.
_LAYER_WEIGHTS = 12
# Stages should be alike in memory, in the time to decode and in the time to prefill. A layer counts towards all three,
# the head and an encoder towards two, and the embedding towards one.
_EMBEDDING_SHARE, _ENCODER_SHARE, _HEAD_SHARE = 1 / 3, 2 / 3, 2 / 3


def choose_stage(settings: Settings, config: ModelConfig, rank: int) -> Stage:
    """This rank's stage. It refuses a model or a partition that cannot run."""
    if (stages := settings.pipeline_parallel) == 1:
        return Stage()
    if not config.pipeline_shape:
        raise StartupError("--pipeline-parallel divides a decoder's layers, and this model has none. Use --replicas")
    encoder_depth, depth, width = config.pipeline_shape
    vocabulary = config.vocab_size / (_LAYER_WEIGHTS * width)
    ends = (_EMBEDDING_SHARE * vocabulary + _ENCODER_SHARE * encoder_depth, _HEAD_SHARE * vocabulary)
    if stages > depth:
        raise StartupError(f"--pipeline-parallel is {stages}, and the decoder has only {depth} layers")
    if settings.pipeline_partition:
        partition = tuple(map(int, settings.pipeline_partition.split(",")))
        _check(partition, depth, config)
    elif not (partition := _balance(stages, depth, ends, config)):
        faults = (config.why_not_a_stage(range(layer, layer + 1)) for layer in range(depth))
        raise StartupError(f"--pipeline-parallel {stages} is too many for this model: {next(filter(None, faults))}")
    return Stage(rank // settings.tensor_parallel, partition)


def _check(partition: tuple[int, ...], depth: int, config: ModelConfig) -> None:
    if sum(partition) != depth:
        raise StartupError(f"--pipeline-partition adds up to {sum(partition)} layers, and the decoder has {depth}")
    for start, stop in itertools.pairwise([0, *itertools.accumulate(partition)]):
        if fault := config.why_not_a_stage(range(start, stop)):
            raise StartupError(f"--pipeline-partition: layers {start} to {stop - 1} cannot be a stage, since {fault}")


def _balance(stages: int, depth: int, ends: tuple[float, float], config: ModelConfig) -> tuple[int, ...]:
    """The allowed partition whose loads have the least sum of squares, or none.

    `ends` are the loads, in layers, that the first stage and the last have besides their layers.
    """

    @functools.cache
    def cost(start: int, stop: int) -> float:
        load = stop - start + ends[0] * (start == 0) + ends[1] * (stop == depth)
        return math.inf if config.why_not_a_stage(range(start, stop)) else load**2

    @functools.cache
    def best(start: int, left: int) -> tuple[float, tuple[int, ...]]:
        if left == 1:
            return cost(start, depth), (depth - start,)
        rests = ((stop, *best(stop, left - 1)) for stop in range(start + 1, depth - left + 2))
        return min((cost(start, stop) + total, (stop - start, *rest)) for stop, total, rest in rests)

    total, partition = best(0, stages)
    return partition if total < math.inf else ()
