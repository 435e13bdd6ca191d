"""Norms and activations."""

from dataclasses import dataclass
from typing import Literal

from octavo.worker.kernels.interface.tensors import Float32s

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
GateActivation = Activation | Literal["sigmoid", "identity"]


@dataclass(frozen=True)
class Norm:
    """RMSNorm without a bias, LayerNorm with one. An RMSNorm's weight may be float32 whatever the model's type."""

    weight: Float32s
    bias: Float32s | None
    eps: float


@dataclass(frozen=True)
class GatedNorm:
    """An RMSNorm of each `group` of neighbouring channels, which comes before a gate or else after it."""

    weight: Float32s  # [channels]
    group: int
    eps: float
    before_gate: bool
