"""From settings to a warm runner, phase by phase."""

import contextlib
import logging
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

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
from octavo.worker.kernels.interface import MOST_GATHERED_KEYS
from octavo.worker.layers.ranks import connect_ranks
from octavo.worker.layers.sharding import Shard
from octavo.worker.loading.checkpoint import Checkpoint, RandomWeights, Source
from octavo.worker.loading.loader import Loader
from octavo.worker.memory import Memory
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
        Shard(rank, settings.tensor_parallel).heads(*family.heads)  # refuses too many ranks before anything is fetched
        max_length, advice = sizing.length_limit(settings, family)
        device = choose_device(settings, rank)
        dtype = choose_dtype(settings, config, device)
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
        rule = model.blocks[0].attention.rule
        kernels = choose_kernels(device, dtype, rule)
        fused = kernels is not twins.KERNELS
        defaults = sizing.FUSED_DEFAULTS if fused else sizing.PLAIN_DEFAULTS
        slot_count, step_tokens = sizing.batch_limits(settings, defaults)
        slots = Slots(slot_count, max_length, sizing.PAGE_TOKENS, device)
        rope_table = family.rope.table(rule.head_dim, max_length, device) if family.rope else None
        network = Network(model, kernels, ranks, slots.tables, rope_table, dtype, family.vocab_size)
        runner = Runner(network, slots)
        network.allocate_cache(0)
        room_bytes = memory.room_bytes(
            partial(warmup.run_largest_step, runner, step_tokens, max_length, long_context=not fused),
            gathered_bytes=min(MOST_GATHERED_KEYS, slot_count * max_length) * network.layer_token_bytes,
        )
        needed_tokens = max(max_length, slot_count * min(max_length, defaults.typical_length))
        pages = ranks.least(sizing.cache_pages(settings, needed_tokens, room_bytes, network.token_bytes), device)
        cache_tokens = pages * sizing.PAGE_TOKENS
        max_length, advice = sizing.fit_length(settings, max_length, advice, cache_tokens)
        network.allocate_cache(pages)
    log.info(
        "KV cache: %d tokens, %.2f GiB of the %.2f GiB allowed; up to %d sequences of %d tokens, %d tokens a step",
        *(cache_tokens, cache_tokens * network.token_bytes / sizing.GIB, room_bytes / sizing.GIB),
        *(slot_count, max_length, step_tokens),
    )

    if fused:
        with _phase("capturing CUDA graphs"):
            runner.capture(cuda_capture())
    with _phase("warming up"):
        warmup.run_each_path(runner, step_tokens, max_length, fused)
    return runner, Capacity(
        family.vocab_size,
        max_length,
        advice,
        pages,
        sizing.PAGE_TOKENS,
        slot_count,
        step_tokens,
        defaults.steps_in_flight,
    )
