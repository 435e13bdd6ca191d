"""Token and position embeddings, and the output head that may be tied to them."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.linear import Linear
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.matrices import DenseMatrix, Matrix
from octavo.worker.loader.stored import LoraTarget, StoredLinear


class VocabParallelEmbedding(Layer):
    """Each rank holds a share of the vocabulary. `stored_as` names the tensor's module, where that is not `name`."""

    def __init__(self, loader: Loader, name: str, vocab_size: int, size: int, stored_as: str | None = None) -> None:
        stored_as, share = stored_as or name, loader.shard.vocabulary(vocab_size)
        rows = loader.view(f"{stored_as}.weight", vocab_size, size)[share.start : share.stop]
        # A CPU's head is rearranged, so the table is always a second copy. It is kept as narrow as it was stored.
        narrower = min(rows.dtype, loader.dtype, key=lambda dtype: dtype.itemsize)
        self.table = loader.place([rows], len(share), narrower if loader.device.type == "cpu" else None)
        self.stored = StoredLinear(loader.prefix + stored_as, vocab_size, size, transposed=True)
        self._first_id = share.start if loader.shard.ranks > 1 else None
        self._add_lora_target(loader, name)

    def shared_as(self, loader: Loader, name: str) -> Self:
        """The same table under another module's name, so that an adapter can change each use on its own."""
        other = copy.copy(self)
        other._add_lora_target(loader, name)
        return other

    def forward(self, batch: Batch) -> Tensor:
        x = batch.all_reduce(batch.kernels.embed(self.table, batch.token_ids, batch.dtype, self._first_id))
        if batch.apply_lora:
            batch.apply_lora(batch.token_ids, x, self._lora_targets)
        return x

    def _add_lora_target(self, loader: Loader, name: str) -> None:
        target = LoraTarget(self.stored, [range(self.stored.outputs)], range(self.stored.inputs), is_embedding=True)
        self._lora_targets = loader.add_lora_targets({loader.prefix + name: target})


class PositionEmbedding(Layer):
    """Learned positions, whole on every rank. Position 0 is the stored table's row `offset`."""

    def __init__(self, loader: Loader, name: str, count: int, size: int, offset: int = 0) -> None:
        self.table = loader.place([loader.view(f"{name}.weight", offset + count, size)[offset:]])

    def forward(self, batch: Batch) -> Tensor:
        return batch.kernels.embed(self.table, batch.positions, batch.dtype, None)


class UnloadedHead(Linear):
    """Takes the head's place in a pooling model. It says where the weights are, for a score that needs two rows."""

    def __init__(self, stored: StoredLinear) -> None:
        self.stored = stored


def load_vocabulary(
    loader: Loader, names: Sequence[str], head: str, vocab_size: int, size: int, *, tied: bool, bias: str | None = None
) -> tuple[VocabParallelEmbedding, Linear]:
    """The token embedding, and the output head that gives this rank's share of the logits.

    `names` are the embedding's module, and then others that a checkpoint may keep its tensor under, the usual first.
    """
    share, candidates = loader.shard.vocabulary(vocab_size), [*names, head] if tied else names
    name = next((one for one in candidates if loader.has(f"{one}.weight")), names[:2][-1])
    loader.source.skip(*(f"{loader.prefix}{one}.weight" for one in names))
    embedding = VocabParallelEmbedding(loader, names[0], vocab_size, size, stored_as=name)
    has_own = not tied or any(loader.has(f"{head}.{part}") for part in ("weight", "qweight", "weight_packed"))
    has_bias, own_bias = bias == f"{head}.bias", None
    stored = StoredLinear(loader.prefix + (head if has_own else name), size, vocab_size, has_bias, sensitive=True)
    if not loader.loads_head:
        loader.source.skip(loader.prefix + head)
        return embedding, UnloadedHead(stored)
    weight = loader.read(stored, range(min(share.start, vocab_size), min(share.stop, vocab_size)), range(size))
    weight = weight if loader.quantize == "fp8" else loader.round(weight)
    if bias and has_bias:
        own_bias = loader.place([loader.view(bias, vocab_size)[share.start : share.stop]], len(share))
    elif bias and loader.has(bias):  # BART's is optional, and has one row
        own_bias = loader.place([loader.view(bias, 1, vocab_size)[0, share.start : share.stop]], len(share))
    matrix: Matrix | None = None
    if loader.device.type != "cpu" and tied and isinstance(weight, Tensor):
        table = loader.view(f"{name}.weight", vocab_size, size)[share.start : share.stop]
        if stored.name == embedding.stored.name or torch.equal(weight, table):
            matrix = DenseMatrix(embedding.table, own_bias)
    targets = loader.add_lora_targets({loader.prefix + head: LoraTarget(stored, [share], range(size))})
    return embedding, Linear(matrix or loader.matrix([weight], own_bias, len(share)), size, targets)
