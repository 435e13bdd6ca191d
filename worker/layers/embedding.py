"""Token and position embeddings, and the output head that may be tied to them."""

import copy
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from octavo.worker.kernels.interface import Packed, Panels
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.layers.linear import Linear
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.matrices import Matrix, Table
from octavo.worker.loader.stored import LoraTarget, StoredLinear


class VocabParallelEmbedding(Layer):
    """Each rank holds a share of the vocabulary. `stored_as` names the tensor's module, where that is not `name`.

    A tied `head` serves as the table too, if rows can be looked up in its layout.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        vocab_size: int,
        size: int,
        stored_as: str | None = None,
        head: Matrix | None = None,
    ) -> None:
        stored_as, share = stored_as or name, loader.shard.vocabulary(vocab_size)
        tied = head.as_table() if head else None
        self.table = _load_table(loader, stored_as, vocab_size, size) if tied is None else tied
        self.stored = StoredLinear(loader.prefix + stored_as, vocab_size, size, transposed=True)
        self._first_id = share.start if loader.shard.ranks > 1 else None
        self._add_lora_target(loader, name)

    def shared_as(self, loader: Loader, name: str) -> Self:
        """The same table under another module's name, so that an adapter can change each use on its own."""
        other = copy.copy(self)
        other._add_lora_target(loader, name)
        return other

    def forward(self, batch: Batch) -> Tensor:
        x = batch.all_reduce(self._look_up(batch))
        if batch.apply_lora:
            batch.apply_lora(batch.token_ids, x, self._lora_targets)
        return x

    def _look_up(self, batch: Batch) -> Tensor:
        kernels, table, ids = batch.kernels, self.table, batch.token_ids
        if isinstance(table, Panels):
            assert kernels.embed_from_panels
            return kernels.embed_from_panels(table, ids, self.stored.outputs, self._first_id)
        if isinstance(table, Packed):
            return kernels.embed_packed(table, ids, batch.dtype, self._first_id)
        return kernels.embed(table, ids, batch.dtype, self._first_id)

    def _add_lora_target(self, loader: Loader, name: str) -> None:
        target = LoraTarget(self.stored, [range(self.stored.outputs)], range(self.stored.inputs), is_embedding=True)
        self._lora_targets = loader.add_lora_targets({loader.prefix + name: target})


def _own_rows(loader: Loader, vocab_size: int) -> range:
    """This rank's share of the vocabulary, without its padding."""
    return range(vocab_size)[(share := loader.shard.vocabulary(vocab_size)).start : share.stop]


def _load_table(loader: Loader, name: str, vocab_size: int, size: int) -> Table:
    stored = StoredLinear(loader.prefix + name, size, vocab_size, sensitive=True)
    rows, count = (
        loader.read(stored, _own_rows(loader, vocab_size), range(size)),
        len(loader.shard.vocabulary(vocab_size)),
    )
    if not isinstance(rows, Tensor):
        if (packed := loader.matrix([rows], None, count, is_table=True).as_table()) is not None:
            return packed
        rows = rows.weights()
    # A CPU computes in float32, and keeps the table as narrow as it was stored.
    narrower = min(rows.dtype, loader.dtype, key=lambda dtype: dtype.itemsize)
    return loader.place([rows], count, narrower if loader.device.type == "cpu" else None)


class PositionEmbedding(Layer):
    """Learned positions, whole on every rank. Position 0 is the stored table's row `offset`."""

    def __init__(self, loader: Loader, name: str, count: int, size: int, offset: int = 0) -> None:
        if loader.owns_first(name):
            self.table = loader.place([loader.view(f"{name}.weight", offset + count, size)[offset:]])

    def forward(self, batch: Batch) -> Tensor:
        return batch.kernels.embed(self.table, batch.positions, batch.dtype, None)


class UnloadedHead(Linear):
    """Takes the head's place in a pooling model. It says where the weights are, for a score that needs two rows."""

    def __init__(self, stored: StoredLinear) -> None:
        self.stored = stored


class MissingHead(UnloadedHead):
    """Takes the head's place in all of a pipeline's stages but the last."""


class MissingEmbedding(VocabParallelEmbedding):
    """Takes the embedding's place in all of a pipeline's stages but the first."""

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
    has_own = not tied or any(loader.has(f"{head}.{part}") for part in ("weight", "qweight", "weight_packed"))
    has_bias, own_bias = bias == f"{head}.bias", None
    stored = StoredLinear(loader.prefix + (head if has_own else name), size, vocab_size, has_bias, sensitive=True)
    is_shared = tied and (stored.name == loader.prefix + name or loader.are_equal(f"{head}.weight", f"{name}.weight"))

    def load_matrix(bias: Tensor | None) -> Matrix:
        weight = loader.read(stored, _own_rows(loader, vocab_size), range(size), is_head=True)
        return loader.matrix([weight], bias, len(share), is_table=is_shared)

    def load_embedding(tied_head: Matrix | None) -> VocabParallelEmbedding:
        if loader.owns_first(name):
            return VocabParallelEmbedding(loader, names[0], vocab_size, size, name, tied_head)
        return MissingEmbedding(StoredLinear(loader.prefix + name, vocab_size, size, transposed=True))

    if not (loader.loads_head and loader.stage.is_last):
        loader.source.skip(loader.prefix + head)
        # The first stage looks tokens up in a copy of a tied head, so that they are rounded as on one rank.
        tied_head = load_matrix(None) if is_shared and loader.loads_head and loader.stage.is_first else None
        return load_embedding(tied_head), (UnloadedHead if loader.stage.is_last else MissingHead)(stored)
    if bias and has_bias:
        own_bias = loader.place([loader.view(bias, vocab_size)[share.start : share.stop]], len(share))
    elif bias and loader.has(bias):  # BART's is optional, and has one row
        own_bias = loader.place([loader.view(bias, 1, vocab_size)[0, share.start : share.stop]], len(share))
    matrix = load_matrix(own_bias)
    embedding = load_embedding(matrix if is_shared else None)
    targets = loader.add_lora_targets({loader.prefix + head: LoraTarget(stored, [share], range(size))})
    return embedding, Linear(matrix, size, targets)
