"""Which part of each dimension a rank holds. Nothing needs to divide evenly."""

from dataclasses import dataclass

from octavo.protocol.errors import StartupError


def split(size: int, parts: int, index: int, alignment: int = 1) -> range:
    """Part `index` of `size`, with cuts at multiples of `alignment`. Earlier parts take the remainder."""
    units, extra = divmod(-(-size // alignment), parts)
    start = index * units + min(index, extra)
    return range(min(start * alignment, size), min((start + units + (index < extra)) * alignment, size))


def scaled(span: range, factor: int, offset: int = 0) -> range:
    return range(offset + span.start * factor, offset + span.stop * factor)


@dataclass(frozen=True)
class Heads:
    """An attention layer's query and KV heads, and those of them that this rank holds."""

    count: int
    kv_count: int
    dim: int
    queries: range
    kv: range

    @property
    def size(self) -> int:
        """The width of all the queries together, which is also that of attention's output."""
        return self.count * self.dim

    @property
    def share(self) -> range:
        """This rank's columns of that width."""
        return scaled(self.queries, self.dim)

    @property
    def kv_size(self) -> int:
        return self.kv_count * self.dim

    @property
    def kv_share(self) -> range:
        return scaled(self.kv, self.dim)


@dataclass(frozen=True)
class Shard:
    """One rank's place among the tensor-parallel ranks."""

    rank: int = 0
    ranks: int = 1
    # Aligned cuts of an MLP's width keep matmuls on their fast paths, and quantised groups whole.
    alignment: int = 16

    def heads(self, heads: int, kv_heads: int, dim: int = 1) -> Heads:
        """This rank's heads: whole KV groups while there are enough. Past that, ranks share a KV head."""
        if heads % kv_heads:
            raise StartupError(f"config.json has {heads} heads, which its {kv_heads} KV heads do not divide")
        if self.ranks > heads:
            raise StartupError(f"--tensor-parallel is {self.ranks}, and this model's heads allow 1 to {heads}")
        group = heads // kv_heads
        if self.ranks <= kv_heads:
            kv = split(kv_heads, self.ranks, self.rank)
            return Heads(heads, kv_heads, dim, scaled(kv, group), kv)
        sharers = [split(self.ranks, kv_heads, head) for head in range(kv_heads)]
        head = next(head for head, ranks in enumerate(sharers) if self.rank in ranks)
        queries = split(group, len(sharers[head]), sharers[head].index(self.rank))
        return Heads(heads, kv_heads, dim, scaled(queries, 1, head * group), range(head, head + 1))

    def features(self, size: int) -> range:
        """This rank's shard of an MLP's intermediate size."""
        alignment = next((one for one in (self.alignment, 16) if size >= one * self.ranks), 1)
        return split(size, self.ranks, self.rank, alignment)

    def vocabulary(self, size: int) -> range:
        """This rank's shard of the vocabulary. Shards are equal, so the last ones run past `size`, into padding."""
        share = -(-size // (self.ranks * 64)) * 64
        return range(self.rank * share, (self.rank + 1) * share)


@dataclass(frozen=True)
class Stage:
    """One rank's place in a pipeline. By default it has the whole model."""

    index: int = 0
    # How many layers each stage has.
    partition: tuple[int, ...] = ()

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index >= len(self.partition) - 1

    def layers(self, count: int) -> range:
        """Its own, of a model with that many."""
        start = sum(self.partition[: self.index])
        return range(start, start + self.partition[self.index] if self.partition else count)
