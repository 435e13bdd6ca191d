"""What a layer reads its weights through. Casting, quantising and the layout in memory all happen here."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import LoraTargets, Panels, Stacked
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.matrices import ConcatenatedMatrix, Matrix
from octavo.worker.loader.sharding import Shard, Stage
from octavo.worker.loader.stored import LoraTarget, StoredLinear
from octavo.worker.quantization.codes import Codes, pack
from octavo.worker.quantization.formats import QuantizationConfig
from octavo.worker.quantization.rounding import choose_rounding, is_skipped_by_fp8

_QUANTISED_ALIGNMENT = 128


class Loader:
    """Reads one rank's share of a checkpoint. Names are relative to its `prefix`.

    With `quantize`, it rounds every layer of a checkpoint of floats, except routers. FP8 also leaves the head, and the
    layers that `is_skipped_by_fp8` names in a decoder of that `depth_and_width`.
    """

    def __init__(
        self,
        source: Checkpoint,
        shard: Shard,
        layout: Layout,
        quant_config: QuantizationConfig | None,
        quantize: str | None = None,
        depth_and_width: tuple[int, int] | None = None,
    ) -> None:
        self.source, self.layout, self.quant_config, self.prefix = source, layout, quant_config, ""
        self.device, self.dtype = layout.device, layout.dtype
        self.quantize = None if quant_config else quantize
        self._fp8_shape = depth_and_width if self.quantize == "fp8" else None
        self.shard = replace(shard, alignment=_QUANTISED_ALIGNMENT) if quant_config else shard
        # False for a pooling model, which computes no logits.
        self.loads_head = True
        # Start-up sets it in a pipeline. `divided` names the lists of layers of which only its own were loaded.
        self.stage, self.divided = Stage(), set[str]()
        # The layers that an adapter may change, by the name of their module, and the names of other stages' ones.
        self.lora_targets: dict[str, LoraTarget] = {}
        self.other_lora_targets: set[str] = set()

    def scope(self, name: str) -> Self:
        """A loader for the module of that name."""
        inner = copy.copy(self)
        inner.prefix = f"{self.prefix}{name}."
        return inner

    def layers(self, name: str, count: int) -> list[tuple[int, Self]]:
        """The index and the loader of each layer in the decoder's list of that name that this stage holds."""
        own = self.stage.layers(count)
        self.divided.add(name)
        self.source.skip(*(f"{self.prefix}{name}.{index}" for index in range(count) if index not in own))
        return [(index, self.scope(f"{name}.{index}")) for index in own]

    def owns_first(self, *names: str) -> bool:
        """Whether to load these modules, which belong to a pipeline's first stage. A later one skips them."""
        if not self.stage.is_first:
            self.source.skip(*(self.prefix + name for name in names))
        return self.stage.is_first

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def are_equal(self, *names: str) -> bool:
        """Whether the checkpoint has both tensors, with the same floats. Some store a tied tensor twice."""
        if not all(map(self.has, names)):
            return False
        first, second = (self.source.stored(self.prefix + name) for name in names)
        return first.dtype == second.dtype and first.itemsize > 1 and torch.equal(first, second)

    def view(self, name: str, *shape: int) -> Tensor:
        """A tensor as it is stored in the checkpoint. To keep any part of it, give that part to `place`."""
        return self.source.view(self.prefix + name, shape)

    def place(self, parts: list[Tensor], padded_rows: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """Concatenates the parts on the device, and pads them with rows of zeros to `padded_rows`."""
        return self.layout.place(parts, padded_rows, dtype)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A whole tensor, on the device, in the type of the activations unless `dtype` says otherwise."""
        return self.place([self.view(name, *shape)], dtype=dtype)

    def read(self, stored: StoredLinear, rows: range, columns: range, is_head: bool = False) -> Tensor | Codes:
        """Those outputs and inputs of a linear layer, quantised if the checkpoint or the settings say so."""
        weight = stored.read(self.source, self.quant_config, self.device, rows, columns)
        if not self.quantize or not isinstance(weight, Tensor):
            return weight
        if not is_head and (stored.sensitive or (self._fp8_shape and is_skipped_by_fp8(stored.name, *self._fp8_shape))):
            return weight
        rounding = choose_rounding(self.quantize, stored.name, is_head)
        return rounding(weight, self.device) if rounding else weight

    def matrix(
        self, weights: Sequence[Tensor | Codes], bias: Tensor | None, padded_rows: int = 0, is_table: bool = False
    ) -> Matrix:
        """One matrix that computes the outputs of all these weights, side by side. A table's rows are looked up too."""
        if floats := _all_floats(weights):
            return self.layout.floats(floats, padded_rows, bias)
        if codes := _all_alike(weights):
            lay_out = self.layout.table if is_table else self.layout.rounded if self.quantize else self.layout.codes
            return lay_out(*pack(codes, padded_rows), bias)
        runs = _alike_runs(weights)
        sizes = [sum(len(one if isinstance(one, Tensor) else one.values) for one in run) for run in runs]
        biases = [None] * len(sizes) if bias is None else [part.clone() for part in bias.split(sizes)]
        return ConcatenatedMatrix([self.matrix(run, own) for run, own in zip(runs, biases, strict=True)])

    def float32_matrix(self, weights: Sequence[Tensor | Codes], bias: Tensor | None) -> Matrix:
        return self.layout.float32([one if isinstance(one, Tensor) else one.weights() for one in weights], bias)

    def stack_experts(self, weights: Sequence[Tensor | Codes], count: int) -> Stacked:
        if floats := _all_floats(weights):
            return self.layout.experts(floats, count)
        packed, order = pack(codes) if (codes := _all_alike(weights)) else (None, None)
        if packed is None or order is not None:
            raise StartupError(
                f"{self.prefix}experts must be quantised alike, without act-order, in groups of 16 or more"
            )
        return self.layout.experts(packed, count)

    def by_head(self, weight: Tensor | Codes, width: int, first: int) -> list[Tensor | list[Panels]]:
        """Two matrices for each head of `width` rows: its `first` rows transposed, and the others."""
        heads = (weight if isinstance(weight, Tensor) else weight.weights()).unflatten(0, (-1, width))
        return [self.layout.by_head(heads[:, :first].mT), self.layout.by_head(heads[:, first:])]

    def add_lora_targets(self, targets: dict[str, LoraTarget]) -> LoraTargets:
        """Registers and numbers the checkpoint's layers that one matrix merges, as LoRA targets."""
        first = len(self.lora_targets)
        for number, (name, target) in enumerate(targets.items(), first):
            self.lora_targets[name] = replace(target, number=number)
        widths = (sum(map(len, target.rows)) for target in targets.values())
        return LoraTargets(first, (0, *itertools.accumulate(widths)))


def _alike_runs(weights: Sequence[Tensor | Codes]) -> list[list[Tensor | Codes]]:
    """Groups the neighbours that can be rows of one matrix. A layer that is read head by head has hundreds."""
    runs = [[weights[0]]]
    for pair in itertools.pairwise(weights):
        if not (_all_floats(pair) or _all_alike(pair)):
            runs.append([])
        runs[-1].append(pair[1])
    return runs


def _all_floats(weights: Sequence[Tensor | Codes]) -> list[Tensor] | None:
    floats = [one for one in weights if isinstance(one, Tensor)]
    return floats if len(floats) == len(weights) else None


def _all_alike(weights: Sequence[Tensor | Codes]) -> list[Codes] | None:
    codes = [one for one in weights if isinstance(one, Codes)]
    return codes if len(codes) == len(weights) and all(codes[0].is_compatible(one) for one in codes) else None
