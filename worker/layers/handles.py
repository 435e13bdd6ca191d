"""What a model holds. The loader makes these, and only `Ops` opens them."""

from dataclasses import dataclass

from torch import Tensor

from octavo.worker.kernels.interface import AttentionRule, Experts, Norm, Sites
from octavo.worker.layers.matrices import Matrix
from octavo.worker.layers.rope import Rope


@dataclass(frozen=True)
class Embedding:
    table: Tensor
    # The id of the table's first row on this rank.
    first_id: int
    sites: Sites
    # Learned position embeddings, whole on every rank.
    positions: Tensor | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    sites: Sites
    # Its inputs are split across ranks, so each rank's product is one term of a sum.
    partial: bool = False


@dataclass(frozen=True)
class Attention:
    # Which of the caches it uses.
    layer: int
    rule: AttentionRule
    qk_norms: tuple[Norm, Norm] | None = None
    rope: Rope | None = None


@dataclass(frozen=True)
class Mixture:
    # Whole on every rank.
    router: Linear
    experts: Experts
