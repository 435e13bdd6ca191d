"""Layers with random weights and a given shape, called as a model calls them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.config.tuning import Shape
from octavo.worker.distributed import TensorParallel
from octavo.worker.kernels.columns import NO_VECTORS
from octavo.worker.kernels.interface import (
    FP8,
    Experts,
    Kernels,
    LoraMapping,
    LoraTables,
    LoraTargets,
    Norm,
    Packed,
    PackedFormat,
    Routing,
    Weights,
)
from octavo.worker.kernels.reference import nibbles
from octavo.worker.kernels.reference.experts import route
from octavo.worker.layers import Batch, Linear
from octavo.worker.layers.norm import NormLayer
from octavo.worker.loader.matrices import DenseMatrix, Fp8Matrix, Int4Matrix, Matrix
from octavo.worker.loader.sharding import Shard
from octavo.worker.lora.slots import tile_tokens
from octavo.worker.quantization.random_codes import random_packed
from octavo.worker.tuning.candidates import WEIGHT_BYTES

# A model's weights come from memory at each step, so a chain of layers must hold more than any card's L2 cache.
CHAIN_BYTES, MOST_LAYERS = 160 << 20, 24
_ADAPTERS = 4

# Takes a number of tokens, and returns a function that runs the layer on that many with the given kernels.
Layer = Callable[[int], Callable[[Kernels], object]]


class RandomLayers:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._random = torch.Generator(device).manual_seed(0)
        self._chains: dict[Shape, list[Layer]] = {}

    def chain(self, shape: Shape) -> list[Layer]:
        """Layers of that shape, each with weights of its own."""
        if shape not in self._chains:
            makers = {"matmuls": self._linear, "packed": self._quantised, "experts": self._experts}
            matrices = shape.details[0] if shape.kernel == "experts" else 1
            size_bytes = matrices * shape.rows * shape.inputs * WEIGHT_BYTES[shape.weights]
            count = MOST_LAYERS if shape.kernel == "adapters" else math.ceil(CHAIN_BYTES / size_bytes)
            make = makers.get(shape.kernel, self._adapted)
            self._chains[shape] = [make(shape) for _ in range(min(count, MOST_LAYERS))]
        return self._chains[shape]

    def _floats(self, *size: int, spread: float = 1.0) -> Tensor:
        return torch.empty(size, dtype=self._dtype, device=self._device).normal_(0, spread, generator=self._random)

    def _bytes(self, *size: int) -> Tensor:
        return torch.randint(256, size, dtype=torch.uint8, device=self._device, generator=self._random)

    def _packed(self, weights: str, rows: int, inputs: int, group: int) -> Packed:
        return random_packed(cast(PackedFormat, weights), rows, inputs, group, self._bytes)

    def _linear(self, shape: Shape) -> Layer:
        (parts, is_normed, group), rows, inputs = shape.details, shape.rows, shape.inputs
        matrix: Matrix
        if shape.weights == "nibbles":
            matrix = Int4Matrix(nibbles.repack(self._packed("int4", rows, inputs, group), None, self._dtype))
        elif shape.weights == "fp8":
            values, scales = self._floats(rows, inputs).to(FP8), self._floats(rows, spread=0.02).float()
            matrix = Fp8Matrix(Weights(values, scales, None))
        else:
            matrix = DenseMatrix(self._floats(rows, inputs, spread=0.02), None)
        linear = Linear(matrix, inputs, LoraTargets(0, (0, rows)))
        stages: dict[str, Any] = {"norm": NormLayer(Norm(self._floats(inputs), None, 1e-5))} if is_normed else {}
        stages |= {"activation": "silu", "gated": True} if parts == 2 else {}

        def run(x: Tensor, kernels: Kernels) -> Tensor:
            unused = cast(Any, None)  # a linear layer reads nothing else of its step
            return linear(x, Batch(kernels, TensorParallel(Shard()), self._dtype, unused, unused, unused), **stages)

        return lambda tokens: partial(run, self._floats(tokens, inputs))

    def _quantised(self, shape: Shape) -> Layer:
        packed = self._packed(shape.weights, shape.rows, shape.inputs, *shape.details)

        def run(x: Tensor, kernels: Kernels) -> Tensor:
            return kernels.multiply_packed(x, packed, None)

        return lambda tokens: partial(run, self._floats(tokens, shape.inputs))

    def _experts(self, shape: Shape) -> Layer:
        count, top_k, group = shape.details
        up, down = (
            self._packed(shape.weights, *size, math.gcd(group, size[1])) if group else self._floats(*size, spread=0.02)
            for size in ((count * shape.rows, shape.inputs), (count * shape.inputs, shape.rows // 2))
        )

        def on(tokens: int) -> Callable[[Kernels], object]:
            x, routes = self._floats(tokens, shape.inputs), route(self._floats(tokens, count), Routing(top_k))
            return lambda kernels: kernels.mix_experts(x, routes, Experts(count, up, down, "silu"), None, None, None)

        return on

    def _adapted(self, shape: Shape) -> Layer:
        most_rank, *bounds = shape.details
        rank = min(most_rank, 16)
        places = torch.tensor([rank, 0, 0, NO_VECTORS], dtype=torch.int32).repeat(_ADAPTERS, len(bounds) - 1, 1)
        weights = self._floats(_ADAPTERS, 16 * max(shape.rows, shape.inputs), spread=0.05)
        tables = LoraTables(weights, places.to(self._device), most_rank)

        def on(tokens: int) -> Callable[[Kernels], object]:
            slots = np.arange(tokens, dtype=np.int32) % _ADAPTERS
            mapping = LoraMapping(slots, *(torch.from_numpy(part).to(self._device) for part in tile_tokens(slots)))
            x, y = self._floats(tokens, shape.inputs), self._floats(tokens, shape.rows, spread=0.01)
            return lambda kernels: kernels.plan_adapters(tables, mapping)(x, y, LoraTargets(0, tuple(bounds)))

        return on
