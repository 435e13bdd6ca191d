"""Turns tensor names into one rank's handles. Sharding, merging, casting and layout all happen here."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import Norm, Sites, Stacked
from octavo.worker.layers.handles import Embedding, Linear
from octavo.worker.layers.matrices import Dense, Joined, Matrix, Prescaled
from octavo.worker.layers.sharding import Shard
from octavo.worker.loading.checkpoint import Source
from octavo.worker.loading.layouts import Layout
from octavo.worker.loading.stored import Site, Stored
from octavo.worker.quantization.codes import Codes, pack
from octavo.worker.quantization.formats import Format
from octavo.worker.quantization.rounding import ROUNDINGS
from octavo.worker.quantization.sparing import is_spared

Parts = Sequence[tuple[Stored, range]]

_QUANTISED_ALIGNMENT = 128


class Loader:
    """With `quantize`, it rounds every layer of a checkpoint of floats, except routers.

    FP8 also leaves the head, and the layers that it spares in a decoder of that `shape`: its depth and width.
    """

    def __init__(
        self,
        source: Source,
        shard: Shard,
        layout: Layout,
        form: Format | None,
        quantize: str | None = None,
        shape: tuple[int, int] | None = None,
    ) -> None:
        self.source, self.layout, self.format = source, layout, form
        self.device, self.dtype, self._place = layout.device, layout.dtype, layout.place
        self._quantize = None if form else quantize
        self._fp8_shape = shape if self._quantize == "fp8" else None
        self.shard = replace(shard, alignment=_QUANTISED_ALIGNMENT) if form else shard
        # By the name of the layer's module.
        self.sites: dict[str, Site] = {}

    def norm(self, name: str, width: int, eps: float, *, has_bias: bool = False) -> Norm:
        bias = self._whole(f"{name}.bias", width) if has_bias else None
        return Norm(self._whole(f"{name}.weight", width), bias, eps)

    def adjusted_norm(self, name: str, width: int, eps: float, *, offset: float = 0.0, scale: float = 1.0) -> Norm:
        """An RMSNorm whose gain is (stored + offset) * scale. It is kept in float32, which loses none of it."""
        gain = self._place([self.source.view(f"{name}.weight", (width,))], dtype=torch.float32)
        return Norm(gain.add_(offset).mul_(scale), None, eps)

    def position_bias(self, name: str, shape: tuple[int, int], buckets: Tensor, heads: range) -> Tensor:
        """From a stored [buckets, heads] to this rank's [heads, distances]."""
        table = self.source.view(f"{name}.weight", shape)[:, heads.start : heads.stop]
        return self._place([table[buckets].t()], dtype=torch.float32)

    def positions(self, name: str, count: int, width: int, unused_rows: int = 0) -> Tensor:
        return self._place([self.source.view(f"{name}.weight", (unused_rows + count, width))[unused_rows:]])

    def split_outputs(self, parts: Parts) -> Linear:
        """One layer that computes this rank's range of each part's outputs, side by side."""
        columns = range(parts[0][0].inputs)
        weights = [self._read(stored, rows, columns) for stored, rows in parts]
        biases = [bias[rows.start : rows.stop] for one, rows in parts if (bias := one.bias(self.source)) is not None]
        layers = [(one, [rows for _, rows in own]) for one, own in itertools.groupby(parts, key=lambda part: part[0])]
        sites = self._add_sites({one.name: Site(0, one, rows, columns) for one, rows in layers})
        return Linear(self._matrix(weights, self._place(biases) if biases else None), sites)

    def split_inputs(self, stored: Stored, columns: range, divisors: str | None = None) -> Linear:
        """A layer that takes this rank's range of the inputs. Only the first rank adds the bias.

        `divisors` names a tensor to divide the inputs by, if the checkpoint has it.
        """
        bias, rows, leads = stored.bias(self.source), range(stored.outputs), self.shard.rank == 0
        own_bias = self._place([bias]) if bias is not None and leads else None
        sites = self._add_sites({stored.name: Site(0, stored, [rows], columns, adds_bias=leads)})
        matrix = self._matrix([self._read(stored, rows, columns)], own_bias)
        if divisors and self.source.has(divisors):
            own = self.source.view(divisors, (stored.inputs,))[columns.start : columns.stop]
            matrix = Prescaled(matrix, self._place([own], dtype=torch.float32).reciprocal_())
        return Linear(matrix, sites, partial=True)

    def experts(
        self, router: Stored, ups: Sequence[Parts], downs: Sequence[Stored], span: range
    ) -> tuple[Linear, Stacked, Stacked]:
        """The whole router, and each expert's layers with this rank's `span` of its width, stacked."""
        up = [self._read(stored, rows, range(stored.inputs)) for parts in ups for stored, rows in parts]
        down = [self._read(stored, range(stored.outputs), span) for stored in downs]
        whole = self.split_outputs([(replace(router, sensitive=True), range(router.outputs))])
        return whole, self._stack(up, len(ups), ups[0][0][0].name), self._stack(down, len(ups), downs[0].name)

    def embedding(self, name: str, size: int, width: int, module: str) -> Embedding:
        span = self.shard.vocabulary(size)
        rows = self.source.view(f"{name}.weight", (size, width))[span.start : span.stop]
        # A CPU's head is rearranged, so the table is always a second copy. It is kept as narrow as it was stored.
        narrower = min(rows.dtype, self.dtype, key=lambda dtype: dtype.itemsize)
        table = self._place([rows], len(span), narrower if self.device.type == "cpu" else None)
        site = Site(0, Stored(name, size, width, transposed=True), [range(width)], range(size), is_embedding=True)
        return Embedding(table, span.start, self._add_sites({module: site}))

    def second_use(self, embedding: Embedding, module: str) -> Embedding:
        """The same table under another module's name, so that an adapter can change each use on its own."""
        [site] = (site for site in self.sites.values() if site.number == embedding.sites.first)
        return replace(embedding, sites=self._add_sites({module: site}))

    def vocabulary(
        self, names: Sequence[str], head: str, size: int, width: int, *, tied: bool, head_bias: str | None = None
    ) -> tuple[Embedding, Linear]:
        """The token embedding and the output head, each split by token id.

        `names` are the embedding's module, then others that a checkpoint may keep its tensor under, the usual first.
        """
        span, has, candidates = self.shard.vocabulary(size), self.source.has, [*names, head] if tied else names
        name = next((one for one in candidates if has(f"{one}.weight")), names[:2][-1])
        self.source.skip(*(f"{one}.weight" for one in names))
        embedding = self.embedding(name, size, width, module=names[0])
        has_own = not tied or any(has(f"{head}.{part}") for part in ("weight", "qweight", "weight_packed"))
        stored, bias = Stored(head if has_own else name, width, size, sensitive=True), None
        weight = self._read(stored, range(min(span.start, size), min(span.stop, size)), range(width))
        weight = weight if self._quantize == "fp8" else self._narrow(weight)
        if head_bias and has(head_bias):
            bias = self._place([self.source.view(head_bias, (1, size))[0, span.start : span.stop]], len(span))
        sites = self._add_sites({head: Site(0, stored, [span], range(width))})
        if self.device.type != "cpu" and tied and isinstance(weight, Tensor):
            table = self.source.view(f"{name}.weight", (size, width))[span.start : span.stop]
            if stored.name == name or torch.equal(weight, table):
                return embedding, Linear(Dense(embedding.table, bias), sites)
        return embedding, Linear(self._matrix([weight], bias, len(span)), sites)

    def _read(self, stored: Stored, rows: range, columns: range) -> Tensor | Codes:
        weight = stored.read(self.source, self.format, self.device, rows, columns)
        spared = stored.sensitive or (self._fp8_shape and is_spared(stored.name, *self._fp8_shape))
        return weight if spared else self._narrow(weight)

    def _narrow(self, weight: Tensor | Codes) -> Tensor | Codes:
        return (
            ROUNDINGS[self._quantize](weight, self.device) if self._quantize and isinstance(weight, Tensor) else weight
        )

    def _add_sites(self, sites: dict[str, Site]) -> Sites:
        first = len(self.sites)
        self.sites |= {name: replace(site, number=number) for number, (name, site) in enumerate(sites.items(), first)}
        return Sites(first, (0, *itertools.accumulate(sum(map(len, site.rows)) for site in sites.values())))

    def _matrix(self, weights: list[Tensor | Codes], bias: Tensor | None, padded_rows: int = 0) -> Matrix:
        if floats := _all_floats(weights):
            return self.layout.floats(floats, padded_rows, bias)
        if codes := _all_alike(weights):
            return (self.layout.rounded if self._quantize else self.layout.codes)(*pack(codes, padded_rows), bias)
        sizes = [len(one if isinstance(one, Tensor) else one.values) for one in weights]
        biases = [None] * len(sizes) if bias is None else [part.clone() for part in bias.split(sizes)]
        return Joined([self._matrix([weight], own) for weight, own in zip(weights, biases, strict=True)])

    def _stack(self, weights: list[Tensor | Codes], count: int, name: str) -> Stacked:
        if floats := _all_floats(weights):
            return self.layout.experts(floats, count)
        packed, order = pack(codes) if (codes := _all_alike(weights)) else (None, None)
        if packed is None or order is not None:
            raise StartupError(f"{name}: experts must be quantised alike, without act-order, in groups of 16 or more")
        return self.layout.experts(packed, count)

    def _whole(self, name: str, *shape: int) -> Tensor:
        return self._place([self.source.view(name, shape)])


def _all_floats(weights: list[Tensor | Codes]) -> list[Tensor] | None:
    floats = [one for one in weights if isinstance(one, Tensor)]
    return floats if len(floats) == len(weights) else None


def _all_alike(weights: list[Tensor | Codes]) -> list[Codes] | None:
    codes = [one for one in weights if isinstance(one, Codes)]
    return codes if len(codes) == len(weights) and all(codes[0].joins(one) for one in codes) else None
