"""GPT-2, and GPTBigCode (StarCoder), which is GPT-2 with one KV head."""

from typing import ClassVar

from torch import Tensor

from octavo.worker.layers import (
    MLP,
    Attention,
    Batch,
    Layer,
    LayerNorm,
    PositionEmbedding,
    QKVParallelLinear,
    RowParallelLinear,
    load_vocabulary,
)
from octavo.worker.loader.loader import Loader
from octavo.worker.models.base import CausalLM
from octavo.worker.models.config import ModelConfig, Size, activation_named, register


class GPT2Config(ModelConfig, kw_only=True):
    # GPT-2 stores each linear layer as [inputs, outputs].
    transposed: ClassVar[bool] = True

    n_embd: Size
    n_layer: Size
    n_head: Size
    n_inner: Size | None = None
    n_positions: Size = 1024
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def check(self) -> None:
        activation_named(self.activation_function)

    @property
    def context(self) -> int:
        return self.n_positions

    @property
    def heads(self) -> tuple[int, int]:
        return self.n_head, self.n_head

    @property
    def depth_and_width(self) -> tuple[int, int]:
        return self.n_layer, self.n_embd


class GPTBigCodeConfig(GPT2Config, kw_only=True):
    transposed: ClassVar[bool] = False

    activation_function: str = "gelu_pytorch_tanh"
    multi_query: bool = True

    @property
    def heads(self) -> tuple[int, int]:
        return self.n_head, 1 if self.multi_query else self.n_head


class GPT2Attention(Layer):
    def __init__(self, config: GPT2Config, loader: Loader, index: int) -> None:
        size, options = config.n_embd, {"bias": True, "transposed": config.transposed}
        heads = loader.shard.heads(*config.heads, size // config.n_head)
        interleaved = isinstance(config, GPTBigCodeConfig) and not config.multi_query
        scale = heads.dim**-0.5 if config.scale_attn_weights else 1.0
        self.ln_1 = LayerNorm(loader, "ln_1", size, config.layer_norm_epsilon)
        self.c_attn = QKVParallelLinear(loader, "attn.c_attn", size, heads, interleaved=interleaved, **options)
        self.attn = Attention(heads, scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1))
        self.c_proj = RowParallelLinear(loader, "attn.c_proj", heads.size, size, heads.share, divisors=None, **options)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.c_attn(x, batch, norm=self.ln_1)
        return self.c_proj(self.attn(qkv, batch), batch, residual=x)


@register("gpt2", GPT2Config)
@register("gpt_bigcode", GPTBigCodeConfig)
class GPT2LMHeadModel(CausalLM):
    def __init__(self, config: GPT2Config, loader: Loader) -> None:
        size, eps, tied = config.n_embd, config.layer_norm_epsilon, config.tie_word_embeddings
        wte, lm_head = load_vocabulary(loader, ["transformer.wte"], "lm_head", config.vocab_size, size, tied=tied)
        self.wpe = PositionEmbedding(loader, "transformer.wpe", config.n_positions, size)
        shape = (size, config.n_inner or 4 * size, activation_named(config.activation_function))
        layers: list[Layer] = []
        for index, own in loader.layers("transformer.h", config.n_layer):
            attention, norm = GPT2Attention(config, own, index), LayerNorm(own, "ln_2", size, eps)
            mlp = MLP(own.scope("mlp"), *shape, norm, names=("c_fc", "c_proj"), bias=True, transposed=config.transposed)
            layers += [attention, mlp]
        super().__init__(wte, layers, LayerNorm(loader, "transformer.ln_f", size, eps), lm_head)

    def embed(self, batch: Batch) -> Tensor:
        return self.embed_tokens(batch).add_(self.wpe(batch))
