"""Linear layers, split across the tensor-parallel ranks as in Megatron-LM."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.worker.kernels.interface import Activation, LoraTargets, Norm
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.norm import NormLayer
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.matrices import Matrix, PrescaledMatrix
from octavo.worker.loader.sharding import Heads, scaled
from octavo.worker.loader.stored import LoraTarget, StoredLinear


class Linear(Layer):
    """A matrix that is already loaded. Its subclasses load one."""

    def __init__(self, matrix: Matrix, inputs: int, lora_targets: LoraTargets) -> None:
        self.matrix, self.inputs, self.lora_targets = matrix, inputs, lora_targets

    @property
    def outputs(self) -> int:
        """On this rank."""
        return self.lora_targets.bounds[-1]

    def forward(
        self,
        x: Tensor,
        batch: Batch,
        *,
        norm: NormLayer | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Tensor:
        """activation(norm(x) @ weight.T + bias). If `gated`, the first half is activated and multiplies the second."""
        self.check_width(x, self.inputs)
        if norm:
            norm.check_width(x, norm.size)
        # An adapter needs the normed inputs and the bare product, which a fused kernel never writes out.
        params = norm.params if norm else None
        if not batch.apply_lora and (y := self._fused(x, batch, params, activation, gated)) is not None:
            return y
        y = self._multiply(norm(x, batch) if norm else x, batch, None)
        return batch.kernels.activate(y, activation, gated) if activation else y

    def _fused(
        self,
        x: Tensor,
        batch: Batch,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        into: Tensor | None = None,
    ) -> Tensor | None:
        """The whole layer in one launch, if the back end has a kernel for these weights and this many tokens."""
        multiply, weights = batch.kernels.multiply_few, self.matrix.weights
        return multiply(x, weights, norm, activation, gated, into) if multiply and weights else None

    def _multiply(self, x: Tensor, batch: Batch, into: Tensor | None) -> Tensor:
        if into is not None and not batch.apply_lora:
            return self.matrix.accumulate(batch.kernels, x, into)
        if (y := self._fused(x, batch)) is None:
            y = self.matrix.multiply(batch.kernels, x)
        if batch.apply_lora:
            batch.apply_lora(x, y, self.lora_targets)
        return y if into is None else into.add_(y)


class ColumnParallelLinear(Linear):
    """Each rank computes its `share` of the outputs, or all of them if no share is given.

    Several `names` are merged into one matrix, with their outputs side by side. So are several shares of one layer.
    `transposed` is for weights that are stored as [inputs, outputs].
    """

    def __init__(
        self,
        loader: Loader,
        names: str | Sequence[str],
        inputs: int,
        outputs: int,
        *shares: range,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        names = [names] if isinstance(names, str) else names
        layers = [StoredLinear(loader.prefix + name, inputs, outputs, bias, transposed) for name in names]
        super().__init__(*merge(loader, [(stored, share) for stored in layers for share in shares or [range(outputs)]]))


class QKVParallelLinear(Linear):
    """This rank's queries, keys and values, side by side, as `Attention` takes them.

    `names` are those of three layers, or of one that holds all the queries, then all the keys, then all the values. If
    it is `interleaved`, that one holds each head's query, key and value together.
    """

    def __init__(
        self,
        loader: Loader,
        names: str | Sequence[str],
        inputs: int,
        heads: Heads,
        *,
        bias: bool = False,
        transposed: bool = False,
        interleaved: bool = False,
    ) -> None:
        def part(name: str, count: int, own: range) -> tuple[StoredLinear, range]:
            return StoredLinear(loader.prefix + name, inputs, count * heads.dim, bias, transposed), scaled(
                own, heads.dim
            )

        if not isinstance(names, str):
            parts = map(part, names, (heads.count, heads.kv_count, heads.kv_count), (heads.queries, heads.kv, heads.kv))
        else:
            if interleaved:
                spans = [range(3 * head + kind, 3 * head + kind + 1) for kind in range(3) for head in heads.queries]
            else:
                spans = [heads.queries, *(scaled(heads.kv, 1, heads.count + skip) for skip in (0, heads.kv_count))]
            parts = map(part, itertools.repeat(names), itertools.repeat(heads.count + 2 * heads.kv_count), spans)
        super().__init__(*merge(loader, list(parts)))


def merge(
    loader: Loader, parts: Sequence[tuple[StoredLinear, range]], float32: bool = False
) -> tuple[Matrix, int, LoraTargets]:
    """What makes a `Linear` that computes each of these ranges of a stored layer's outputs, side by side."""
    columns = range(parts[0][0].inputs)
    weights = [loader.read(stored, rows, columns) for stored, rows in parts]
    biases = [
        bias[rows.start : rows.stop] for stored, rows in parts if (bias := stored.bias(loader.source)) is not None
    ]
    by_layer = itertools.groupby(parts, key=lambda part: part[0])
    targets = {stored.name: LoraTarget(stored, [rows for _, rows in own], columns) for stored, own in by_layer}
    matrix = (loader.float32_matrix if float32 else loader.matrix)(weights, loader.place(biases) if biases else None)
    return matrix, len(columns), loader.add_lora_targets(targets)


class RowParallelLinear(Linear):
    """Each rank takes its `share` of the inputs, and the ranks' products are summed. Only the first adds the bias.

    `divisors` names a tensor to divide the inputs by, if the checkpoint has it.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        inputs: int,
        outputs: int,
        share: range,
        *,
        bias: bool = False,
        transposed: bool = False,
        divisors: str | None = None,
    ) -> None:
        stored, is_first = StoredLinear(loader.prefix + name, inputs, outputs, bias, transposed), loader.shard.rank == 0
        stored_bias = stored.bias(loader.source)
        own_bias = loader.place([stored_bias]) if stored_bias is not None and is_first else None
        matrix = loader.matrix([loader.read(stored, range(outputs), share)], own_bias)
        if divisors and loader.has(divisors):
            own = loader.view(divisors, inputs)[share.start : share.stop]
            matrix = PrescaledMatrix(matrix, loader.place([own], dtype=torch.float32).reciprocal_())
        target = LoraTarget(stored, [range(outputs)], share, adds_bias=is_first)
        super().__init__(matrix, len(share), loader.add_lora_targets({stored.name: target}))

    def forward(self, x: Tensor, batch: Batch, *, residual: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """residual + x @ weight.T + bias. It may overwrite `residual`."""
        if residual is not None:
            self.check_width(residual, self.outputs, "residual")
        return batch.all_reduce(self.partial(x, batch, residual if batch.ranks.is_first_rank else None))

    def partial(self, x: Tensor, batch: Batch, into: Tensor | None = None) -> Tensor:
        """This rank's part of the sum, plus `into`, which it may overwrite."""
        self.check_width(x, self.inputs)
        into = None if into is None else into.contiguous()
        if batch.apply_lora or (y := self._fused(x, batch, into=into)) is None:
            y = self._multiply(x, batch, into)
        return y
