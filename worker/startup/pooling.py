"""Starts a pooling model. These phases take the place of the ones in `startup.py` that assume generation."""

from collections.abc import Callable
from pathlib import Path

import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.pooling.config import PoolingConfig
from octavo.protocol.pooling.reader import POOLING_KEYS
from octavo.protocol.storage.model_files import ModelFiles
from octavo.worker.distributed import Rendezvous, TensorParallel
from octavo.worker.input_batch import InputBatch
from octavo.worker.kernels.interface import PAGE_TOKENS
from octavo.worker.kv_cache import KVCache
from octavo.worker.layers import VocabParallelEmbedding
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.model_runner import ModelRunner
from octavo.worker.models.base import CausalLM
from octavo.worker.models.config import FAMILIES
from octavo.worker.models.encoder import ENCODERS, Encoder, EncoderConfig
from octavo.worker.pooling.head import load_head
from octavo.worker.pooling.pooler import Pooler
from octavo.worker.pooling.runner import EncoderRunner, PoolingRunner
from octavo.worker.quantization.formats import read_quantization_config
from octavo.worker.startup import sizing, warmup
from octavo.worker.startup.gpu.paths import GpuPaths
from octavo.worker.startup.model_config import READ_FOR_EVERY_FAMILY, ModelSource
from octavo.worker.startup.startup import Startup
from octavo.worker.startup.wrappers import WRAPPERS

# An encoder's slot holds no KV, and a step of short inputs needs many.
_ENCODER_SLOTS_PER_STEP_TOKEN = 1 / 8


class _HeadlessSource(ModelSource):
    """It loads the model up to its last hidden states. Whatever follows them is loaded apart, in float32."""

    def loader(self, settings: Settings, shard: Shard, layout: Layout, dtype: torch.dtype) -> Loader:
        loader = super().loader(settings, shard, layout, dtype)
        loader.loads_head = False
        loader.source.skip("score")
        return loader


class PoolingStartup(Startup):
    def __init__(
        self,
        pooling: PoolingConfig,
        settings: Settings,
        device: torch.device,
        paths: GpuPaths,
        rank: int,
        rendezvous: Path | Rendezvous | TensorParallel,
    ) -> None:
        self.pooling, paths.graphs = pooling, False
        super().__init__(settings, device, paths, rank, rendezvous)
        self.why_no_graphs = "a pooling model captures no graphs"
        if isinstance(self.config, EncoderConfig) and settings.kv_cache_tokens:
            raise StartupError("--kv-cache-tokens would have no effect, since an encoder keeps no KV")
        limit = self.limit
        if not settings.max_length and (own := pooling.max_length) and own < limit.tokens:
            limit = sizing.LengthLimit(own, f"which the model's files set; --max-length can raise it to {limit.tokens}")
        # To the scheduler, an input's result is a token that it generates.
        self.limit = limit._replace(tokens=limit.tokens + 1)

    def read_source(self) -> ModelSource:
        settings, files = self.settings, ModelFiles(self.settings.model, self.settings.revision)
        overrides = {key: value for key, value in settings.hf_overrides.items() if key not in POOLING_KEYS}
        stored = files.read_json("config.json") | overrides
        if settings.model_impl != "auto":
            raise StartupError("--model-impl transformers serves only models that generate")
        if family := ENCODERS.get(model_type := str(stored.get("model_type"))):
            config = family.read(stored)
            if unread := sorted(
                overrides.keys() - config.keys_read - family.other_names.keys() - READ_FOR_EVERY_FAMILY
            ):
                raise StartupError(f"--hf-overrides: {unread[0]!r} would have no effect on a {model_type} model")
            return _HeadlessSource(files, stored, config, read_quantization_config(stored))
        if model_type in FAMILIES or model_type in WRAPPERS:
            source = _HeadlessSource.read(settings.model, settings.revision, overrides | {"architectures": []})
            # Granite folds that factor into its last norm, which would scale the hidden states.
            if self.pooling.head != "tokens" and getattr(source.config, "logits_scaling", 1) != 1:
                raise StartupError("config.json: a model with logits_scaling cannot embed or classify")
            if source.config.is_native and not source.config.encoder_activations:
                return source
        raise StartupError(
            f"this {model_type!r} model cannot embed, classify or score. These encoders can: "
            f"{', '.join(sorted(ENCODERS))}; and so can the decoders that have a native family"
        )

    def batch_limits(self) -> tuple[int, int]:
        slots, step_tokens = super().batch_limits()
        if isinstance(self.model, Encoder) and not self.settings.max_sequences:
            slots = max(slots, int(step_tokens * _ENCODER_SLOTS_PER_STEP_TOKEN))
        return slots, step_tokens

    def make_runner(self, executor: ModelExecutor, input_batch: InputBatch, kv_cache: KVCache) -> ModelRunner:
        model = self.model
        tokens = model.embed_tokens if isinstance(model, CausalLM) else model.find(VocabParallelEmbedding)[0]
        self._hidden_size = size = tokens.stored.outputs
        loader = self.source.loader(self.settings, Shard(), Layout(self.device, torch.float32), torch.float32)
        head = load_head(self.pooling, self.config, model, size, loader, self.source.files)
        pooler = Pooler(self.pooling.modes, self.slots, size, self.device)
        return self.runner_class()(executor, input_batch, kv_cache, self.graphs, pooler, head)

    def runner_class(self) -> Callable[..., ModelRunner]:
        return EncoderRunner if isinstance(self.model, Encoder) else PoolingRunner

    def allocate_cache(self) -> None:
        if not isinstance(self.model, Encoder):
            super().allocate_cache()
            return
        # A step's last input may pass its budget, and each input begins a page.
        most_tokens = self.step_tokens + self.limit.tokens
        self.capacity = self._describe(most_tokens // PAGE_TOKENS + self.slots)
        self.runner.kv_cache.allocate(self.capacity.pages, self.device)
        if self.device.type != "cpu":  # a card that is too small fails now, and not on a request
            warmup.run_largest_step(self.runner, most_tokens, self.limit.tokens, long_context=False)

    def warm_up(self) -> None:
        super().warm_up()
        capacity = self.capacity
        capacity.pooled_width = self.pooling.width(self._hidden_size)
        if isinstance(self.model, Encoder):  # its pages are the runner's own
            capacity.pages, capacity.kv_cache_groups = 0, ()
