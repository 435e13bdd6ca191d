"""The model config of every decoder that has no file of its own."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.worker.layers.rope import ROPE_KEYS
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads, Shard
from octavo.worker.models.config import ModelConfig
from octavo.worker.transformers_backend.checkpoint import ConvertedCheckpoint
from octavo.worker.transformers_backend.experts import describe_experts
from octavo.worker.transformers_backend.fusion import Fuser
from octavo.worker.transformers_backend.graph import (
    AttentionOp,
    ExpertsOp,
    LinearOp,
    Node,
    UnsupportedModelError,
    leaves,
    walk,
)
from octavo.worker.transformers_backend.model import TransformersModel
from octavo.worker.transformers_backend.sharding import follow_plan, split_fused_blocks
from octavo.worker.transformers_backend.tracing.cached import check_cached_keys
from octavo.worker.transformers_backend.tracing.classes import build_without_weights, parse_config
from octavo.worker.transformers_backend.tracing.inspection import TRACED_TOKENS, longest_alike, trace_any_batch

log = logging.getLogger(__name__)

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# A class that states no context is checked up to this length, and served within it.
_ASSUMED_CONTEXT = 1 << 14


class TransformersConfig(ModelConfig, kw_only=True):
    is_native: ClassVar[bool] = False
    is_batch_invariant: ClassVar[bool] = False

    # An instance of the class, without weights.
    model: Any
    all_heads: list[Heads]
    # The longest sequence for which the class computes what was traced, and why a longer one differs, if one does.
    longest: int
    past_longest: str | None
    # Why some experts run through their own `forward`, if any do.
    eager_experts: str | None

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        model = build_without_weights(parse_config(stored), torch.float32)
        text = model.config.get_text_config(decoder=True)
        try:
            nodes = walk(trace_any_batch(model))
            check_cached_keys(model)
            longest, past_longest = longest_alike(model, _possible_contexts(text))
        except UnsupportedModelError as error:
            if odd := sorted(set(getattr(text, "layer_types", None) or ()) - _PLAIN_LAYERS):
                raise UnsupportedModelError(f"it has layers of type {odd[0]!r}, and {error}") from None
            raise
        eager = _why_experts_are_eager(nodes)
        if eager and stored.get("quantization_config"):
            raise UnsupportedModelError(f"it is quantised, and {eager}")
        return cls(
            model=model,
            vocab_size=nodes[-1].shape[1],
            all_heads=[node.op.heads for node in nodes if isinstance(node.op, AttentionOp)],
            longest=longest,
            past_longest=past_longest,
            eager_experts=eager,
        )

    def check_settings(self, settings: Settings) -> None:
        for heads in self.all_heads:
            Shard(0, settings.tensor_parallel).heads(heads.count, heads.kv_count)
        if settings.quantize and self.eager_experts:
            raise StartupError(f"--quantize cannot be applied: {self.eager_experts}")

    @property
    def keys_read(self) -> set[str]:
        known = set(type(self.model.config.get_text_config(decoder=True))().to_dict())
        return known | ROPE_KEYS if "rope_parameters" in known else known

    @property
    def context(self) -> int:
        return self.longest

    @property
    def context_limit_reason(self) -> str:
        if self.past_longest:
            return f"past that, {self.past_longest}"
        return f"{self._class_name} is served only within it"

    @property
    def depth_and_width(self) -> tuple[int, int]:
        return len(self.all_heads), self.model.get_input_embeddings().weight.shape[1]

    @property
    def why_no_cuda_graphs(self) -> str | None:
        return self.eager_experts

    def open_checkpoint(self, name: str, paths: Iterable[Path]) -> Checkpoint:
        return ConvertedCheckpoint(name, paths, self.model)

    @torch.inference_mode()
    def load(self, loader: Loader) -> TransformersModel:
        """Traces the class again, since the graph depends on the type and on the rank's shares."""
        model = self.model
        try:
            if loader.dtype != torch.float32:
                model = build_without_weights(model.config, loader.dtype)
            logits = trace_any_batch(model, follow_plan(model, loader.shard))
        except UnsupportedModelError as error:
            raise StartupError(f"{self._class_name} cannot run in {loader.dtype}: {error}") from None
        fuser = Fuser(logits, loader.dtype, self.longest)
        fuser.fuse_blocks()
        split_fused_blocks(logits, loader.shard)
        fuser.fuse_neighbours(loader.shard.ranks)
        self._report(walk(logits), loader.shard.ranks)
        loaded = TransformersModel(logits, model.state_dict(keep_vars=True), loader, self.stage_width)
        if isinstance(loader.source, ConvertedCheckpoint):
            loader.source.skip_all_but(loaded.weight_names)
        return loaded

    def _report(self, nodes: list[Node], ranks: int) -> None:
        """Says what is slower than in a native family."""
        log.info("%s of `transformers` runs on Octavo's layers", self._class_name)
        computed = (node for node in nodes if node.is_torch and node.module and not getattr(node.op, "is_view", True))
        if in_torch := Counter(re.sub(r"\.\d+\b", ".*", node.module) for node in computed):
            modules = ", ".join(name for name, _ in in_torch.most_common())
            log.info("%d of its operators have no kernel here, and run in torch: in %s", in_torch.total(), modules)
        if self.eager_experts:
            log.warning("%s. That is slower, and they stay whole on every rank", self.eager_experts)
        if self.past_longest:
            log.warning("the context is cut to %d tokens: past that, %s", self.longest, self.past_longest)
        linears = [node.op for node in nodes if isinstance(node.op, LinearOp)]
        whole = {one.name for op in linears for one, rows in op.parts if (len(rows), op.columns) == (one.outputs, None)}
        # The head is split later, as it loads.
        if ranks > 1 and (kinds := sorted({name.rpartition(".")[2] for name in whole if re.search(r"\.\d+\.", name)})):
            log.info("these layers are whole on every rank: %s", ", ".join(kinds))

    @property
    def _class_name(self) -> str:
        return type(self.model).__name__


def _why_experts_are_eager(nodes: list[Node]) -> str | None:
    for node in nodes:
        if isinstance(node.op, ExpertsOp) and isinstance(why := describe_experts(node.op), str):
            return f"the experts of {node.op.name} run their own code, since {why}"
    return None


def _possible_contexts(text: Any) -> list[int]:
    """The config's context, and then its smaller numbers, at one of which a class may start to compute otherwise."""
    stated = getattr(text, "max_position_embeddings", None)
    stated = stated if isinstance(stated, int) and stated > TRACED_TOKENS else _ASSUMED_CONTEXT
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":  # it is usually switched on by a factor alone
        stated = max(stated, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    numbers = {one for one in leaves(text.to_dict()) if type(one) is int and TRACED_TOKENS < one < stated}
    return [stated, *sorted(numbers, reverse=True)]
