"""Loads a multimodal checkpoint's vision tower, and says what it takes. Without one, the model still serves text."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.capacity import ImageCapacity
from octavo.worker.kernels import reference
from octavo.worker.kernels.kv_format import KVFormat
from octavo.worker.layers import Attention
from octavo.worker.loader.checkpoint import RandomWeights
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.models.base import Model
from octavo.worker.models.config import DecoderConfig
from octavo.worker.startup.model_config import ModelSource
from octavo.worker.vision import towers as towers
from octavo.worker.vision.encoder import ImageEncoder
from octavo.worker.vision.layers import PatchBatch
from octavo.worker.vision.tower import TOWERS, VisionTower

log = logging.getLogger(__name__)

# The largest image that Qwen's processor allows. Those of the other families are far smaller.
_CACHE_TOKENS = 16_384
# Where images would take more than this share of the spare memory, the limit is halved, as far as this many tokens.
_MEMORY_SHARE, _FEWEST_CACHE_TOKENS = 1 / 3, 1024
# A chunk has as many patches as this many steps have tokens.
_STEPS_PER_CHUNK = 2
# In units of the tower's width: what is kept of each patch from one step to the next, and what a chunk needs besides.
_KEPT_WIDTHS, _CHUNK_WIDTHS = 8, 16
# A block has about this many times its width squared in weights.
_BLOCK_WEIGHTS = 12


@dataclass
class Vision:
    tower: VisionTower
    text: DecoderConfig
    # The size of the cache of embeddings, and so of the largest image.
    cache_tokens: int = _CACHE_TOKENS
    # A pipeline's later stages change these, since they encode nothing.
    encoder_class: type[ImageEncoder] = ImageEncoder
    embedding_width: int | None = None

    def mark_bidirectional(self, model: Model) -> None:
        """Marks the decoder's layers in which an image attends both ways. A model without a tower has none."""
        for layer in model.find(Attention) if self.tower.whole_span_tokens else ():
            if layer.params.window or self.tower.bidirectional_layers == "all":
                layer.params = replace(layer.params, bidirectional_images=True)

    def step_tokens(self, usual: int, slots: int) -> int:
        """A span that cannot be cut must fit beside the decoding rows, even when short prompts take half a step."""
        if (needed := self.tower.whole_span_tokens and 2 * self.tower.whole_span_tokens + slots) > usual:
            log.info("a step has %d tokens and not %d, since it must hold a whole image", needed, usual)
        return max(usual, needed)

    def make_encoder(
        self, executor: ModelExecutor, kv_format: KVFormat, layout: Layout, step_tokens: int
    ) -> ImageEncoder:
        """On a GPU it runs on torch's kernels, which suit its large matmuls and need no compiling."""
        if kv_format.by_head:
            kernels, own = executor.kernels, torch.float32 if kv_format.dtype == torch.float32 else torch.int16
        else:
            kernels, own = reference.KERNELS, layout.dtype
        none, kv_format = torch.empty(0, device=layout.device), KVFormat(own, kv_format.by_head)
        shared = (kernels, executor.ranks, layout.dtype, none, none, none)
        batch = PatchBatch(*shared, kv_format=kv_format, chunk_patches=_STEPS_PER_CHUNK * step_tokens)
        mrope = executor.use_mrope(section, step_tokens) if (section := self.tower.mrope_section) else None
        width = self.tower.streams * self.text.hidden_size if self.embedding_width is None else self.embedding_width
        return self.encoder_class(self.tower, batch, width, mrope)

    def fit(self, spare_values: int, step_tokens: int, max_length: int) -> int:
        """Settles the limit on an image's size, so that a small device still has room for KV. Returns what it takes."""
        self.cache_tokens = wanted = min(self.cache_tokens, max_length)
        while self.cache_tokens >= 2 * _FEWEST_CACHE_TOKENS and self.values(step_tokens) > spare_values * _MEMORY_SHARE:
            self.cache_tokens //= 2
        if self.cache_tokens < wanted:
            log.warning("memory allows images of %d tokens, so that is the limit, not %d", self.cache_tokens, wanted)
        return self.values(step_tokens)

    def values(self, step_tokens: int) -> int:
        """A bound on the numbers in the cache of embeddings, in unfinished images, and in one step."""
        tower, tokens = self.tower, self.cache_tokens
        patches = tower.tile_patches or min(tokens, tower.most_tokens or tokens) * tower.patches_per_token
        widths = 2 * patches * _KEPT_WIDTHS + min(patches, _STEPS_PER_CHUNK * step_tokens) * _CHUNK_WIDTHS
        # Embeddings are put together from their parts, both at the end of an image and for a step.
        return widths * tower.transformer.size + 2 * (tokens + step_tokens) * tower.streams * self.text.hidden_size

    def capacity(self) -> ImageCapacity:
        tower, (depth, width) = self.tower, self.text.depth_and_width
        size, blocks = tower.transformer.size, len(tower.transformer.blocks)
        matmuls = tower.patches_per_token * blocks * size**2 / (depth * width**2)
        per_key = matmuls * 2 / (_BLOCK_WEIGHTS * size)
        return ImageCapacity(
            tower.token_id,
            self.cache_tokens,
            whole_spans=tower.whole_span_tokens > 0,
            token_cost=matmuls + per_key * tower.tile_patches,
            pair_cost=0 if tower.tile_patches else per_key * tower.patches_per_token,
        )


def load_vision(
    settings: Settings, source: ModelSource, open_loader: Callable[[], Loader]
) -> tuple[Vision | None, str]:
    """Returns the tower, or why the model takes no images. That is empty if it was never meant to."""
    stored, text = source.stored, source.config
    if not stored.get("vision_config"):
        return None, ""
    if settings.language_model_only:
        return None, "it was started with --language-model-only"
    try:
        if not (make := TOWERS.get(model_type := str(stored.get("model_type")))):
            raise StartupError(f"{model_type}'s vision tower is not supported. These are: {', '.join(sorted(TOWERS))}")
        if not (text.is_native and isinstance(text, DecoderConfig)):
            raise StartupError("its decoder runs on the `transformers` back end, which takes only text")
        # A loader of its own keeps the tower from `--quantize`, from the weight cache and from adapters.
        loader = open_loader()
        loader.quantize = None
        if isinstance(loader.source, RandomWeights):
            loader.quant_config = None
        tower = make(stored, text, loader)
        loader.source.finish_part()
    except StartupError as error:
        log.warning("the model serves text only: %s", error)
        return None, str(error)
    return Vision(tower, text), ""
