"""What the families that mix recurrent layers with attention have in common."""

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.worker.layers import Attention, QKVParallelLinear, RowParallelLinear
from octavo.worker.layers.norm import NormLayer
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads, Shard
from octavo.worker.models.config import DecoderConfig
from octavo.worker.models.llama import QKV_NAMES, LlamaAttention

# The names that checkpoints used before `transformers` settled on its own.
_OLDER_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


class HybridConfig(DecoderConfig, kw_only=True):
    def check(self) -> None:
        super().check()
        self.check_layer_count("layer_types", self.layer_kinds)
        if "full_attention" not in self.layer_kinds[: self.num_hidden_layers]:
            raise StartupError("config.json: the model has no attention layer, and at least one is needed")

    def check_settings(self, settings: Settings) -> None:
        super().check_settings(settings)
        self.recurrent_heads(Shard(0, settings.tensor_parallel))

    def why_not_a_stage(self, layers: range) -> str | None:
        """States lie in the pages that attention layers bring."""
        return (
            None
            if "full_attention" in self.layer_kinds[layers.start : layers.stop]
            else "each stage needs an attention layer"
        )

    def listed_layers(self) -> list[str]:
        """Each layer's type, as config.json gives or implies it."""
        raise NotImplementedError

    def recurrent_heads(self, shard: Shard) -> Heads:
        """The recurrent layers' heads. Their key heads, or Mamba2's groups, take the place of KV heads."""
        raise NotImplementedError

    @property
    def layer_kinds(self) -> list[str]:
        return [_OLDER_LAYER_TYPES.get(name, name) for name in self.listed_layers()]

    def attends(self, layer: int) -> bool:
        return self.layer_kinds[layer] == "full_attention"


class AttentionBlock(LlamaAttention):
    """Llama's attention block around any `Attention`, in the module of `loader`."""

    def __init__(
        self,
        loader: Loader,
        size: int,
        heads: Heads,
        norm: NormLayer,
        attn: Attention,
        *,
        output_name: str = "o_proj",
        bias: bool = False,
    ) -> None:
        self.input_layernorm, self.attn = norm, attn
        self.qkv_proj = QKVParallelLinear(loader, QKV_NAMES, size, heads, bias=bias)
        self.o_proj = RowParallelLinear(loader, output_name, heads.size, size, heads.share, bias=bias)
