"""Starts a model runner, phase by phase."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from octavo.protocol import host
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.worker.device import choose_device, choose_dtype
from octavo.worker.distributed import Rendezvous, TensorParallel, connect_ranks
from octavo.worker.graphs import cuda
from octavo.worker.graphs.base import Graphs
from octavo.worker.graphs.cpu import CpuGraphs
from octavo.worker.input_batch import InputBatch
from octavo.worker.kernels import cards, choice, reference
from octavo.worker.kernels.choice import choose_library
from octavo.worker.kernels.cpu.kernels import cpu_kernels
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.interface import FP8, MOST_GATHERED_KEYS, PAGE_TOKENS
from octavo.worker.kernels.trials import choose_trials, find_obstacles
from octavo.worker.kv_cache import KVCache, LayerCounts
from octavo.worker.layers.attention import Attention, CachingLayer
from octavo.worker.layers.recurrent import RecurrentLayer
from octavo.worker.loader.cache.keys import scalars
from octavo.worker.loader.cache.loader import load_cached
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard, Stage
from octavo.worker.lora.cache import HostLoraCache
from octavo.worker.lora.slots import LoraSlots, make_tables
from octavo.worker.lora.updates import LoraConverter
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.model_runner import ModelRunner
from octavo.worker.models.base import Model
from octavo.worker.quantization.formats import wants_int8_dots
from octavo.worker.startup import sizing, warmup
from octavo.worker.startup.gpu import checks
from octavo.worker.startup.gpu.paths import GpuOptions, GpuPaths
from octavo.worker.startup.layout import choose_layout
from octavo.worker.startup.model_config import ModelSource, read_draft_model
from octavo.worker.startup.offload import Offloading
from octavo.worker.startup.share import DeviceShare
from octavo.worker.startup.sizing import MemoryProfiler
from octavo.worker.startup.speculation import DraftLimits, choose_draft_limits, make_proposer
from octavo.worker.startup.vision import Vision, load_vision

log = logging.getLogger(__name__)


class Started(NamedTuple):
    runner: ModelRunner
    capacity: Capacity
    weight_bytes: int
    paths: GpuPaths


def start_runner(
    settings: Settings,
    rank: int,
    run_folder: Path,
    rendezvous: Path | Rendezvous | TensorParallel | None = None,
    options: GpuOptions | None = None,
    phases: Callable[..., "Startup"] | None = None,
    share: DeviceShare | None = None,
) -> Started:
    """Loads a model and readies it to serve. `rendezvous` is where this rank finds the others.

    `phases` makes the `Startup` of a model that does not generate.
    """
    with _phase("opening the device"):
        device = choose_device(settings, rank)
        paths = GpuPaths(settings, device, options or GpuOptions())
        report_compilations = paths.preflight()
    with _phase("reading the configuration"):
        startup = (phases or Startup)(settings, device, paths, rank, rendezvous or run_folder / "ranks")
        startup.share = share
    with _phase("loading weights"):
        startup.load_weights()
    with _phase("sizing the cache"), paths.trying("triton"):
        startup.choose_kernels()
        startup.build_runner(run_folder)
        startup.allocate_cache()
    if share:
        share.measure(device, 0, startup.memory.mapped_bytes)  # for a model that has no KV cache to size
        share.note_threads(device, startup.library)
    startup.warm_up()
    startup.open_page_store()
    host.return_freed_memory()
    report_compilations()
    paths.report()
    return Started(startup.runner, startup.capacity, startup.layout.placed_bytes, paths)


@contextlib.contextmanager
def _phase(name: str) -> Iterator[None]:
    began_s = time.monotonic()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(f"{name} ran out of memory: {error}") from None
    log.info("%s took %.2f s", name, time.monotonic() - began_s)


class Startup:
    """The phases of start-up, as methods in order. Each leaves what it made for those that follow."""

    share: DeviceShare | None = None
    vision: Vision | None = None
    why_no_images = ""
    executor_class = ModelExecutor

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        paths: GpuPaths,
        rank: int,
        rendezvous: Path | Rendezvous | TensorParallel,
    ) -> None:
        """Refuses whatever cannot run, before any weights are downloaded."""
        self.settings, self.device, self.paths = settings, device, paths
        self.source = source = self.read_source()
        self.config = config = source.config
        if (quantised := source.quant_config) and settings.quantize not in (None, quantised.method):
            raise StartupError(
                f"--quantize {settings.quantize} needs floats, and this checkpoint is in {quantised.method}"
            )
        config.check_settings(settings)
        self.offloading = Offloading(settings, device, rank)
        self.stage = self.choose_stage(rank)
        self.limit = sizing.length_limit(settings, config)
        self.dtype = choose_dtype(settings, source.stored, device, config.overflows_float16)
        self.draft_source = draft = read_draft_model(settings, config, self.limit.tokens, self.dtype)
        self.draft_limits: DraftLimits | None = None
        self.ranks = connect_ranks(settings, rank, device, rendezvous)
        self.memory = MemoryProfiler(settings, device, self.ranks)
        self.library = choose_library(device, settings.cpu_kernels, wants_int8_dots(settings, quantised))
        self.kv_format = choice.choose_kv_format(settings, self.library, self.dtype, quantised is not None)
        self.why_no_graphs = config.why_no_cuda_graphs or (draft.config.why_no_cuda_graphs if draft else None)
        if paths.graphs and self.why_no_graphs:
            log.warning("no CUDA graphs are captured: %s", self.why_no_graphs)
            paths.graphs = False
        paths.load_tuning(source.stored, self.dtype, self.ranks)
        where = cards.name(device) if paths.path else f"{torch.get_num_threads()} CPU threads"
        where += f", with {self.library.name} kernels" if self.library else ""
        log.info("%s in %s on %s", source.stored["model_type"], str(self.dtype).removeprefix("torch."), where)

    def read_source(self) -> ModelSource:
        settings = self.settings
        return ModelSource.read(settings.model, settings.revision, settings.hf_overrides, settings.model_impl)

    def choose_stage(self, rank: int) -> Stage:
        assert self.settings.pipeline_parallel == 1, "a stage has phases of its own"
        return Stage()

    def load_weights(self) -> None:
        settings, device, ranks = self.settings, self.device, self.ranks
        if not ranks.is_first_rank:
            ranks.barrier(device)  # the first rank downloads, and shows the progress
        self.layout = choose_layout(settings, self.source, device, self.dtype, self.library, self.paths)
        self.loader = self.source.loader(settings, ranks.shard, self.layout, self.dtype)
        self.loader.stage = self.stage
        if ranks.is_first_rank:
            ranks.barrier(device)
        self.model, self.draft_model = self._load(self.source, self.loader), None
        if (draft := self.draft_source) and ranks.is_first_rank and self.stage.is_first:
            self.draft_model = self._load(draft, draft.loader(settings, Shard(), self.layout, self.dtype))
        if self.loader.loads_head:
            self.vision, self.why_no_images = self.load_vision()
        if self.vision:
            self.vision.mark_bidirectional(self.model)
        self.memory.mapped_bytes = self.layout.mapped_bytes
        host.return_freed_memory()
        ranks.barrier(device)  # the phases that follow have time limits, which must not count another rank's loading
        if method := self.source.quant_config.method if self.source.quant_config else settings.quantize:
            log.info("the %s weights stay packed, and take %.2f GB a rank", method, self.layout.placed_bytes / 1e9)

    def load_vision(self) -> tuple[Vision | None, str]:
        open_loader = partial(self.source.loader, self.settings, self.ranks.shard, self.layout, self.dtype)
        return load_vision(self.settings, self.source, open_loader)

    def _load(self, source: ModelSource, loader: Loader) -> Model:
        self.offloading.note_weights(source, loader)
        if self.library:
            return load_cached(source.load, loader, source.stored, self.library, self.settings)
        return source.load(loader)

    def choose_kernels(self) -> None:
        settings, device, dtype, paths = self.settings, self.device, self.dtype, self.paths
        layers = [layer.params for layer in self.model.find(Attention)]
        longest_prompt = 0 if self.config.encoder_activations else self.limit.tokens
        paths.obstacles = find_obstacles(settings, device, dtype, layers[0], self.why_no_graphs, longest_prompt)
        if any(model and model.find(RecurrentLayer) for model in (self.model, self.draft_model)):
            paths.obstacles["step-graphs"] = "it does not take recurrent layers"
        if settings.pipeline_parallel > 1:
            paths.obstacles["step-graphs"] = "it does not take a pipeline's stages"
        self.trials = choose_trials(settings, paths.obstacles, paths.tuned_trials)
        self.kernels, self.graphs = reference.KERNELS, cuda.CudaGraphs() if paths.graphs else Graphs()
        if paths.triton:
            self.kernels = choice.checked_triton_kernels(
                device, dtype, layers, self.trials, self.kv_format.dtype, paths.tiles
            )
        elif self.library:
            launcher = Launcher(self.library)
            self.kernels, self.graphs = cpu_kernels(launcher), CpuGraphs(launcher, replays_decode=self.ranks.is_single)

    def build_runner(self, run_folder: Path) -> None:
        """Makes all but the KV cache's memory, which takes whatever is left."""
        settings, device, config, dtype = self.settings, self.device, self.config, self.layout.dtype
        self.defaults = sizing.TRITON_DEFAULTS if self.paths.triton else sizing.TORCH_AND_CPU_DEFAULTS
        self.slots, self.step_tokens = self.batch_limits()
        if self.vision:
            self.step_tokens = self.vision.step_tokens(self.step_tokens, self.slots)
        layers = [model.find(CachingLayer) if model else [] for model in (self.model, self.draft_model)]
        sizes = (self.kv_format, self.limit.tokens, self.step_tokens)
        least_of_ranks = partial(self.ranks.all_reduce_min, device=device)
        kv_cache = KVCache(
            layers[0], layers[1], self.draft_source is not None, *sizes, least_of_ranks, self.count_layers
        )
        recurrent = [one for model in (self.model, self.draft_model) if model for one in model.find(RecurrentLayer)]
        self.state_pages = -self.ranks.all_reduce_min(-kv_cache.place_states(recurrent), device)
        lora_tables = make_tables(settings, self.loader.lora_targets.values(), device, dtype, self.memory.spare_bytes())
        if config.encoder_activations and not config.audio_positions:
            token_bytes = kv_cache.page_bytes // PAGE_TOKENS + config.encoder_activations * dtype.itemsize
            limit = sizing.fit_encoder(settings, self.limit, self.memory.spare_bytes(), token_bytes)
            self.limit = limit._replace(tokens=self.ranks.all_reduce_min(limit.tokens, device))

        input_batch = InputBatch(
            self.slots,
            self.limit.tokens,
            PAGE_TOKENS,
            device,
            kv_cache.packing[: kv_cache.page_tables],
            self.state_pages,
        )
        tables = input_batch.tables
        open_base = partial(self.source.open_weights, settings, torch.device("cpu"), self.dtype)
        targets, elsewhere = self.loader.lora_targets, self.loader.other_lora_targets
        converter = LoraConverter(targets, settings.max_lora_rank, open_base, self.source.quant_config, elsewhere)
        lora_cache = HostLoraCache(AdapterStore(run_folder), converter, self.loader)
        shared = (dtype, config.vocab_size, self.graphs)
        adapters = LoraSlots(lora_tables, lora_cache, self.kernels, tables)
        executor = self.executor_class(self.model, self.kernels, self.ranks, input_batch, adapters, *shared)
        if self.vision:
            executor.images = self.vision.make_encoder(executor, self.kv_format, self.layout, self.step_tokens)
        self.runner = self.make_runner(executor, input_batch, kv_cache)

    def count_layers(self, own: LayerCounts) -> LayerCounts:
        return own

    def runner_class(self) -> Callable[..., ModelRunner]:
        return ModelRunner

    def batch_limits(self) -> tuple[int, int]:
        return sizing.batch_limits(self.settings, self.defaults)

    def make_runner(self, executor: ModelExecutor, input_batch: InputBatch, kv_cache: KVCache) -> ModelRunner:
        runner = self.runner_class()(executor, input_batch, kv_cache, self.graphs)
        on_cpu_kernels, usual_tokens = self.library is not None, self.defaults.draft_step_tokens
        self.draft_limits = choose_draft_limits(self.settings, self.source, self.model, on_cpu_kernels, usual_tokens)
        if limits := self.draft_limits:
            proposes = self.ranks.is_first_rank and self.stage.is_first
            runner.speculate(make_proposer(self.settings, runner, limits, self.draft_model) if proposes else None)
            if executor.recurrent:
                executor.recurrent.allow_drafts(limits.draft_step_tokens, self.layout.dtype)
        return runner

    def allocate_cache(self) -> None:
        """Sizes and allocates the KV cache, and settles the limits that all ranks must share."""
        settings, device, kv_cache = self.settings, self.device, self.runner.kv_cache
        offload_bytes = self.offloading.reserve(kv_cache, self.state_pages, self.step_tokens)
        room_bytes, groups = self._room_bytes() - offload_bytes, len(kv_cache.groups)
        # A token, here and in `--kv-cache-tokens`, has KV in every self-attention layer.
        token_bytes = kv_cache.page_bytes * kv_cache.page_tables // PAGE_TOKENS
        kv_kinds = 1 + groups - kv_cache.page_tables  # self-attention, and cross-attention if there is any
        needed_tokens = sizing.default_cache_tokens(device.type == "cuda", self.slots, self.limit.tokens, kv_kinds)
        state_tokens = -(-self.state_pages // kv_cache.page_tables) * PAGE_TOKENS
        window_pages = -(-self.config.audio_positions // PAGE_TOKENS)
        fixed_tokens = sizing.STATES_PER_SLOT * state_tokens + window_pages * PAGE_TOKENS
        needed_tokens += self.slots * fixed_tokens

        def tokens_for(length: int) -> int:
            return kv_kinds * (length + PAGE_TOKENS) + fixed_tokens

        if share := self.share:
            share.measure(device, self.memory.working_bytes(room_bytes), self.memory.mapped_bytes + offload_bytes)
            needed_tokens = share.limit_cache(needed_tokens, token_bytes, tokens_for, self.limit.tokens)
        own_pages = sizing.cache_pages(settings, needed_tokens, room_bytes, token_bytes, kv_kinds)
        pages = self.ranks.all_reduce_min(own_pages, device)
        self.capacity = capacity = self._describe(pages * kv_cache.page_tables)
        # An encoder's longest input must leave a page for its decoder.
        longest = (pages - 1) * PAGE_TOKENS if capacity.has_encoder else capacity.longest(1, 1)
        if window_pages:
            longest = sizing.room_beside_audio(settings, capacity)
        if state_tokens:
            sizing.check_state_room(settings, longest, state_tokens, capacity.cache_tokens)
        capacity.max_length, capacity.max_length_advice = sizing.fit_length(settings, self.limit, longest)
        kv_cache.allocate(capacity.pages, device)
        log.info("KV is kept as %s", kv_cache.describe_dtypes())
        if share:
            share.note_cache(capacity.pages * kv_cache.page_bytes, tokens_for(capacity.max_length) * token_bytes)
        log.info(
            "KV cache: %d tokens, %.2f GiB of the %.2f GiB allowed; up to %d sequences of %d tokens, %d tokens a step",
            *(capacity.cache_tokens, capacity.pages * kv_cache.page_bytes / host.GIB, room_bytes / host.GIB),
            *(self.slots, capacity.max_length, self.step_tokens),
        )

    def _room_bytes(self) -> int:
        """What is left for the KV cache, once the largest step has had what it needs."""
        runner, max_length, item_bytes = self.runner, self.limit.tokens, self.layout.dtype.itemsize
        encoder_bytes = self.config.encoder_activations * item_bytes
        gathered_values = min(MOST_GATHERED_KEYS, self.slots * max_length) * runner.kv_cache.widest_layer_values
        sizes = (self.step_tokens, self.slots, max_length, self.layout.dtype)
        layers = [layer for model in (self.model, self.draft_model) if model for layer in model.find(CachingLayer)]
        # Layers of one class never run at once, but an indexer's selection is held while attention runs.
        workspace_bytes = sum(
            max(layer.workspace_bytes(*sizes) for layer in layers if type(layer) is kind)
            for kind in set(map(type, layers))
        )
        if self.vision:
            spare_values = self.ranks.all_reduce_min(self.memory.spare_bytes() // item_bytes, self.device)
            workspace_bytes += self.vision.fit(spare_values, self.step_tokens, max_length) * item_bytes
        runner.kv_cache.allocate(0, self.device)
        room_bytes = self.memory.room_bytes(
            partial(warmup.run_largest_step, runner, self.step_tokens, max_length, long_context=not self.paths.triton),
            gathered_bytes=gathered_values * item_bytes * (2 if self.kv_format.dtype == FP8 else 1),
            estimated_bytes=self.step_tokens * encoder_bytes + runner.executor.adapters.tables.weights.nbytes,
        )
        # Chunked inputs have under 2 * max_length tokens, and each keeps at most a quarter of its activations.
        longest = self.config.audio_positions or max_length
        return room_bytes - workspace_bytes - (longest * encoder_bytes // 2 if longest > self.step_tokens else 0)

    def _describe(self, pages: int) -> Capacity:
        settings, runner, on_cpu = self.settings, self.runner, self.device.type == "cpu"
        capacity = Capacity(
            vocab_size=self.config.vocab_size,
            max_length=self.limit.tokens,
            max_length_advice=self.limit.advice,
            pages=pages,
            page_tokens=PAGE_TOKENS,
            slots=self.slots,
            step_tokens=self.step_tokens,
            steps_in_flight=self.defaults.steps_in_flight,
            kv_cache_groups=runner.kv_cache.groups,
            state_pages=self.state_pages,
            audio_positions=self.config.audio_positions,
            rescale_past=runner.executor.rescale_past,
            device_type=self.device.type,
            dtype=str(self.layout.dtype).removeprefix("torch.") if settings.dtype == "auto" else settings.dtype,
            spares_memory=on_cpu and not settings.kv_cache_tokens,
            images=self.vision.capacity() if self.vision else None,
            why_no_images=self.why_no_images,
        )
        if limits := self.draft_limits:
            capacity.decode_tokens, capacity.draft_step_tokens = limits.decode_tokens, limits.draft_step_tokens
            capacity.sets_draft_length = limits.balance_tokens is not None
        if count := runner.executor.adapters.count:
            capacity.adapter_slots, capacity.adapter_cache_bytes = count, int(settings.lora_cache_gb * 1e9)
            capacity.layer_shapes = {
                name: (target.stored.inputs, target.stored.outputs)
                for name, target in self.loader.lora_targets.items()
                if not (target.is_embedding or target.stored.sensitive)
            }
        return capacity

    def open_page_store(self) -> None:
        paths, runner = self.paths, self.runner
        kernels = scalars(self.library) if self.library else paths.describe_rounding(self.trials)
        runner.page_store = self.offloading.open(runner.kv_cache, self.capacity, self.ranks, kernels)

    def warm_up(self) -> None:
        """Warms up, then captures graphs. Kernels are checked first, so that a failure is blamed on the right part."""
        runner, capacity, paths, graphs = self.runner, self.capacity, self.paths, self.graphs
        if self.library:  # torch's thread pool would compete with the library's
            self.library.use_threads(torch.get_num_threads())
            torch.set_num_threads(1)
        with _phase("warming up"), paths.trying("triton"):
            warmup.run_each_path(runner, capacity.step_tokens, capacity.max_length, paths.triton)
            if paths.triton:
                checks.check_kernels(runner, capacity)
        if isinstance(graphs, cuda.CudaGraphs):
            with _phase("capturing CUDA graphs"), paths.trying("graphs"), torch.inference_mode():
                capture = checks.CheckableCapture(cuda.cuda_capture())
                graphs.capture_decode(capture, self.slots, runner.prepare_capture())
                if "step-graphs" in self.trials:
                    graphs.steps.start(capture, capacity.step_tokens)
                    warmup.run_short_prompts(runner, capacity.step_tokens, capacity.max_length)
                checks.check_graphs(runner, capacity, capture, graphs.steps.sizes)
