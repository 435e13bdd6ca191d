"""RMSNorm and LayerNorm. Give one to a linear layer as its `norm`, and the two may run as one kernel."""

import torch
from torch import Tensor

from octavo.worker.kernels import reference
from octavo.worker.kernels.interface import Norm
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.loader.loader import Loader


class NormLayer(Layer):
    def __init__(self, params: Norm) -> None:
        self.params, self.size = params, len(params.weight)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """It normalises the last dimension. The fast kernels take only [tokens, width]."""
        if x.dim() != 2:
            return reference.KERNELS.normalize(x, self.params)
        self.check_width(x, self.size)
        return batch.kernels.normalize(x, self.params)

    def add_to(self, residual: Tensor, x: Tensor, batch: Batch, scale: Tensor | None = None) -> Tensor:
        """(residual + norm(x)) * scale, which may overwrite `residual`. A wider `x` is normed in runs of this size."""
        self.check_width(x, max(x.shape[1] // self.size, 1) * self.size)
        self.check_width(residual, x.shape[1], "residual")
        return batch.kernels.add_normalized(residual, x, self.params, scale)


class RMSNorm(NormLayer):
    """Its gain is (weight + offset) * scale. With either of those it is kept in float32, which loses none of it."""

    def __init__(
        self, loader: Loader, name: str, size: int, eps: float, *, offset: float = 0.0, scale: float = 1.0
    ) -> None:
        gain = loader.tensor(f"{name}.weight", size, dtype=torch.float32 if offset or scale != 1 else None)
        super().__init__(Norm(gain.add_(offset).mul_(scale), None, eps))


class LayerNorm(NormLayer):
    """`parts` names its weight and its bias. Without a bias, it still subtracts the mean."""

    def __init__(
        self, loader: Loader, name: str, size: int, eps: float, parts: tuple[str, str | None] = ("weight", "bias")
    ) -> None:
        weight = loader.tensor(f"{name}.{parts[0]}", size)
        bias = loader.tensor(f"{name}.{parts[1]}", size) if parts[1] else torch.zeros_like(weight)
        super().__init__(Norm(weight, bias, eps))
