"""Converts an adapter's tensors to one update for each layer. Every tensor is used, or the adapter is refused."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.protocol.errors import RequestError
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.names import is_in_tower
from octavo.worker.loader.stored import LoraTarget
from octavo.worker.lora.options import LoraOptions
from octavo.worker.quantization.formats import QuantizationConfig

_ENDINGS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "b_bias",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "base_layer.weight": "weight",
    "base_layer.bias": "bias",
    "weight": "weight",
    "bias": "bias",
}
_ENDINGS_LONGEST_FIRST = sorted(_ENDINGS, key=len, reverse=True)
# Releases of `transformers`, and its classes with and without a head, wrap the same layers differently.
_WRAPPERS = re.compile(r"\A((model|transformer|gpt_neox|language_model|text_model|backbone)\.)+")
_PIECE_WEIGHTS = 1 << 22


@dataclass(frozen=True)
class LoraUpdate:
    """The layer's output y becomes y + y * vectors[0] + vectors[1] + x @ a.T @ b.T."""

    target: LoraTarget
    a: Tensor
    b: Tensor
    vectors: Tensor | None


def _plain(module: str) -> str:
    return _WRAPPERS.sub("", module).replace("embed_out", "lm_head")


def changes_tower(tensors: dict[str, Tensor]) -> bool:
    """Whether it was trained on images. If it saw only text, its `lora_B`s in the tower are still zero."""
    own = {key: one for key, one in tensors.items() if is_in_tower(key.removeprefix("base_model.model."))}
    return any("lora_" not in key or ("_B" in key and bool(one.any())) for key, one in own.items())


class LoraConverter:
    """Checks an adapter against the model's LoRA targets. `open_base` is called only if base weights are needed.

    `elsewhere` names the targets of a pipeline's other stages, which check and convert their own.
    """

    def __init__(
        self,
        targets: dict[str, LoraTarget],
        most_rank: int,
        open_base: Callable[[], Checkpoint],
        quant_config: QuantizationConfig | None,
        elsewhere: Iterable[str] = (),
    ) -> None:
        self._elsewhere = set(map(_plain, elsewhere))
        self._targets = {_plain(name): target for name, target in targets.items()}
        self._most_rank, self._base, self._quant_config = most_rank, functools.cache(open_base), quant_config

    def convert(self, tensors: dict[str, Tensor], options: LoraOptions) -> Iterator[LoraUpdate]:
        layers = self._by_layer(tensors, options)
        adapted = [module for module, parts in layers.items() if parts.keys() - {"weight", "bias"}]
        for module, parts in layers.items():
            if _plain(module) in self._targets:
                self._check_unchanged(module, parts)
        if not adapted:
            raise RequestError("it has no LoRA tensors")
        options.check_targets(adapted)
        for module, (rank, scaling) in options.ranks_and_scalings(adapted).items():
            if _plain(module) in self._targets:
                yield self._update(module, layers[module], rank, scaling, bool(options.use_dora))

    def _by_layer(self, tensors: dict[str, Tensor], options: LoraOptions) -> dict[str, dict[str, Tensor]]:
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        seen = set()
        for key, tensor in tensors.items():
            name = key.removeprefix("base_model.model.").replace(".default", "")
            ending = next((ending for ending in _ENDINGS_LONGEST_FIRST if name.endswith(f".{ending}")), "")
            module = name.removesuffix(f".{ending}")
            if is_in_tower(module):  # common `target_modules` match there too, and text never does
                continue
            if not ending or not (_plain(module) in self._targets or _plain(module) in self._elsewhere):
                kinds = ", ".join(sorted({name.rpartition(".")[2] for name in (*self._targets, *self._elsewhere)}))
                hint = ", and modules_to_save is not supported" * bool(options.modules_to_save and "lora_" not in key)
                raise RequestError(
                    f"the tensor {key[:200]!r} matches no layer that an adapter may change ({kinds}){hint}"
                )
            if (identity := (_plain(module), _ENDINGS[ending])) in seen or not tensor.is_floating_point():
                raise RequestError(f"the tensor {key[:200]!r} repeats another, or does not hold floats")
            seen.add(identity)
            layers[module][_ENDINGS[ending]] = tensor
        return layers

    def _check_unchanged(self, module: str, parts: dict[str, Tensor]) -> None:
        """Refuses saved weights that differ from the base's. PEFT saves those of an adapted embedding or head."""
        stored, same = self._targets[_plain(module)].stored, {}
        if (bias := parts.get("bias")) is not None:
            same["bias"] = _alike(bias, stored.bias(self._base()))
        if (weight := parts.get("weight")) is not None:
            weight = weight.T if stored.transposed and weight.ndim == 2 else weight
            pieces = self._base_rows(self._targets[_plain(module)])
            same["weight"] = weight.shape[:1] == (stored.outputs,) and all(
                _alike(weight[rows], own) for rows, own in pieces
            )
        for part in (part for part, unchanged in same.items() if not unchanged):
            cause = "modules_to_save, a trained bias or a resized vocabulary"
            raise RequestError(f"{module}.{part} replaces the base's own, as {cause} does, which is not supported")

    def _update(self, module: str, parts: dict[str, Tensor], rank: int, scaling: float, dora: bool) -> LoraUpdate:
        target = self._targets[_plain(module)]
        inputs, outputs = target.stored.inputs, target.stored.outputs
        if rank > self._most_rank:
            raise RequestError(f"{module} has rank {rank}, and the limit is {self._most_rank} (--max-lora-rank)")
        if dora != ("magnitude" in parts):
            raise RequestError(f"use_dora is {dora}, but {module} has {'no' if dora else 'a'} lora_magnitude_vector")
        for part, label, shape in (
            ("a", "lora_A", (rank, inputs)),
            ("b", "lora_B", (outputs, rank)),
            *[("b_bias", "lora_B.bias", (outputs,))] * ("b_bias" in parts),
            *[("magnitude", "lora_magnitude_vector", (outputs,))] * dora,
        ):
            if part not in parts or parts[part].shape != shape:
                found = f"has shape {list(parts[part].shape)}" if part in parts else "is missing"
                raise RequestError(f"{module}.{label} {found}; this model and a rank of {rank} need {list(shape)}")
        a, b = parts["a"].float(), parts["b"].float() * scaling
        if not (dora or "b_bias" in parts):
            return LoraUpdate(target, a, b, None)
        gain, shift = torch.ones(outputs), parts.get("b_bias", torch.zeros(outputs)).float() * scaling
        if dora:  # each output's weights are scaled to the trained magnitude, and the base's bias is not
            norms = [(own + b[rows] @ a).norm(dim=1) for rows, own in self._base_rows(target)]
            gain = parts["magnitude"] / torch.cat(norms)
            bias = target.stored.bias(self._base())
            shift = shift * gain + (0 if bias is None else (1 - gain) * bias)
        return LoraUpdate(target, a, b * gain[:, None], torch.stack([gain - 1, shift * target.adds_bias]))

    def _base_rows(self, target: LoraTarget) -> Iterator[tuple[slice, Tensor]]:
        """The whole layer in float32, read from the checkpoint a few rows at a time."""
        stored = target.stored
        size = max(_PIECE_WEIGHTS // stored.inputs, 1)
        for first in range(0, stored.outputs, size):
            rows = range(first, min(first + size, stored.outputs))
            own = stored.read(self._base(), self._quant_config, torch.device("cpu"), rows, range(stored.inputs))
            yield slice(rows.start, rows.stop), own.float() if isinstance(own, Tensor) else own.weights()


def _alike(saved: Tensor, base: Tensor | None) -> bool:
    """Whether the two are equal, apart from any rounding to a 16-bit type while the adapter was trained."""
    if base is None or saved.shape != base.shape:
        return False
    roundings = (base.to(dtype).float() for dtype in (torch.float32, torch.bfloat16, torch.float16))
    return any(torch.equal(saved.float(), rounded) for rounded in roundings)
