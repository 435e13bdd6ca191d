"""An embedding of the n-grams that end at each token, hashed into a table that the ranks share out by rows."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels import reference
from octavo.worker.kernels.interface import FP8, ConvParams, Kernels, StatePlan
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.recurrent import RecurrentLayer
from octavo.worker.loader.loader import Loader

_ID_BYTES = 3


class _EarlierIds(RecurrentLayer):
    """Each token's `count` earlier ids, the nearest first, with zeros before a sequence's start.

    It is a convolution that only shifts, so the ids follow a sequence wherever its other states go. They pass through
    it as bytes, which a 16-bit float holds exactly.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        taps = torch.eye(count + 1, device=device)[:, :count].flip(1)
        self._params, self._count = ConvParams(taps.repeat_interleave(_ID_BYTES, dim=1), None, None), count
        self._shifts = torch.arange(0, 8 * _ID_BYTES, 8, device=device)
        super().__init__((count * count * _ID_BYTES, 1), [count * _ID_BYTES])

    def mix(self, kernels: Kernels, plan: StatePlan, *inputs: Tensor) -> Tensor:
        return kernels.convolve(inputs[0], self._params, self.state, plan)

    def of(self, ids: Tensor, batch: Batch) -> Tensor:
        """Takes [tokens, 1], and returns [tokens, count]."""
        as_bytes = ((ids >> self._shifts) & 255).to(batch.dtype).repeat(1, self._count)
        shifted = torch.unflatten(self(as_bytes, batch=batch).long(), 1, (self._count, -1))
        return (shifted << self._shifts).sum(dim=2)


def primes_from(start: int, count: int) -> list[int]:
    primes = (one for one in itertools.count(max(start, 2)) if all(one % by for by in range(2, math.isqrt(one) + 1)))
    return list(itertools.islice(primes, count))


class NgramEmbedding(Layer):
    """The heads' embeddings side by side. As many heads take each length of n-gram, from two tokens up.

    There is a multiplier for each place in the longest n-gram, and a number of rows for each head. No n-gram reaches
    back past an `eos_token_id`. The table has `rows` in all, and may be stored in shards, and in FP8 with one scale.
    """

    def __init__(
        self, loader: Loader, multipliers: Tensor, head_rows: Sequence[int], rows: int, head_dim: int, eos_token_id: int
    ) -> None:
        share, self._eos_token_id = loader.shard.vocabulary(rows), eos_token_id
        sizes = torch.tensor(head_rows)
        for name, own in (("ngram_heads_vocab_sizes", sizes), ("ngram_heads_offsets", sizes.cumsum(0) - sizes)):
            if loader.has(name) and loader.source.stored(loader.prefix + name).tolist() != own.tolist():
                raise StartupError(f"the tensor {loader.prefix}{name} is not what config.json implies")
        self._multipliers = loader.place([multipliers], dtype=torch.int64)
        self._sizes, self._offsets = (
            loader.place([one.view(len(multipliers) - 1, -1)], dtype=torch.int64)
            for one in (sizes, sizes.cumsum(0) - sizes)
        )
        parts, first = [], 0
        for shard in _shards(loader, rows, head_dim):
            parts.append(shard[max(share.start - first, 0) : max(share.stop - first, 0)])
            first += len(shard)
        # It is by far the model's largest tensor, so it is kept as narrow as it was stored.
        self.table = loader.place(parts, len(share), min(parts[0].dtype, loader.dtype, key=lambda one: one.itemsize))
        self._scale = None
        if self.table.dtype == torch.uint8:
            self._scale = loader.tensor("ngram_embedding.weight_scale", 1, dtype=torch.float32)
        self._first_row = share.start if loader.shard.ranks > 1 else None
        self.earlier = _EarlierIds(len(multipliers) - 1, loader.device)

    def forward(self, batch: Batch) -> Tensor:
        ids, eos = batch.token_ids.long()[:, None], self._eos_token_id
        # With this encoding, what lies before a sequence's start reads as EOS.
        earlier = self.earlier.of(ids ^ eos, batch)
        earlier = earlier * (earlier != 0).cumprod(dim=1) ^ eos
        products = (torch.cat([ids, earlier], dim=1) * self._multipliers).unbind(1)
        hashes = torch.stack(list(itertools.accumulate(products, torch.bitwise_xor))[1:], dim=1)
        rows = hashes[:, :, None] % self._sizes + self._offsets
        found = reference.pointwise.embed(self.table, rows, self.table.dtype, self._first_row).flatten(1)
        if self._scale is not None:
            found = found.view(FP8).float() * self._scale
        return batch.all_reduce(found.to(batch.dtype))


def _shards(loader: Loader, rows: int, head_dim: int) -> list[Tensor]:
    """The table's pieces in order. FP8 is given as bytes, which every device can index."""
    table = f"{loader.prefix}ngram_embedding"
    names = list(itertools.takewhile(loader.source.has, (f"{table}.shard_{at}.weight" for at in itertools.count())))
    if not (names or loader.source.has(f"{table}.weight_scale")):
        return [loader.source.view(f"{table}.weight", (rows, head_dim))]
    shards = list(map(loader.source.stored, names or [f"{table}.weight"]))
    if sum(map(len, shards)) != rows or any(one.shape[1:] != (head_dim,) for one in shards):
        raise StartupError(f"the tensors of {table} do not make up [{rows}, {head_dim}], as config.json implies")
    if all(one.dtype == FP8 for one in shards):
        return [one.view(torch.uint8) for one in shards]
    if not all(one.is_floating_point() and one.element_size() > 1 for one in shards):
        raise StartupError(f"the tensors of {table} must be all floats, or all FP8")
    return shards
