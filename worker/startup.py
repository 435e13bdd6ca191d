"""From settings to a warm runner, phase by phase."""

import contextlib
import logging
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from octavo.protocol.errors import StartupError
from octavo.protocol.model_files import ModelFiles
from octavo.protocol.sequences import Capacity
from octavo.protocol.settings import Settings
from octavo.worker import host, sizing, warmup
from octavo.worker.configuration import read_configuration
from octavo.worker.device import choose_device, choose_dtype
from octavo.worker.graphs import cuda_capture
from octavo.worker.kernels import twins
from octavo.worker.kernels.choice import choose_kernels
from octavo.worker.kernels.interface import MOST_GATHERED_KEYS, Kernels
from octavo.worker.layers.ranks import Ranks, connect_ranks
from octavo.worker.loading.checkpoint import Checkpoint, RandomWeights, Source
from octavo.worker.loading.loader import Loader
from octavo.worker.memory import Memory
from octavo.worker.models.family import Family
from octavo.worker.models.stacks import Model
from octavo.worker.network import Network
from octavo.worker.runner import Runner
from octavo.worker.slots import Slots

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _phase(name: str) -> Iterator[None]:
    began_s = time.monotonic()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(f"{name} ran out of memory: {error}") from None
    log.info("%s took %.2f s", name, time.monotonic() - began_s)


def start_runner(settings: Settings, rank: int, store_file: Path) -> tuple[Runner, Capacity]:
    with _phase("reading the configuration"):
        files = ModelFiles(settings.model, settings.revision)
        config, family = read_configuration(files.read_json("config.json"), settings.hf_overrides)
        family.check_ranks(settings.tensor_parallel)
        limit = sizing.length_limit(settings, family)
        device = choose_device(settings, rank)
        dtype = choose_dtype(settings, config, device, family.overflows_float16)
        ranks = connect_ranks(settings, rank, device, store_file)
        memory = Memory(settings, device, ranks)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    log.info("%s in %s on %s", config["model_type"], str(dtype).removeprefix("torch."), where)

    with _phase("loading weights"):
        if not ranks.leads:
            ranks.meet(device)  # the first rank downloads, and shows the progress
        source: Source = RandomWeights(device, dtype) if settings.random_weights else Checkpoint(files)
        if ranks.leads:
            ranks.meet(device)
        model = family.load(Loader(source, ranks.shard, device, dtype))
        source.finish()
        host.return_freed_memory()

    with _phase("sizing the cache"):
        kernels = choose_kernels(device, dtype, model.attentions[0].rule)
        runner, capacity = _size(settings, family, _Loaded(model, kernels, ranks, memory, device, dtype), *limit)
    fused = kernels is not twins.KERNELS
    if fused and family.capturable:
        with _phase("capturing CUDA graphs"):
            runner.capture(cuda_capture())
    with _phase("warming up"):
        warmup.run_each_path(runner, capacity.step_tokens, capacity.max_length, fused)
    return runner, capacity


class _Loaded(NamedTuple):
    model: Model
    kernels: Kernels
    ranks: Ranks
    memory: Memory
    device: torch.device
    dtype: torch.dtype


def _size(settings: Settings, family: Family, loaded: _Loaded, max_length: int, advice: str) -> tuple[Runner, Capacity]:
    """Settles the limits, which all ranks must agree on, and allocates the tables and the cache."""
    model, kernels, ranks, memory, device, dtype = loaded
    fused, has_encoder, page_tokens = kernels is not twins.KERNELS, family.encoder_values > 0, sizing.PAGE_TOKENS
    defaults = sizing.FUSED_DEFAULTS if fused else sizing.PLAIN_DEFAULTS
    slot_count, step_tokens = sizing.batch_limits(settings, defaults)
    layer_bytes = [2 * one.rule.kv_heads * one.rule.head_dim * dtype.itemsize for one in model.attentions]
    token_bytes, encoder_bytes = sum(layer_bytes), family.encoder_values * dtype.itemsize
    if has_encoder:
        spare_bytes, input_bytes = memory.spare_bytes(), token_bytes + encoder_bytes
        max_length, advice = sizing.fit_encoder(settings, max_length, advice, spare_bytes, input_bytes)
        max_length = ranks.least(max_length, device)

    slots = Slots(slot_count, max_length, page_tokens, device)
    runner = Runner(network := Network(model, kernels, ranks, slots.tables, dtype, family.vocab_size), slots)
    network.allocate_cache(0)
    room_bytes = memory.room_bytes(
        partial(warmup.run_largest_step, runner, step_tokens, max_length, long_context=not fused),
        gathered_bytes=min(MOST_GATHERED_KEYS, slot_count * max_length) * max(layer_bytes),
        encoder_bytes=max(max_length, step_tokens) * encoder_bytes,
    )
    sides = 1 + has_encoder  # an input and its output may each have the full length
    needed_tokens = sides * max(max_length, page_tokens, slot_count * min(max_length, defaults.typical_length))
    pages = ranks.least(sizing.cache_pages(settings, needed_tokens, room_bytes, token_bytes, sides), device)
    # The longest input must leave a page for its decoder.
    max_length, advice = sizing.fit_length(settings, max_length, advice, (pages - has_encoder) * page_tokens)
    network.allocate_cache(pages)
    log.info(
        "KV cache: %d tokens, %.2f GiB of the %.2f GiB allowed; up to %d sequences of %d tokens, %d tokens a step",
        *(pages * page_tokens, pages * page_tokens * token_bytes / sizing.GIB, room_bytes / sizing.GIB),
        *(slot_count, max_length, step_tokens),
    )
    sizes = (pages, page_tokens, slot_count, step_tokens, defaults.steps_in_flight)
    return runner, Capacity(
        family.vocab_size, max_length, advice, *sizes, has_encoder=has_encoder, rescale_past=network.turns.rescale_past
    )
