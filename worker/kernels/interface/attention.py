"""Ordinary, latent and sparse attention."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from octavo.worker.kernels.interface.pointwise import Norm
from octavo.worker.kernels.interface.sequences import PageTables, Rows
from octavo.worker.kernels.interface.tensors import Float32s
from octavo.worker.kernels.interface.weights import Panels

# The most keys that attention copies out of the pages at once. Start-up reserves memory for them.
MOST_GATHERED_KEYS = 1 << 17
# The most float32 scores, or partial sums, that a kernel of latent or sparse attention holds at once.
MOST_SCORES = 1 << 26
# The lengths to which cuDNN's rows are padded.
CUDNN_LENGTHS = range(1024, 8193, 512)


@dataclass(frozen=True)
class LatentShape:
    """In MLA a token keeps `rank` values, from which each head's key and value follow, and then a rotated key."""

    rank: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class AttentionParams:
    """What one layer's attention computes, for this rank's heads."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # When false, a query sees every key: an encoder, or cross-attention.
    causal: bool = True
    # A query sees itself and the `window - 1` keys before it, and as many after it unless causal. 0 is no window.
    window: int = 0
    softcap: float = 0.0
    # [heads, 2 * reach + 1] in float32, added by key position minus query position, clamped to the reach.
    bias: Float32s | None = None
    # [heads] in float32: the score of one more key, whose value is zero.
    sinks: Float32s | None = None
    # Which of a sequence's page tables it uses. There is one for each KV cache group.
    page_table: int = 0
    # Each head's values are RMS-normalised before they are stored, with the QK norms' eps and no gain.
    norms_values: bool = False
    # Set for MLA, whose cache is [tokens held, 1, 1, rank + rope_dim].
    latent: LatentShape | None = None
    # Chunked attention: the window does not slide, but starts anew at each multiple of its size.
    chunked: bool = False
    # Though it is causal, an image's tokens also see the rest of their image, as `Rows.lookaheads` says.
    bidirectional_images: bool = False

    @property
    def plain(self) -> bool:
        """Whether, apart from its window, this is the ordinary causal attention that every library supports."""
        return self.causal and not self.softcap and self.bias is None and self.sinks is None and not self.latent

    def lookaheads(self, rows: Rows) -> Tensor | None:
        """Those of the rows, if this layer heeds them."""
        return rows.lookaheads if self.bidirectional_images else None


@dataclass(frozen=True)
class HeadTransform:
    """What is done to each head of a query or key: a norm of its first values, and then RoPE from `rope_start` on."""

    dim: int
    norm: Norm | None = None
    # Negative for no RoPE.
    rope_start: int = -1
    # RoPE mixes neighbours, and not each value of the first half with one of the second.
    interleaved: bool = False


@dataclass(frozen=True)
class KeyBudget:
    """Sparse attention sees `tokens` keys, chosen in groups of neighbours, and also the group that is unfinished."""

    tokens: int
    group: int = 1

    @property
    def width(self) -> int:
        return self.tokens + self.group - 1


@dataclass(frozen=True)
class UpProjection:
    """MLA's `kv_b_proj`, as a matrix for each head. On a CPU each is in panels."""

    keys: Tensor | list[Panels]  # [heads, rank, head_dim - rope_dim]
    values: Tensor | list[Panels]  # [heads, value_dim, rank]


# (queries [tokens, heads, dim], one layer's cache [tokens held, 2, kv_heads, dim], params) -> [tokens, heads, dim]
Attend = Callable[[Tensor, Tensor, AttentionParams], Tensor]
PlanAttention = Callable[[Rows, PageTables], Attend]
