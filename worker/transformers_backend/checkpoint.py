"""A checkpoint under the names of a `transformers` class, by the renamings and conversions that the class declares."""

import copy
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from octavo.protocol.errors import StartupError
from octavo.worker.layers.mlp import GATED_NAMES
from octavo.worker.loader.checkpoint import Checkpoint

# The conversions that only stack experts. They are left out, so that each expert is read, packed, from the file.
_STACKING = ([loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate])


class ConvertedCheckpoint(Checkpoint):
    """A tensor that needs more than a new name is converted when it is read."""

    def __init__(self, name: str, paths: Iterable[Path], model: Any) -> None:
        super().__init__(name, paths)
        self._class, self._state = model, model.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(model)
        self._renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
        # By the class's names: the stored name, or else the first result of the conversion that gives it.
        self._renamed: dict[str, str] = {}
        self._converted: dict[str, str] = {}
        # By its first result: a conversion, and its inputs with the pattern that each matches.
        self._conversions: dict[str, tuple[Any, list[tuple[str, str]]]] = {}
        self._latest: dict[str, Any] = {}
        for stored in sorted(self._tensors, key=loading.dot_natural_key):
            self._add(stored)
            if any(re.search(pattern, stored) for pattern in model._keys_to_ignore_on_load_unexpected or ()):
                self._unread.discard(stored)
        self._tie()

    def has(self, name: str) -> bool:
        """Experts that are stored apart do not count as stacked, though they can be read so."""
        return super().has(name) or (
            name in self._converted and not _stacks(self._conversions[self._converted[name]][0])
        )

    def stored(self, name: str) -> Tensor:
        if name not in self._converted:
            return super().stored(name)
        if name not in self._latest:
            self._latest = self._convert(self._converted[name])
        tensor: Tensor = self._latest[name][0] if isinstance(self._latest[name], list) else self._latest[name]
        return tensor

    def skip(self, *names: str) -> None:
        super().skip(*names)
        self._unread.difference_update(self._renamed.get(name) for name in names)

    def skip_all_but(self, used: set[str]) -> None:
        """Marks as not needed each tensor of the class that text never reaches, with any scales that it has."""
        unused = self._state.keys() - used
        modules = {name.rpartition(".")[0] for name in unused} - {name.rpartition(".")[0] for name in used}
        for name, stored in self._renamed.items():
            if name in unused or name.rpartition(".")[0] in modules:
                self._unread.discard(stored)
        for first in unused & self._conversions.keys():
            self._unread.difference_update(stored for stored, _ in self._conversions[first][1])

    def finish(self, is_quantised: bool) -> None:
        self._latest.clear()
        super().finish(is_quantised)

    def _stored_name(self, name: str) -> str:
        return self._renamed.get(name) or super()._stored_name(name)

    def _add(self, stored: str) -> None:
        """A quantised layer's tensors are unknown to the class, and go where its `weight` would."""
        module, _, part = stored.rpartition(".")
        name, pattern = self._rename(stored)
        if name not in self._state and stored in self._state:
            name, pattern = stored, None
        if not (is_known := name in self._state):
            as_weight, pattern = self._rename(f"{module}.weight")
            if as_weight not in self._state:
                name, pattern = self._rename(stored, convert=False)
            else:
                name = as_weight if pattern else as_weight.removesuffix("weight") + part
        if not pattern:
            self._renamed[name] = stored
            return
        converter = next(one for one in self._converters if pattern in one.source_patterns)
        if _stacks(converter) and (numbers := re.findall(r"\.(\d+)\.", stored)):
            parent, _, stacked = name.removesuffix("_bias").rsplit(".", 2)
            own = GATED_NAMES[converter.source_patterns.index(pattern)] if stacked == "gate_up_proj" else stacked
            self._renamed[f"{parent}.experts.{numbers[-1]}.{own}.{part}"] = stored
        if is_known:
            self._conversions.setdefault(name, (converter, []))[1].append((stored, pattern))
            results = converter.target_patterns
            self._converted |= {name.replace(results[0], result): name for result in results}

    def _rename(self, stored: str, convert: bool = True) -> tuple[str, str | None]:
        converters = self._converters if convert else []
        return loading.rename_source_key(
            stored, self._renamings, converters, self._class.base_model_prefix, self._state
        )

    def _tie(self) -> None:
        """A tied weight may be stored under any one of its names."""
        stored = {id(one): self._renamed[name] for name, one in self._state.items() if name in self._renamed}
        self._renamed = {
            name: stored[id(one)] for name, one in self._state.items() if id(one) in stored
        } | self._renamed

    def _convert(self, first: str) -> dict[str, Any]:
        converter, inputs = self._conversions[first]
        converter = copy.deepcopy(converter)
        for stored, pattern in inputs:
            self._unread.discard(stored)
            self._read.add(stored)
            converter.add_tensor(first, stored, pattern, partial(self._tensors.__getitem__, stored))
        try:
            results: dict[str, Any] = converter.convert(first, model=self._class, config=self._class.config)
        except Exception as error:  # a conversion may raise anything
            raise StartupError(f"the tensor {inputs[0][0]} cannot be converted to {first}: {error}") from None
        return results


def _stacks(converter: Any) -> bool:
    is_gated = converter.target_patterns[0].removesuffix("_bias").endswith("gate_up_proj")
    return (
        list(map(type, converter.operations)) == _STACKING[is_gated] and len(converter.source_patterns) == 1 + is_gated
    )
