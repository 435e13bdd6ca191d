"""A checkpoint's linear layers, whether they are stored as floats or quantised."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.loader.checkpoint import Checkpoint, RandomWeights
from octavo.worker.loader.gguf.checkpoint import GGUFCheckpoint
from octavo.worker.loader.gguf.tensors import unpacked
from octavo.worker.loader.quantized import QuantizedReader
from octavo.worker.quantization.codes import Codes
from octavo.worker.quantization.formats import QuantizationConfig


@dataclass(frozen=True)
class StoredLinear:
    """A linear layer as the checkpoint stores it, before any sharding or merging."""

    name: str
    inputs: int
    outputs: int
    has_bias: bool = False
    # Its floats are stored as [inputs, outputs], as GPT-2's layers and all embeddings are.
    transposed: bool = False
    # Its index in a tensor that holds every expert's layer, and the number of those. `name` is then that tensor's.
    stacked: tuple[int, int] | None = None
    # It is never quantised, as a router is not: neither by `--quantize` nor in random weights.
    sensitive: bool = False

    def read(
        self,
        source: Checkpoint,
        quant_config: QuantizationConfig | None,
        device: torch.device,
        rows: range,
        columns: range,
    ) -> Tensor | Codes:
        """Those outputs and inputs of its weights. Floats are a view of the checkpoint, and codes are on `device`."""
        if isinstance(source, GGUFCheckpoint):
            if self.transposed:  # only an adapter's checks read an embedding this way
                weight = source.linear(f"{self.name}.weight", (self.inputs, self.outputs), columns, rows, device)
                return unpacked(weight).T
            return source.linear(f"{self.name}.weight", (self.outputs, self.inputs), rows, columns, device)
        if quant_config and not (self.sensitive and isinstance(source, RandomWeights)):
            layer = (self.name, self.inputs, self.outputs, self.stacked, self.transposed)
            reader = QuantizedReader(source, quant_config, device, *layer)
            if codes := reader.read(rows, columns):
                return codes
        if self.stacked:
            index, count = self.stacked
            shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
            weight = source.view(self.name, (count, *shape))[index]
            weight = weight.T if self.transposed else weight
        elif self.transposed:
            weight = source.view(f"{self.name}.weight", (self.inputs, self.outputs)).T
        else:
            weight = source.view(f"{self.name}.weight", (self.outputs, self.inputs))
        return weight[rows.start : rows.stop : rows.step, columns.start : columns.stop]

    def bias(self, source: Checkpoint) -> Tensor | None:
        name = f"{self.name}.bias"
        if self.has_bias and self.stacked:
            return source.view(f"{self.name}_bias", (self.stacked[1], self.outputs))[self.stacked[0]]
        if self.has_bias:
            return source.view(name, (self.outputs,))
        # Old GPTQ tools gave every layer one, of zeros.
        if source.has(name) and source.has(f"{self.name}.qweight") and source.stored(name).any():
            raise StartupError(f"the tensor {name} is not zero, and config.json gives that layer no bias")
        return None


@dataclass(frozen=True)
class LoraTarget:
    """A layer that an adapter may change, and this rank's part of it."""

    stored: StoredLinear
    rows: list[range]
    columns: range
    # Only one rank adds the bias of a layer whose inputs are split.
    adds_bias: bool = True
    is_embedding: bool = False
    # Its index among all the targets, which the loader sets.
    number: int = 0
