"""Phi-3, Phi-3.5 and Phi-4: fused layers, and often LongRoPE."""

from typing import Any

from octavo.worker.layers.handles import Linear
from octavo.worker.layers.rope import ROPE_TABLES, Rope, read_rope
from octavo.worker.loading.loader import Loader
from octavo.worker.models.branches import Branch
from octavo.worker.models.family import Size
from octavo.worker.models.layouts import AttentionLayers
from octavo.worker.models.llama import Mistral


class Phi3(Mistral, kw_only=True):
    num_key_value_heads: Size | None = None
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None

    def _read_rope(self, config: dict[str, Any]) -> Rope:
        config = dict(config)
        for name in ROPE_TABLES:
            if isinstance(table := config.get(name), dict):
                config[name] = table | {"original_max_position_embeddings": self.original_max_position_embeddings}
                if table.get("rope_type", table.get("type")) in ("su", "yarn"):  # this family's older names for it
                    config[name]["rope_type"] = "longrope"
        return read_rope(config, self.max_position_embeddings, {"partial_rotary_factor": 1.0})

    def _projections(self, layers: AttentionLayers) -> tuple[Linear, Linear]:
        return layers.fused("qkv_proj"), layers.out("o_proj")

    def _feed_forward(self, loader: Loader, name: str, layer: int) -> Branch:
        return self._mlp_layers(loader, name).fused(self._norms(loader, name, 1), "gate_up_proj", "down_proj")
