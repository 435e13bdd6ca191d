"""A GGUF model's tensors, under the names and in the order of the checkpoint that it was converted from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from octavo.protocol.config.settings import ModelImpl
from octavo.protocol.errors import StartupError
from octavo.protocol.storage.gguf.config import FLOAT_TYPES, Config, model_config
from octavo.protocol.storage.gguf.header import TensorInfo
from octavo.protocol.storage.gguf.model import GGUFModel
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.gguf.conversion import MERGED, Tensors, restore
from octavo.worker.loader.gguf.names import original_name, split_layer
from octavo.worker.loader.gguf.tensors import GGUFTensor
from octavo.worker.quantization.codes import Codes
from octavo.worker.quantization.ggml import BLOCK_TYPES

_TYPES = (*FLOAT_TYPES, *BLOCK_TYPES)
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def check_tensors(model: GGUFModel, config: Config, impl: ModelImpl) -> None:
    """Refuses what cannot be loaded, from the headers alone."""
    if impl == "transformers":
        raise StartupError("--model-impl transformers cannot read GGUF files")
    for layer, name, info in _needed(model, config):
        full_name = name if layer is None else f"blk.{layer}.{name}"
        gates = model.tensors.get(full_name.replace("ffn_up_exps.weight", "ffn_gate_exps.weight"), info)
        kind, is_packed, is_stacked = info.type_name, info.type_name in BLOCK_TYPES, "_exps." in name
        if kind not in _TYPES:
            fault = f"is in {kind}, which is not supported. These are: {', '.join(_TYPES)}"
        elif not (original_name(config, layer, name) or name.rpartition(".")[0] in MERGED):
            fault = f"has no place in a {model.architecture} model"
        elif is_stacked and info.shape[0] != config.get("num_experts"):
            fault = "does not fit its expert_count"
        elif is_packed and len(info.shape) != 2 + is_stacked:
            fault = "is quantised, and only matrices may be"
        elif gates.type_name != kind and (is_packed or gates.type_name in BLOCK_TYPES):
            fault = f"is in {kind} and its gates are in {gates.type_name}, but experts need one type for both"
        else:
            continue
        raise StartupError(f"the tensor {full_name:.100} of {info.file} {fault}")


def _needed(model: GGUFModel, config: Config) -> Iterator[tuple[int | None, str, TensorInfo]]:
    """Each tensor's layer, and its name in that. The layers of a draft head, which follow the last, never run."""
    first_draft = config["num_hidden_layers"]
    drafts = range(first_draft, first_draft + model.get(f"{model.architecture}.nextn_predict_layers", int, 0))
    for full_name, info in model.tensors.items():
        layer, name = split_layer(full_name)
        if full_name not in _IN_CONFIG and (layer is None or layer not in drafts):
            yield layer, name, info


class GGUFCheckpoint(Checkpoint):
    """It downloads the model if it must."""

    def __init__(self, model: GGUFModel) -> None:
        self._gguf = model
        self._restored: dict[str, GGUFTensor] = {}
        super().__init__(model.name, model.download())

    def stored(self, name: str) -> Tensor:
        return self._tensor(name).floats()

    def linear(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Tensor | Codes:
        """Those outputs and inputs of a matrix, which stay quantised if they are."""
        if (tensor := self._tensor(name)).shape != shape:
            raise StartupError(f"the tensor {name} has shape {list(tensor.shape)}; the metadata implies {list(shape)}")
        return tensor.read(rows, columns, device)

    def finish(self, is_quantised: bool) -> None:
        self._restored.clear()
        super().finish(is_quantised)

    def _tensor(self, name: str) -> GGUFTensor:
        super().stored(name)
        return self._restored[self._stored_name(name)]

    def _map(self, paths: Iterable[Path]) -> dict[str, Tensor]:
        """Gives each tensor's bytes as the file has them, which serve only to note what has been read."""
        config, layers = model_config(self._gguf), defaultdict[int | None, Tensors](dict)
        files = {
            name: torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
            for name, path in zip(self._gguf.names, paths, strict=True)
        }
        for layer, name, info in _needed(self._gguf, config):
            layers[layer][name] = GGUFTensor.mapped(files[info.file], info)
        for layer, tensors in layers.items():
            try:
                restore(config, tensors)
            except (ValueError, LookupError, RuntimeError) as error:  # torch raises the last for sizes that do not fit
                raise StartupError(f"layer {layer} of {self._gguf.name} does not fit its metadata: {error}") from None
            for name, tensor in tensors.items():
                self._add(original_name(config, layer, name) or f"model.layers.{layer}.{name}", tensor)
        return {name: tensor.parts[0].data for name, tensor in self._restored.items()}

    def _add(self, name: str, tensor: GGUFTensor) -> None:
        if name in self._restored:
            raise StartupError(f"{self._gguf.name} has two tensors that would both be {name}")
        each = enumerate(tensor.unstack() if "*" in name else [tensor])
        self._restored |= {name.replace("*", str(index)): one for index, one in each}
