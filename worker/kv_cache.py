"""Sorts a model's layers into KV cache groups by their specs, and gives them one pool of memory.

A sequence has a page table for each group, and all groups have as many layers. The n-th layers of all groups share one
tensor, so a page of the pool can serve any group, and what a sliding window frees is there for full attention too.
A recurrent state takes several pages, and each recurrent layer has its part in one of the tensors.

Where one spec's layers are a half or a quarter as wide as another's, its groups pack two or four layers into each
tensor. Such a layer sees a page of the pool as that many smaller pages, and its group's table names the first of them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo.protocol.messages.capacity import CrossAttentionSpec, FullAttentionSpec, KVCacheSpec, SlidingWindowSpec
from octavo.worker.device import huge_page_zeros
from octavo.worker.kernels.interface import PAGE_TOKENS, StateMemory
from octavo.worker.kernels.kv_format import KVFormat
from octavo.worker.layers.attention import CachingLayer, SharedKVAttention
from octavo.worker.layers.recurrent import RecurrentLayer

# Each group costs the scheduler and every step a little.
_MOST_GROUPS = 8
# For each spec, how many of a rank's layers have it, and the bytes that the widest of them keeps for a token.
LayerCounts = list[tuple[KVCacheSpec, int, int]]


def _window(spec: KVCacheSpec | None) -> float:
    return spec.window if isinstance(spec, SlidingWindowSpec) else math.inf


def make_groups(
    specs: Sequence[KVCacheSpec], max_length: int, step_tokens: int, packing: dict[KVCacheSpec, int] | None = None
) -> tuple[KVCacheSpec, ...]:
    """A spec for each group, with cross-attention's last. `packing` says how many of a spec's layers share a tensor.

    The last group of a spec may have layers to spare, which waste memory. So the number of layers in a group is the
    one that costs least for a short sequence and for the longest, taken together.
    """
    counts = Counter(sorted(specs, key=lambda spec: isinstance(spec, CrossAttentionSpec)))
    packing = packing or dict.fromkeys(counts, 1)

    def groups_of(size: int) -> tuple[KVCacheSpec, ...]:
        return tuple(spec for spec, count in counts.items() for _ in range(-(-count // (size * packing[spec]))))

    def cost(size: int) -> tuple[bool, int]:
        groups = groups_of(size)
        longest = sum(spec.most_pages(max_length, step_tokens, PAGE_TOKENS) for spec in groups)
        return len(groups) > _MOST_GROUPS * max(packing.values()), size * len(groups) * size * longest

    return groups_of(min(range(max(counts.values()), max(counts[CrossAttentionSpec()] - 1, 0), -1), key=cost))


class KVCache:
    """A draft model's layers use the same pages as the model's. `has_draft` is true even on ranks that lack them.

    `least_of_ranks` gives the least of a number over the ranks, whose groups must be alike though their heads are not.
    In a pipeline, `of_all_stages` joins every stage's counts, so that their groups are alike too.
    """

    def __init__(
        self,
        layers: Sequence[CachingLayer],
        draft_layers: Sequence[CachingLayer],
        has_draft: bool,
        kv_format: KVFormat,
        max_length: int,
        step_tokens: int,
        least_of_ranks: Callable[[int], int],
        of_all_stages: Callable[[LayerCounts], LayerCounts] = list,
    ) -> None:
        self._format = kv_format
        layers, draft_layers = (
            [one for one in own if type(one) is not SharedKVAttention] for own in (layers, draft_layers)
        )
        # A window that no sequence can pass frees nothing.
        specs = {
            layer: FullAttentionSpec() if max_length <= _window(layer.cache_spec) < math.inf else layer.cache_spec
            for layer in layers
            if layer.cache_spec
        }
        specs = specs or {layers[0]: FullAttentionSpec()}  # an encoder's layers all use the first one's memory
        counts = of_all_stages(self._count(specs))
        if has_draft and all(spec != FullAttentionSpec() for spec, _, _ in counts):  # the draft may need every token
            specs = dict.fromkeys(specs, FullAttentionSpec())
            counts = of_all_stages(self._count(specs))
        most = {spec: max(count for own, count, _ in counts if own == spec) for spec, _, _ in counts}
        packing = {spec: least_of_ranks(count) for spec, count in _packing(counts).items()}
        self.groups = make_groups(list(Counter(most).elements()), max_length, step_tokens, packing)
        self.packing = [packing[spec] for spec in self.groups]
        # The groups of self-attention. Cross-attention's pages are listed with the encoder's input.
        self.page_tables = len(self.groups) - (CrossAttentionSpec() in self.groups)
        self.tensors: list[Tensor] = []
        # The layers that share each tensor, by the bytes that it holds for a token and their place in their group.
        self._sharers: dict[tuple[int, int], list[CachingLayer]] = defaultdict(list)
        self._members: Counter[tuple[int, int]] = Counter()
        # Which part of its tensor's pages each layer uses.
        self._parts: Counter[CachingLayer] = Counter()
        # For each tensor, its recurrent layers, each with the first of a state's pages that it uses.
        self._recurrent: dict[tuple[int, int], dict[RecurrentLayer, int]] = defaultdict(dict)
        for layer in layers:
            if layer in specs:
                self._add(layer, [number for number, spec in enumerate(self.groups) if spec == specs[layer]])
            else:
                self._sharers[self._token_bytes(layer), 0].append(layer)
        for layer in sorted(draft_layers, key=lambda one: -_window(one.cache_spec)):
            window = _window(layer.cache_spec)
            self._add(layer, [number for number, spec in enumerate(self.groups) if _window(spec) >= window])

    def place_states(self, layers: Sequence[RecurrentLayer]) -> int:
        """Spreads the recurrent layers evenly over the tensors, and returns how many pages a state then takes."""
        used = dict.fromkeys(self._sharers, 0)
        for layer in sorted(layers, key=lambda one: -math.prod(one.state_shape)):
            rows, width = layer.state_shape
            fitting = {tensor: count for tensor in used if (count := self._page_floats(tensor) // width)}
            ends = {tensor: used[tensor] - (-rows // count) for tensor, count in fitting.items()}
            tensor = min(ends, key=ends.__getitem__)
            self._recurrent[tensor][layer], used[tensor] = used[tensor], ends[tensor]
        return max(used.values())

    @property
    def page_bytes(self) -> int:
        return sum(width for width, _ in self._sharers) * PAGE_TOKENS

    @property
    def widest_layer_values(self) -> int:
        """The most values that one layer keeps for a token."""
        return max(width for width, _ in self._sharers) // self._format.dtype.itemsize

    def describe_dtypes(self) -> str:
        """Names the types that the layers keep, for the log."""
        kept = {self._format.for_layer(one.token_shape).dtype for own in self._sharers.values() for one in own}
        name = str(self._format.dtype).removeprefix("torch.")
        return name if kept == {self._format.dtype} else f"{name}, but latents and indexers' keys stay float32"

    def describe_layout(self) -> object:
        """Where each layer's bytes lie in a page, in a form that is the same in every process."""
        kv = [
            (tensor, [(one.token_shape, one.params.page_table, self._parts[one]) for one in layers])
            for tensor, layers in self._sharers.items()
        ]
        states = [[(one.state_shape, first) for one, first in self._recurrent[own].items()] for own in self._sharers]
        return self._format, self.groups, self.packing, kv, states

    def allocate(self, pages: int, device: torch.device) -> None:
        """Adds the scratch page. The memory is left as found, since no kernel reads what has not been written."""
        self.tensors.clear()
        for (width, place), layers in self._sharers.items():
            size_bytes = (pages + 1) * PAGE_TOKENS * width
            memory = (
                huge_page_zeros(size_bytes)
                if device.type == "cpu"
                else torch.empty(size_bytes, dtype=torch.uint8, device=device)
            )
            self.tensors.append(memory.view(self._format.dtype))
            for layer in layers:
                first_byte = self._parts[layer] * PAGE_TOKENS * self._token_bytes(layer)
                layer.kv_cache = self._format.view(memory[first_byte:], layer.token_shape)
            floats = memory.view(torch.float32).view(pages + 1, -1)
            for recurrent, first_page in self._recurrent[width, place].items():
                row = recurrent.state_shape[1]
                recurrent.state = StateMemory(floats[:, : floats.shape[1] // row * row], first_page)

    def _page_floats(self, tensor: tuple[int, int]) -> int:
        return tensor[0] * PAGE_TOKENS // torch.float32.itemsize

    def _token_bytes(self, layer: CachingLayer) -> int:
        return self._format.token_bytes(layer.token_shape)

    def _add(self, layer: CachingLayer, groups: list[int]) -> None:
        """Puts the layer in whichever of these groups has the fewest layers of its width."""
        width = self._token_bytes(layer)
        group = min(groups, key=lambda number: self._members[number, width])
        place, self._parts[layer] = divmod(self._members[group, width], self.packing[group])
        self._sharers[width * self.packing[group], place].append(layer)
        self._members[group, width] += 1
        layer.params = replace(layer.params, page_table=group if group < self.page_tables else 0)

    def _count(self, specs: dict[CachingLayer, KVCacheSpec]) -> LayerCounts:
        return [
            (spec, count, max(self._token_bytes(one) for one in specs if specs[one] == spec))
            for spec, count in Counter(specs.values()).items()
        ]


def _packing(counts: LayerCounts) -> dict[KVCacheSpec, int]:
    """How many of each spec's layers are together as wide as the widest layer."""
    widths = {spec: max(width for own, _, width in counts if own == spec) for spec, _, _ in counts}
    widest = max(widths.values())
    return {spec: 1 if widest % width else widest // width for spec, width in widths.items()}
